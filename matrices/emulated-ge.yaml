# GE graphs, which only vllm-ascend 0.11 has, on the emulated device (--emulate --release 0.11.0).
backend: ascend
releases: "<0.12"
axes:
  model: tiny-deepseek-v3 # GE's experts always route as V3's do
  parallel: [tp1, tp2]
  graph: ge
  sleep: [0, 2]
  variant:
    default:
      additional_config: {ascend_scheduler_config: {enabled: true}}
      proves: {config: {scheduler_config.scheduler_cls: vllm_ascend.core.scheduler.AscendScheduler}}
    multistream_mla:
      additional_config:
        ascend_scheduler_config: {enabled: true}
        torchair_graph_config: {enable_multistream_mla: true}
      proves: {config: {ascend_config.torchair_graph_config.enable_multistream_mla: true}}
    v1_scheduler: {}
cover: {pr: none, nightly: each, weekly: all}
include:
  - {parallel: tp2, sleep: 0, variant: v1_scheduler}
serve:
  max-model-len: 512
  max-num-batched-tokens: 512 # the Ascend scheduler does not split a prompt
  max-num-seqs: 8
