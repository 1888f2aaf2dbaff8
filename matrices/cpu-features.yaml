# Speculation, adapters, tools, images and hybrid attention on real vLLM without an NPU.
backend: cpu
models:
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
    proves: {config: {lora_config.max_loras: 2}, uses: RowParallelLinearWithLoRA}
axes:
  model: [tiny-eagle, tiny-mtp, tiny-ngram, tiny-draft, tiny-lora, tiny-idefics, tiny-gemma, tiny-qwen-next]
  parallel: [tp1, tp2]
  graph: eager
cover: {pr: none, nightly: each, weekly: all}
include:
  - {model: tiny-eagle, parallel: tp1}
  - {model: tiny-lora, parallel: tp2}
serve:
  max-num-batched-tokens: 128 # so that long prompts are read in chunks
