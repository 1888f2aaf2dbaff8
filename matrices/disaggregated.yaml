# Disaggregated prefill on one host. The engine's environment needs Mooncake, as vllm-ascend's images have it.
backend: ascend
name: pd
releases: ">=0.12" # older ones cannot count what a decoder takes, and lack the option for external DP
axes:
  model: [qwen3-8b, deepseek-v2-lite]
  parallel: [p_tp1_d_tp1, p_tp2_d_tp1, p_tp2_ep_d_dp2_ep]
  graph: [eager, p_eager_d_acl_decode]
cover: {nightly: each, weekly: pairwise}
serve:
  max-model-len: 4096
  max-num-seqs: 64
  compilation-config: {cudagraph_capture_sizes: [4, 16, 32, 64]}
decode:
  serve: {data-parallel-external-lb: true}
