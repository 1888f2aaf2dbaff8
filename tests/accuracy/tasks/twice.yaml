include: say.yaml
task: twice
repeats: 2
