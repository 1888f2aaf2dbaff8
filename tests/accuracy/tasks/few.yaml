include: say.yaml
task: few
test_split: few
