backend: ascend
name: ray
socs: [a2, a3, a5]
axes:
  model: [qwen3-0.6b, deepseek-v2-lite-chat]
  parallel: [pp2, tp2]
  graph: acl
cover: {nightly: each, weekly: all}
include:
  - {model: [qwen3-0.6b, deepseek-v2-lite-chat], parallel: pp2}
serve:
  distributed-executor-backend: ray
  max-model-len: 4096
  max-num-seqs: 64
  compilation-config: {cudagraph_capture_sizes: [4, 16, 32, 64]}
proves: {config: {parallel_config.distributed_executor_backend: ray}}
