format: 1
key:
  model: m
  task: everything
  settings:
    limit: 20
  precision: bfloat16
  chip: cpu
recorded:
  date: '2027-01-02'
  case: m
  weights: org/model
  lm-eval: 0.4.13
prompts: 4a7fa7e518d9fbc5
tokenizer: 3ad50651e0270841
metrics:
  acc,none:
    score: 0.9
    items: |
      - - - - - - - - - - - - - - - - - - - - 0 1 1 1 1 1 1 1 1 1 0 1 1 1 1 1 1 1 1 1 - - - - - - - - - -
      - - - - - - - - - -
  exact_match,digits:
    score: 0.9
    items: |
      0 1 1 1 1 1 1 1 1 1 0 1 1 1 1 1 1 1 1 1 - - - - - - - - - - - - - - - - - - - - - - - - - - - - - -
      - - - - - - - - - -
  prose/bits_per_byte,none:
    score: 1.4427
    higher_is_better: false
