backend: ascend
socs: [a2, a3]
axes:
  model: qwen3-8b-w8a8
  parallel: tp2
  graph: acl
  optimization:
    # Until 0.12 the next two also took the DENSE_OPTIMIZE switch. From 0.27 FlashComm skips this model.
    flashcomm:
      releases: ">=0.13,<0.27"
      env: {VLLM_ASCEND_ENABLE_FLASHCOMM1: 1}
      proves: &sequence_parallel {uses: SequenceRowParallelOp}
    prefetch:
      releases: ">=0.13,<0.18"
      env: {VLLM_ASCEND_ENABLE_PREFETCH_MLP: 1}
      proves: {config: {ascend_envs.VLLM_ASCEND_ENABLE_PREFETCH_MLP: true}}
    dense_flashcomm:
      releases: "<0.13"
      env: {VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE: 1, VLLM_ASCEND_ENABLE_FLASHCOMM1: 1}
      proves: *sequence_parallel
    dense_prefetch:
      releases: "<0.13"
      env: {VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE: 1, VLLM_ASCEND_ENABLE_PREFETCH_MLP: 1}
      proves:
        config: {ascend_envs: {VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE: true, VLLM_ASCEND_ENABLE_PREFETCH_MLP: true}}
    weight_prefetch:
      releases: ">=0.18,<0.24"
      additional_config: {weight_prefetch_config: {enabled: true}}
      proves: {config: {ascend_config.weight_prefetch_config.enabled: true}}
cover: {nightly: all, weekly: all}
serve:
  max-model-len: 4096
  max-num-seqs: 64
  compilation-config: {cudagraph_capture_sizes: [4, 16, 32, 64]}
