# How tokens reach experts under EP. The chip decides: on one host, A2 gathers, and A3 uses MC2 for small
# batches and all-to-all for large ones. The switch of 0.11.0's GE path needs W8A8 experts, which this model lacks.
backend: ascend
name: by_chip
socs: [a2, a3]
axes:
  model: deepseek-v3-pruning
  parallel: tp2_ep
  graph: acl
cover: {nightly: all, weekly: all}
serve:
  max-model-len: 4096
  max-num-seqs: 64
  compilation-config: {cudagraph_capture_sizes: [4, 16, 32, 64]}
env: {TASK_QUEUE_ENABLE: 1}
