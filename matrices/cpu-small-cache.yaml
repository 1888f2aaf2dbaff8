# A KV cache of 40 blocks, which a few requests fill. So the scheduler must preempt and evict by itself.
backend: cpu
axes:
  model: [tiny-qwen, tiny-deepseek]
  parallel: [tp1, pp2]
  graph: [eager]
  cache:
    small:
      serve: {num-gpu-blocks-override: 40}
      proves: {config: {cache_config.num_gpu_blocks_override: 40}}
cover: {pr: none, nightly: each, weekly: all}
serve:
  max-num-batched-tokens: 128
