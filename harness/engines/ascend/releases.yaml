# What vllm-ascend's releases do. `tox -e contract` compares this file with their published source.

oldest: 0.11.0
assumed: 0.23.0.post1 # by `plan` and `lint`, where nothing can be detected

# A tree has a feature if a file that `source` names `has` the pattern, or if none does where it is given as
# `lacks`. `releases` says the same of a bare version number. Where the newest releases have a feature, it is
# told by the absence of the old code if possible, which survives a refactoring.
features:
  ge:
    says: GE (torchair) graphs
    releases: "<0.12"
    source: vllm_ascend/ascend_config.py
    has: torchair_graph_config
  acl_full:
    says: FULL graphs; without it they become eager
    releases: ">=0.12"
    source: vllm_ascend/attention/attention_v1.py
    lacks: 'aclgraph_support: .*\s+AttentionCGSupport\.UNIFORM_SINGLE_TOKEN_DECODE'
  acl_both:
    says: FULL_AND_PIECEWISE graphs; without it they become PIECEWISE
    releases: ">=0.21"
    source: vllm_ascend/platform.py
    lacks: 'FULL_AND_PIECEWISE:\s+compilation_config\.cudagraph_mode = CUDAGraphMode\.PIECEWISE'

  mla_prefill_in_bfloat16:
    says: MLA's prefill attention rounds to bfloat16, whatever the model's dtype
    releases: ">=0.19"
    source: vllm_ascend/attention/mla_v1.py
    has: need_dtype_convert

  prompt_logprobs:
    says: Prompt logprobs; without it a request for them kills the engine (vllm-ascend pull request 4998)
    releases: "!=0.12.*"
    source: vllm_ascend/worker/model_runner_v1.py
    lacks: 'class NPUModelRunner\(GPUModelRunner\)[\s\S]*_get_prompt_logprobs_dict\(\s+.*\s+scheduler_output,'

  nz_variable:
    says: NZ is set by VLLM_ASCEND_ENABLE_NZ
    releases: ">=0.11.0rc1,<0.27"
    source: vllm_ascend/envs.py
    has: '"VLLM_ASCEND_ENABLE_NZ"'
  nz_key:
    says: NZ is set by additional_config.weight_nz_mode
    releases: ">=0.20.2"
    source: vllm_ascend/ascend_config.py
    has: weight_nz_mode
  nz_mode_2:
    says: NZ mode 2, which also converts BF16 and FP16 weights
    releases: ">=0.13"
    source: vllm_ascend/utils.py
    lacks: def is_enable_nz\(
  nz_1_converts_floats:
    says: NZ mode 1 converts BF16 and FP16 weights
    releases: "==0.12.*"
    source: vllm_ascend/utils.py
    has: def is_enable_nz\(\)
  w4a8_dense:
    says: W4A8 linear layers, which a dense W4A8 model needs
    releases: "!=0.27.*,!=0.28.*,!=0.29.*,!=0.30.*"
    source: vllm_ascend/quantization/**/w4a8*.py
    has: class AscendW4A8DynamicLinearMethod

  sleep_keeps_buffers:
    says: Level 2 sleep keeps the model's buffers
    releases: ">=0.11"
    source: vllm_ascend/worker/worker*.py
    has: _sleep_saved_buffers|class NPUWorker\(GPUWorker\)
  reload_weights:
    says: The worker has reload_weights
    releases: ">=0.24"
    source: vllm_ascend/worker/worker*.py
    has: def reload_weights\(|class NPUWorker\(GPUWorker\)
  wake_transposes_experts:
    says: Waking transposes the weights of unquantized experts
    releases: ">=0.12,<0.26"
    source: vllm_ascend/worker/worker*.py
    has: w13_weight

  a5:
    says: The A5 chip
    releases: ">=0.12"
    source: vllm_ascend/utils.py
    lacks: class AscendSocVersion
  310p_w8a8:
    says: W8A8 on 310P
    releases: ">=0.15"
    source: vllm_ascend/_310p/quantization/**/*.py
    has: W8A8
  310p_always_nz:
    says: 310P converts weights to NZ whatever the mode
    releases: ">=0.16"
    source: vllm_ascend/utils.py
    has: 'if (is_310p\(\)|.*FORCE_NZ):\s+return True'
  310p_acl_decode:
    says: FULL_DECODE_ONLY graphs on 310P
    releases: ">=0.17"
    source: vllm_ascend/_310p/**/*runner*.py
    has: CUDAGraphMode

  rank_pin:
    says: A request can be pinned to a DP rank
    releases: ">=0.12"
    source: vllm/entrypoints/**/*serving*.py
    has: X-data-parallel-rank
  mixed_token_masks: # before, swapping two rows of the batch gave both the mask of one
    says: Requests with different allowed_token_ids can share a batch
    releases: ">=0.32"
    source: vllm/v1/worker/*input_batch.py
    lacks: allowed_token_ids_mask_cpu_tensor\[i1\],
  bad_words_in_drafts:
    says: bad_words holds under speculation
    releases: ">=0.12"
    source: vllm/v1/**/bad_words.py
    has: apply_bad_words_with_drafts|expanded_local_pos
  thinking_budget:
    says: thinking_token_budget has an effect
    releases: ">=0.32"
    source: vllm_ascend/triton_kernel_overrides.py
    has: thinking_budget
  mixed_grammar_backends:
    says: A grammar that cannot be compiled fails only its own request
    releases: ">=0.26"
    source: vllm/v1/structured_output/__init__.py
    has: Failed to compile grammar
  inline_system:
    says: /v1/messages takes system messages among the others
    releases: ">=0.23"
    source: vllm/entrypoints/anthropic/protocol.py
    has: '"assistant", "system"'
  zero_cached_tokens:
    says: Usage has prompt_tokens_details even if no token was cached
    releases: ">=0.25"
    source: vllm/entrypoints/openai/completion/serving.py
    has: num_cached_tokens is not None
  no_empty_tool_calls:
    says: A chat answer without a call has no tool_calls
    releases: ">=0.25"
    source: vllm/entrypoints/openai/chat_completion/protocol.py
    has: data\.pop\("tool_calls"
  kv_transfer_counter:
    says: /metrics counts the tokens that a KV connector delivered
    releases: ">=0.12"
    source: vllm/v1/metrics/loggers.py
    has: '"vllm:external_prefix_cache_hits"'
  nnodes:
    says: One DP rank can span hosts
    releases: ">=0.12"
    source: vllm/engine/arg_utils.py
    has: '"--nnodes"'

# The model types that have a GE implementation: register_torchair_model in vllm_ascend/torchair/utils.py.
# Others, such as qwen3, pass the check on the name but cannot take the arguments that GE's runner passes.
ge_model_types: [deepseek_v2, deepseek_v3, deepseek_v32, kimi_k2, pangupromoe, qwen2, qwen3_moe]

# What goes with each release: its Dockerfile and requirements.txt, and docs/source/community/versioning_policy.md.
stacks:
  0.11.0: {vllm: 0.11.0, torch: 2.7.1, torch_npu: 2.7.1, cann: 8.3.RC2}
  0.12.0rc1: {vllm: 0.12.0, torch: 2.8.0, torch_npu: 2.8.0, cann: 8.3.RC2}
  0.13.0: {vllm: 0.13.0, torch: 2.8.0, torch_npu: 2.8.0.post2, cann: 8.5.0}
  0.14.0rc1: {vllm: 0.14.1, torch: 2.9.0, torch_npu: 2.9.0, cann: 8.5.0}
  0.15.0rc1: {vllm: 0.15.0, torch: 2.9.0, torch_npu: 2.9.0, cann: 8.5.0}
  0.16.0rc1: {vllm: 0.16.0, torch: 2.9.0, torch_npu: 2.9.0, cann: 8.5.1}
  0.17.0rc1: {vllm: 0.17.0, torch: 2.9.0, torch_npu: 2.9.0, cann: 8.5.1}
  0.18.0: {vllm: 0.18.0, torch: 2.9.0, torch_npu: 2.9.0, cann: 8.5.1}
  0.19.1rc1: {vllm: 0.19.1, torch: 2.9.0, torch_npu: 2.9.0, cann: 8.5.1}
  0.20.2rc1: {vllm: 0.20.2, torch: 2.10.0, torch_npu: 2.10.0, cann: 9.0.0}
  0.21.0rc1: {vllm: 0.21.0, torch: 2.10.0, torch_npu: 2.10.0, cann: 9.0.0}
  0.22.1rc1: {vllm: 0.22.1, torch: 2.10.0, torch_npu: 2.10.0, cann: 9.0.0}
  0.23.0.post1: {vllm: 0.23.0, torch: 2.10.0, torch_npu: 2.10.0.post4, cann: 9.1.0}
  0.24.0rc1: {vllm: 0.24.0, torch: 2.10.0, torch_npu: 2.10.0.post2, cann: 9.0.1}
  0.25.1rc1: {vllm: 0.25.1, torch: 2.10.0, torch_npu: 2.10.0.post2, cann: 9.0.1}
  0.26.0rc1: {vllm: 0.26.0, torch: 2.10.0, torch_npu: 2.10.0.post4, cann: 9.1.0}
  0.27.1rc1: {vllm: 0.27.1, torch: 2.10.0, torch_npu: 2.10.0.post4, cann: 9.1.0}
  0.28.0rc1: {vllm: 0.28.0, torch: 2.10.0, torch_npu: 2.10.0.post4, cann: 9.1.0}
  0.29.0rc1: {vllm: 0.29.0, torch: 2.10.0, torch_npu: 2.10.0.post4, cann: 9.1.0}
  0.30.0rc2: {vllm: 0.30.0, torch: 2.10.0, torch_npu: 2.10.0.post4, cann: 9.2.0}
  0.35.0rc1: {vllm: 0.35.0, torch: 2.13.0, torch_npu: 2.13.0.post1, cann: 9.3.0}
