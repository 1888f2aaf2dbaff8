# vllm-ascend's own Mooncake connector, between a prefiller and a decoder on the emulated device.
backend: ascend
name: pd
releases: ">=0.12" # older ones cannot count what a decoder takes, and lack the option for external DP
axes:
  model: [tiny-qwen, tiny-deepseek-bf16]
  parallel: [p_tp1_d_tp1, p_tp2_d_tp1, p_tp1_d_dp2_ep]
  graph: [eager, p_eager_d_acl_decode]
cover: {pr: none, nightly: each, weekly: pairwise}
serve:
  max-model-len: 512
  max-num-seqs: 16
  max-num-batched-tokens: 256
  compilation-config: {cudagraph_capture_sizes: [4, 16]}
decode:
  serve: {data-parallel-external-lb: true}
