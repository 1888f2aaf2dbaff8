backend: ascend
axes:
  model: [deepseek-v2-lite, deepseek-v2-lite-w8a8]
  parallel: [tp2, tp2_ep, dp2_ep, pp2]
  graph: [eager, acl, acl_decode]
  sleep: [0, 1, 2]
  nz: [0, 2]
  comm:
    plain: {}
    aiv: {env: {HCCL_OP_EXPANSION_MODE: AIV}}
cover: {pr: each, nightly: pairwise, weekly: 3}
exclude:
  - {graph: acl_decode, parallel: pp2, why: "not deployed here"}
include:
  - {model: deepseek-v2-lite, parallel: dp2_tp2_ep, graph: acl_decode, sleep: 2}
serve: {max-model-len: 4096}
env: {HCCL_BUFFSIZE: 1024}
