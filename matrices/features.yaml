# Speculation, adapters, tools, images, hybrid attention, context parallelism and EPLB. The drafter, the adapters
# and the EPLB settings are those of vllm-ascend's own tests, in 0.23.0 and 0.35.0rc1.
backend: ascend
socs: [a2, a3]
releases: ">=0.23"
models:
  qwen3-8b-eagle3:
    like: qwen3-8b
    tasks: []
    serve:
      speculative-config: {method: eagle3, model: RedHatAI/Qwen3-8B-speculator.eagle3, num_speculative_tokens: 3}
      <<: &parsers {enable-auto-tool-choice: true, tool-call-parser: hermes, reasoning-parser: qwen3}
    proves: {config: {speculative_config.method: eagle3}}
  qwen3-0.6b-lora:
    like: qwen3-0.6b
    tasks: []
    serve:
      <<: *parsers
      enable-lora: true
      lora-modules: [alice=charent/self_cognition_Alice, bob=charent/self_cognition_Bob]
      max-loras: 2
      max-lora-rank: 8
      lora-target-modules: [qkv_proj, o_proj, gate_up_proj, down_proj] # not the head, for prompt logprobs
  qwen3-vl-8b: {source: Qwen/Qwen3-VL-8B-Instruct, family: qwen, experts: 0, images: true, weights_gib: 16}
  qwen3.5-4b:
    source: Qwen/Qwen3.5-4B
    family: qwen
    experts: 0
    hybrid: true
    images: true
    weights_gib: 8
    serve: {max-model-len: 8192} # its blocks are long
  deepseek-v2-lite-dcp: {like: deepseek-v2-lite, tasks: [], serve: {decode-context-parallel-size: 2}}
  qwen3-30b-a3b-ascend-eplb:
    like: qwen3-30b-a3b-w8a8
    tasks: []
    releases: "<0.24"
    additional_config:
      eplb_config:
        {dynamic_eplb: true, expert_heat_collection_interval: 100, algorithm_execution_interval: 20, num_redundant_experts: 2}
    env: {DYNAMIC_EPLB: "true", HCCL_BUFFSIZE: 1024}
  qwen3-30b-a3b-eplb:
    like: qwen3-30b-a3b
    tasks: []
    releases: ">=0.35"
    socs: a3
    serve: {enable-eplb: true, eplb-config: {window_size: 128, step_interval: 256, num_redundant_experts: 2}}
    env: {HCCL_BUFFSIZE: 1024}
axes:
  model: [qwen3-8b-eagle3, qwen3-0.6b-lora, qwen3-vl-8b, qwen3.5-4b]
  parallel: [tp1, tp2]
  graph: [eager, acl_decode]
cover: {nightly: each, weekly: all}
include:
  - {model: deepseek-v2-lite-dcp, parallel: tp2, graph: acl_decode}
  - {model: [qwen3-30b-a3b-ascend-eplb, qwen3-30b-a3b-eplb], parallel: tp2_ep, graph: acl_decode}
serve:
  max-model-len: 4096
  max-num-seqs: 64
  compilation-config: {cudagraph_capture_sizes: [4, 16, 32, 64]}
