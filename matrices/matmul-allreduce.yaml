# At TP2, since with one card there is no all-reduce to fuse.
backend: ascend
name: matmul_allreduce
socs: a2
releases: "<0.25"
axes:
  model: qwen3-0.6b
  parallel: tp2
  graph: acl
  launcher: [serve, external]
cover: {nightly: all, weekly: all}
serve:
  max-model-len: 4096
  max-num-seqs: 64
  compilation-config: {cudagraph_capture_sizes: [4, 16, 32, 64]}
env: {VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE: 1, HCCL_BUFFSIZE: 500}
proves: {uses: MatmulAllreduceRowParallelOp}
