# Speculation, adapters, tools, images and hybrid attention on real vLLM without an NPU.
backend: cpu
axes:
  model: [tiny-eagle, tiny-mtp, tiny-ngram, tiny-draft, tiny-lora, tiny-idefics, tiny-gemma, tiny-qwen-next]
  parallel: [tp1, tp2]
  graph: eager
cover: {pr: none, nightly: each, weekly: all}
include:
  - {model: tiny-eagle, parallel: tp1}
  - {model: tiny-lora, parallel: tp2}
serve:
  max-num-batched-tokens: 128 # so that long prompts are read in chunks
