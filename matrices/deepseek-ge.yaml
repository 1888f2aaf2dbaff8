# GE (torchair) graphs, which only 0.11.0 has. Its FAQ says that they do not support DeepSeek-V2-Lite,
# whose 16 heads are too few, so DeepSeek-V3-Pruning runs beside it.
backend: ascend
socs: [a2, a3]
axes:
  model: [deepseek-v3-pruning, deepseek-v2-lite]
  parallel: tp2
  graph: ge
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
    kv_nz:
      additional_config:
        ascend_scheduler_config: {enabled: true}
        torchair_graph_config: {enable_kv_nz: true}
      proves: {config: {ascend_config.torchair_graph_config.enable_kv_nz: true}}
releases: "<0.12"
cover: {nightly: all, weekly: all}
serve:
  dtype: float16
  max-model-len: 4096
  max-num-batched-tokens: 4096 # the Ascend scheduler does not split a prompt
  max-num-seqs: 64
