test_name: "Orchard, two prefillers"
model: "example/Orchard-MoE"
num_nodes: 4
npu_per_node: 16
routing: {type: disaggregated_prefill, groups: {prefiller: [0, 1], decoder: [2, 3]}}
config:
  - {node_index: 0, dp_size: 2, dp_size_local: 2, dp_rank_start: 0, tp_size: 2, cp_size: 4}
  - {node_index: 1, dp_size: 2, dp_size_local: 2, dp_rank_start: 0, tp_size: 2, cp_size: 4}
  - {node_index: 2, dp_size: 16, dp_size_local: 8, dp_rank_start: 0, tp_size: 2}
  - {node_index: 3, dp_size: 16, dp_size_local: 8, dp_rank_start: 8, tp_size: 2}
env_common: &env_common
  SERVER_PORT: "${PORT}"
  HCCL_BUFFSIZE: 1024
  LD_LIBRARY_PATH: "/opt/mooncake:$LD_LIBRARY_PATH"
templates:
  - &prefiller
    envs: {<<: *env_common, VLLM_RPC_TIMEOUT: 600}
    server_cmd_template:
      - --port=$SERVER_PORT
      - --data-parallel-size=${DP_SIZE}
      - --data-parallel-rank=${DP_RANK}
      - --tensor-parallel-size=${TP_SIZE}
      - --prefill-context-parallel-size=${CP_SIZE}
      - --enable-expert-parallel
      - --enforce-eager
      - --max-model-len=131072
      - --kv-transfer-config
      - >-
        {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer", "kv_port": "30000",
        "kv_connector_extra_config": {"use_ascend_direct": true,
        "prefill": {"dp_size": 2, "tp_size": 2}, "decode": {"dp_size": 16, "tp_size": 2}}}
  - *prefiller
  - &decoder
    envs: *env_common
    server_cmd_template:
      - --port=$SERVER_PORT
      - --data-parallel-size=${DP_SIZE}
      - --data-parallel-rank=${DP_RANK}
      - --tensor-parallel-size=${TP_SIZE}
      - --enable-expert-parallel
      - '--compilation-config={"cudagraph_mode": "FULL_DECODE_ONLY"}'
      - --max-model-len=132096
      - --kv-transfer-config
      - >-
        {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer", "kv_port": "30100",
        "kv_connector_extra_config": {"use_ascend_direct": true,
        "prefill": {"dp_size": 2, "tp_size": 2}, "decode": {"dp_size": 16, "tp_size": 2}}}
  - *decoder
benchmarks:
  long:
    case_type: performance
    dataset_path: example/text-in128k-bs512-prefix90
    max_out_len: 1072
    batch_size: 8
    baseline: 240.5
