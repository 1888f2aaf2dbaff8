# The catalog: every matrix can name these models. See docs/matrices.md for the keys.
models:
  # For the CPU backend and the emulated device. The tiny models have random weights and are generated on first use.
  tiny-qwen:
    generated: qwen3
    model_type: qwen3
    family: qwen
    heads: 4
    layers: 2
    experts: 0
    dtype: float32
  tiny-qwen-moe:
    generated: qwen3_moe
    model_type: qwen3_moe
    family: qwen
    heads: 4
    layers: 2
    experts: 8
    dtype: float32
  tiny-deepseek:
    generated: deepseek_v2
    model_type: deepseek_v2
    family: deepseek
    heads: 4
    layers: 2
    experts: 8
    mla: true
    dtype: float32
  tiny-deepseek-v3: {like: tiny-deepseek, generated: deepseek_v3, model_type: deepseek_v3}
  # NZ converts no float32 weights, so the NZ axis needs these.
  tiny-qwen-bf16: {like: tiny-qwen, dtype: bfloat16}
  tiny-deepseek-bf16: {like: tiny-deepseek, dtype: bfloat16}
  tiny-qwen-w8a8: {like: tiny-qwen-bf16, generated: qwen3_w8a8, quantization: w8a8}
  tiny-qwen-moe-w8a8: {like: tiny-qwen-moe, generated: qwen3_moe_w8a8, dtype: bfloat16, quantization: w8a8}
  # For the features of docs/features.md.
  tiny-llama: {like: tiny-qwen, generated: llama, model_type: llama, family: llama}
  tiny-deepseek-mtp: {like: tiny-deepseek-v3, generated: deepseek_mtp}
  tiny-qwen-tools:
    like: tiny-qwen
    generated: qwen3_tools
    serve:
      enable-auto-tool-choice: true
      tool-call-parser: hermes
      reasoning-parser: qwen3
      structured-outputs-config: {backend: xgrammar, disable_any_whitespace: true} # or it pads JSON for ever
  tiny-gemma: {like: tiny-qwen, generated: gemma3_text, model_type: gemma3_text, family: gemma, hybrid: true}
  tiny-qwen-next:
    like: tiny-qwen
    generated: qwen3_next
    model_type: qwen3_next
    experts: 2
    hybrid: true
    dtype: bfloat16 # the only one that its CPU kernels take
    serve: {max-model-len: 1024}
  tiny-idefics: {like: tiny-qwen, generated: idefics3, model_type: idefics3, family: idefics, images: true}
  tiny-eagle:
    like: tiny-llama
    serve: {speculative-config: {method: eagle, model: $MODEL/eagle, num_speculative_tokens: 3}}
  tiny-mtp:
    like: tiny-deepseek-mtp
    serve:
      speculative-config: {method: mtp, num_speculative_tokens: 2}
      max-num-batched-tokens: 1024 # with MTP and MLA on the CPU, a longer prompt waits for ever
  tiny-ngram:
    like: tiny-qwen
    serve:
      speculative-config: {method: ngram, prompt_lookup_min: 1, prompt_lookup_max: 3, num_speculative_tokens: 3}
  tiny-draft:
    like: tiny-qwen-tools
    serve: {speculative-config: {method: draft_model, model: $MODEL/draft, num_speculative_tokens: 3}}
  tiny-lora:
    like: tiny-qwen-tools
    serve:
      enable-lora: true
      lora-modules: [one=$MODEL/adapter-1, two=$MODEL/adapter-2, three=$MODEL/adapter-3]
      max-loras: 2 # fewer than there are adapters, so that they take turns
      max-lora-rank: 8
      # With the head among them, prompt logprobs in a batch kill vLLM's CPU engine.
      lora-target-modules: [qkv_proj, o_proj, gate_up_proj, down_proj]
    env: {VLLM_ALLOW_RUNTIME_LORA_UPDATING: 1}
    proves: {config: {lora_config.max_loras: 2}}
  smollm2-135m:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    family: smollm
    heads: 9
    layers: 30
    experts: 0
    weights_gib: 0.25
    tasks: [{name: short_cloze, concurrency: 32}]
  granite-moe:
    source: ibm-granite/granite-3.1-1b-a400m-instruct
    family: granite
    heads: 16
    layers: 24
    experts: 32
    weights_gib: 2.5

  # For Ascend. Shapes are those of Megatron-Bridge's providers for these models; a shape that is left out
  # is unknown. weights_gib is the nominal parameter count times the bytes of a weight.
  qwen3-0.6b:
    source: Qwen/Qwen3-0.6B
    <<: &qwen3 {family: qwen, model_type: qwen3, experts: 0}
    heads: 16
    layers: 28
    weights_gib: 1.1
    tasks: &once_recorded [{name: gsm8k, required: false, concurrency: 256}]
  qwen3-8b:
    source: Qwen/Qwen3-8B
    <<: &qwen3_8b {<<: *qwen3, heads: 32, layers: 36}
    weights_gib: 15
    tasks:
      - <<: &gsm8k_chat
          name: gsm8k
          num_fewshot: 5
          apply_chat_template: true
          chat_template_kwargs: {enable_thinking: false}
          concurrency: 256
        published:
          items: 1319
          scores: {"exact_match,strict-match": 0.765, "exact_match,flexible-extract": 0.81}
          source: vllm-ascend 0.23.0, tests/e2e/models/configs/Qwen3-8B.yaml (A2, TP1)
  qwen3-30b-a3b:
    source: Qwen/Qwen3-30B-A3B
    <<: &qwen3_30b {family: qwen, model_type: qwen3_moe, heads: 32, layers: 48, experts: 128}
    weights_gib: 57
    serve: {gpu-memory-utilization: 0.8} # C-Eval needs prompt logprobs, for which vLLM keeps no memory
    tasks:
      - <<: &gsm8k {name: gsm8k, num_fewshot: 5, concurrency: 256}
        published:
          items: 1319
          scores: {"exact_match,strict-match": 0.89, "exact_match,flexible-extract": 0.85}
          source: vllm-ascend 0.23.0, tests/e2e/models/configs/Qwen3-30B-A3B.yaml (A2, TP2 EP)
      - name: ceval-valid
        num_fewshot: 5
        published:
          items: 1346
          scores: {"acc,none": 0.84}
          source: vllm-ascend 0.23.0, tests/e2e/models/configs/Qwen3-30B-A3B.yaml (A2, TP2 EP)
  deepseek-v2-lite:
    source: deepseek-ai/DeepSeek-V2-Lite
    <<: &v2_lite {family: deepseek, model_type: deepseek_v2, heads: 16, layers: 27, experts: 64, mla: true}
    weights_gib: 29
    serve: &remote_code {trust-remote-code: true}
    tasks:
      - name: gsm8k
        concurrency: 256
        published:
          items: 1319
          scores: {"exact_match,strict-match": 0.385, "exact_match,flexible-extract": 0.385}
          source: vllm-ascend 0.11.0, tests/e2e/models/configs/DeepSeek-V2-Lite.yaml (A2, TP2)
  deepseek-v2-lite-chat:
    source: deepseek-ai/DeepSeek-V2-Lite-Chat
    <<: *v2_lite
    weights_gib: 29
    serve: *remote_code
    tasks: *once_recorded

  # vllm-ascend's own checkpoints, which it publishes on ModelScope.
  qwen3-1.7b-w4a8:
    source: vllm-ascend/Qwen3-1.7B-W4A8-V1
    env: &modelscope {VLLM_USE_MODELSCOPE: "true"}
    <<: *qwen3
    heads: 16
    layers: 28
    quantization: w4a8
    weights_gib: 0.8
    tasks: *once_recorded
  qwen3-8b-w8a8:
    source: vllm-ascend/Qwen3-8B-W8A8
    env: *modelscope
    <<: *qwen3_8b
    quantization: w8a8
    weights_gib: 7.5
    tasks:
      - <<: *gsm8k_chat
        published:
          items: 1319
          scores: {"exact_match,strict-match": 0.80, "exact_match,flexible-extract": 0.82}
          source: vllm-ascend 0.23.0, tests/e2e/models/configs/Qwen3-8B-W8A8.yaml (A2, TP1)
  qwen3-30b-a3b-w8a8:
    source: vllm-ascend/Qwen3-30B-A3B-W8A8
    env: *modelscope
    <<: *qwen3_30b
    quantization: w8a8
    weights_gib: 28.5
    tasks:
      - <<: *gsm8k
        published:
          items: 1319
          scores: {"exact_match,strict-match": 0.90, "exact_match,flexible-extract": 0.80}
          source: vllm-ascend 0.23.0, tests/e2e/models/configs/Qwen3-30B-A3B-W8A8.yaml (A2, TP2 EP)
  deepseek-v2-lite-w8a8:
    source: vllm-ascend/DeepSeek-V2-Lite-W8A8
    env: *modelscope
    <<: *v2_lite
    quantization: w8a8
    weights_gib: 14.5
    serve: *remote_code
    tasks: *once_recorded
  # Cut down to a few layers, so they talk nonsense and have no tasks.
  deepseek-v3-pruning:
    source: vllm-ascend/DeepSeek-V3-Pruning
    env: *modelscope
    <<: &v3 {family: deepseek, model_type: deepseek_v3, mla: true, serve: *remote_code}
  deepseek-v3.1-w4a8-pruning:
    source: vllm-ascend/DeepSeek-V3.1-W4A8-puring # as it is spelled there
    env: *modelscope
    <<: *v3
    quantization: w4a8
