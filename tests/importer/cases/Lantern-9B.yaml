_envs: &envs
  SERVER_PORT: "DEFAULT_PORT"
  HCCL_BUFFSIZE: "512"
  WINDOW: "2048"
_old: &old
  VLLM_ASCEND_ENABLE_PREFETCH_MLP: "1"
_server_cmd: &server_cmd
  - "--port"
  - "$SERVER_PORT"
  - "--quantization"
  - "ascend"
  - "--tensor_parallel_size=2"
  - "--max-model-len"
  - "${WINDOW}"
  - "--no-enable-prefix-caching"
  - "--max-num-seqs"
  - "16"
test_cases:
  - name: "Lantern-9B-eager"
    model: "example/Lantern-9B-W8A8"
    envs:
      <<: *envs
      <<: *old
    server_cmd: *server_cmd
    server_cmd_extra: ["--enforce-eager"]
    benchmarks:
  - name: "Lantern-9B-default"
    model: "example/Lantern-9B-W8A8"
    envs: {<<: [*envs, *old]}
    server_cmd: *server_cmd
    benchmarks:
      speed: &speed
        case_type: performance
        dataset_path: example/text-in1000-bs400
        max_out_len: 500
        batch_size: 16
        num_prompts: 64
        request_rate: 0
        baseline: 812.5
      unknown: {<<: *speed, dataset_path: example/photographs}
      unmeasured: {case_type: accuracy, dataset_conf: aime2025/aime2025_gen, baseline: 1}
      maths: {case_type: accuracy, dataset_conf: gsm8k/gsm8k_gen_0_shot, baseline: 91}
      riddles: {case_type: accuracy, dataset_conf: riddles/riddles_gen, baseline: 40}
      switched_off:
  - name: "Lantern-9B-draft"
    model: "example/Lantern-9B-W8A8"
    envs: {<<: [*envs, *old], VLLM_ASCEND_ENABLE_NZ: "2"}
    server_cmd: *server_cmd
    server_cmd_extra:
      - "--max-num-seqs"
      - "4"
      - "--speculative-config.method"
      - "ngram"
      - "--compilation_config"
      - '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4]}'
      - "--additional-config"
      - '{"eplb_config": {"dynamic_eplb": "true", "mode": "on", "step": "7"}}'
    prompts: ["Light the way"]
  - name: "Lantern-9B-pictures"
    model: "example/Lantern-9B-W8A8"
    envs: *envs
    server_cmd: *server_cmd
    test_content: [image]
