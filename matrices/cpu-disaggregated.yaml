# Disaggregated prefill on the CPU engine, where NIXL carries the KV over TCP.
backend: cpu
name: pd
axes:
  model: [tiny-qwen, tiny-qwen-moe, tiny-deepseek]
  parallel: [p_tp1_d_tp1, p_tp2_d_tp1, p_tp1_d_tp2, p_tp1_d_dp2_ep, 2p_tp1_d_tp1]
  graph: eager
  decoder:
    plain: {}
    external_dp:
      decode:
        serve: {data-parallel-external-lb: true}
      proves: {config: {parallel_config.data_parallel_external_lb: true}}
    small_cache: # so that the decoder must preempt
      decode:
        serve: {num-gpu-blocks-override: 24}
      proves: {config: {cache_config.num_gpu_blocks_override: 24}}
    ngram:
      serve:
        speculative-config: {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 3, prompt_lookup_min: 1}
      proves: {config: {speculative_config.method: ngram}}
cover: {pr: none, nightly: each, weekly: pairwise}
exclude:
  - decoder: external_dp
    parallel: [p_tp1_d_tp1, p_tp2_d_tp1, p_tp1_d_tp2, 2p_tp1_d_tp1]
    why: external DP needs a decoder with DP
include:
  - {model: tiny-qwen, parallel: p_tp1_d_tp1, decoder: small_cache}
