# Thirty servers without a fault, on which no check may raise an alarm:
#   pytest --matrix benchmarks/faults/healthy.yaml suites/test_{label,numerics,sampling,requests,waking}.py
backend: cpu
axes:
  model: [tiny-qwen, tiny-qwen-moe, tiny-deepseek]
  parallel: [tp2, pp2, dp2, tp2_ep, dp2_ep, dp2_tp2_ep]
  graph: [eager]
  sleep: [0, 1, 2]
  launcher: [serve]
  precision:
    own: {}
    bf16: {serve: {dtype: bfloat16}}
cover: {pr: pairwise}
include:
  - {model: tiny-qwen, parallel: tp2, graph: compile, sleep: 2, precision: own}
  - {model: tiny-deepseek, parallel: tp2_ep, graph: compile, sleep: 0, precision: bf16}
  - {model: tiny-qwen, parallel: dp2_tp2, sleep: 1, precision: own}
  - {model: tiny-deepseek, parallel: dp2_tp2_ep, sleep: 2, precision: own}
  - {model: tiny-qwen-moe, parallel: tp2_pp2_ep, sleep: 2, precision: own}
  - {model: tiny-qwen, parallel: tp2, sleep: 2, launcher: external, precision: bf16}
  - {model: tiny-qwen, parallel: tp2, sleep: 1, launcher: external, precision: own}
  - {model: tiny-qwen-moe, parallel: tp2_ep, sleep: 2, launcher: external, precision: own}
  - {model: tiny-deepseek, parallel: tp2_ep, sleep: 2, launcher: external, precision: bf16}
  - {model: smollm2-135m, parallel: tp1, sleep: 0, precision: own}
  - {model: smollm2-135m, parallel: tp1, sleep: 2, precision: own}
  - {model: smollm2-135m, parallel: pp2, sleep: 0, precision: own}
  - {model: smollm2-135m, parallel: dp2, sleep: 0, precision: own}
  - {model: smollm2-135m, parallel: tp3, sleep: 0, precision: own}
  - {model: smollm2-135m, parallel: tp1, sleep: 1, launcher: external, precision: own}
  - {model: granite-moe, parallel: tp2_ep, sleep: 0, precision: own}
serve:
  max-num-batched-tokens: 128
