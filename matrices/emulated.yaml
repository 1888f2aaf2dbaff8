# Real vllm-ascend without an NPU (--emulate): all five axes and both launchers, on tiny random models.
backend: ascend
axes:
  model: [tiny-qwen, tiny-qwen-w8a8, tiny-qwen-moe, tiny-qwen-moe-w8a8, tiny-deepseek-bf16]
  parallel: [tp2, pp2, dp2, tp2_ep, dp2_tp2_ep]
  graph: [eager, acl, acl_decode, acl_full, acl_both]
  sleep: [0, 1, 2]
  nz: [0, 1, 2]
  launcher: [serve, external]
cover: {pr: none, nightly: pairwise, weekly: 3}
include:
  - {model: tiny-qwen, parallel: tp2, graph: acl, sleep: 2, nz: 0, launcher: external}
  - {model: tiny-qwen, parallel: pp2, graph: eager, sleep: 1, nz: 0, launcher: serve}
  - {model: tiny-qwen, parallel: dp2, graph: acl_full, sleep: 0, nz: 0, launcher: serve}
  - {model: tiny-qwen-w8a8, parallel: tp2, graph: eager, sleep: 0, nz: 1, launcher: serve}
  - {model: tiny-qwen-w8a8, parallel: tp2, graph: eager, sleep: 1, nz: 1, launcher: serve} # must be refused
  - {model: tiny-qwen-moe, parallel: dp2_tp2_ep, graph: eager, sleep: 2, nz: 0, launcher: serve}
  - {model: tiny-deepseek-bf16, parallel: tp2_ep, graph: acl_decode, sleep: 0, nz: 2, launcher: serve}
serve:
  max-model-len: 512
  max-num-seqs: 16
  max-num-batched-tokens: 256 # so that long prompts are read in chunks
  compilation-config: {cudagraph_capture_sizes: [4, 16]}
