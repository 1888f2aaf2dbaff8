# What a graph mode and NZ buy. No figure is shipped: record your own, as docs/speed.md says.
backend: ascend
name: speed
socs: [a2, a3, a5]
axes:
  model: [qwen3-8b, qwen3-8b-w8a8]
  parallel: tp1
  graph: [eager, acl, acl_decode]
  nz: [0, 2]
cover: {weekly: all}
serve:
  max-model-len: 4096
  max-num-seqs: 64
benchmarks:
  - {name: one user, input: 1024, output: 128, concurrency: 1}
  - {name: full batch, input: 1024, output: 256, concurrency: 64}
