# Forty servers without a fault, on which no check may raise an alarm:
#   pytest --matrix benchmarks/faults/healthy.yaml -k "not test_accuracy"
backend: cpu
axes:
  model: [tiny-qwen]
  parallel: [tp1]
  graph: [eager]
  sleep: [0]
  launcher: [serve]
  settings:
    own: {}
    bf16: {serve: {dtype: bfloat16}}
    small_cache: {serve: {num-gpu-blocks-override: 40}}
cover: none
include:
  - {model: [tiny-eagle, tiny-mtp, tiny-ngram, tiny-draft], parallel: tp1, settings: own}
  - {model: [tiny-lora, tiny-idefics, tiny-gemma, tiny-qwen-next], parallel: tp1, settings: own}
  - {model: [tiny-eagle, tiny-ngram, tiny-lora, tiny-idefics, tiny-gemma], parallel: tp1, settings: bf16}
  - {model: [tiny-eagle, tiny-lora, tiny-idefics], parallel: tp2, settings: own}
  - {model: [tiny-qwen, tiny-qwen-moe, tiny-deepseek], parallel: tp1, sleep: [0, 2], settings: bf16}
  - {model: [tiny-qwen, tiny-qwen-moe, tiny-deepseek], parallel: tp1, sleep: 1, settings: small_cache}
  - {model: tiny-qwen, parallel: [tp2, pp2, dp2], sleep: 1, settings: own}
  - {model: tiny-qwen-moe, parallel: [tp2_ep, dp2_ep], sleep: 0, settings: own}
  - {model: tiny-deepseek, parallel: tp2_ep, sleep: 2, settings: [own, bf16]}
  - {model: [tiny-qwen, tiny-deepseek], parallel: p_tp1_d_tp1, settings: own}
  - {model: tiny-qwen, parallel: tp2, sleep: 2, launcher: external, settings: [own, bf16]}
  - {model: tiny-qwen-moe, parallel: tp2_ep, sleep: 1, launcher: external, settings: own}
  - {model: smollm2-135m, parallel: [tp1, pp2], settings: own}
  - {model: smollm2-135m, parallel: tp1, launcher: external, settings: own}
serve:
  max-num-batched-tokens: 128
