include: say.yaml
task: shuffled
process_docs: !function shuffle.process_docs
custom_dataset: null
fewshot_split: null
