# Features of real vllm-ascend without an NPU (--emulate).
backend: ascend
releases: ">=0.23,<0.24"
models:
  tiny-eplb:
    like: tiny-qwen-moe
    additional_config:
      eplb_config: {dynamic_eplb: true, expert_heat_collection_interval: 40, algorithm_execution_interval: 10}
    env: {DYNAMIC_EPLB: "true"}
  tiny-dcp:
    like: tiny-deepseek-bf16
    serve: {decode-context-parallel-size: 2, max-model-len: 1024}
  tiny-flashcomm:
    like: tiny-qwen
    env: {VLLM_ASCEND_ENABLE_FLASHCOMM1: 1}
    additional_config: {weight_prefetch_config: {enabled: true}}
    proves: {uses: SequenceRowParallelOp, config: {ascend_config.weight_prefetch_config.enabled: true}}
axes:
  model: [tiny-ngram, tiny-eagle, tiny-lora, tiny-idefics]
  parallel: tp1
  graph: eager
cover: {pr: none, nightly: each, weekly: each}
include:
  - {model: tiny-eplb, parallel: tp2_ep}
  - {model: [tiny-dcp, tiny-flashcomm], parallel: tp2}
serve:
  max-model-len: 512
  max-num-seqs: 16
  max-num-batched-tokens: 256 # so that long prompts are read in chunks
