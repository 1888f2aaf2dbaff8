"""The routes, methods, attributes and messages that the probe and the checks rely on."""

import re
from pathlib import Path

import pytest

from harness.engines.ascend.engine import AscendEngine
from harness.files import ENGINE_PATH

pytestmark = pytest.mark.contract

WORKER = "vllm_ascend/worker/worker*.py"

# The trait that they are needed for, if any; files; and the patterns that the files must hold.
RELIED_ON = [
    (None, WORKER, [r"def get_model\(|class NPUWorker\(GPUWorker\)"]),
    (None, "vllm/v1/worker/gpu_worker.py", [r"def get_model\("]),
    (None, WORKER, [re.escape(AscendEngine.wake_refusal), r"self\.model_runner\b"]),
    (None, WORKER, [r"^import torch_npu", r"mem_get_info\(", r"def sleep\(", r"def wake_up\("]),
    (None, "vllm_ascend/compilation/acl_graph.py", [r"\.replay\(\)", r"context\.cudagraph_runtime_mode"]),
    (None, "vllm_ascend/compilation/*graph.py", [r"torch\.npu\.NPUGraph"]),
    (None, "vllm_ascend/ascend_config.py", [r"def get_ascend_config\("]),
    (None, "vllm_ascend/utils.py", [r"ACL_FORMAT_FRACTAL_NZ = 29"]),
    (None, "vllm_ascend/ops/linear.py", [r"class AscendRowParallelLinear\(RowParallelLinear\)"]),
    (None, "vllm_ascend/attention/mla_v1.py", [r"self\.W_UV\b", r"self\.W_UK_T\b"]),
    (
        None,
        "vllm_ascend/device_allocator/camem.py",
        ["def get_instance", "pointer_to_data", "cpu_backup_tensor"],
    ),
    (None, "vllm_ascend/device_allocator/camem.py", ["expandable_segments:True"]),
    (None, "vllm/forward_context.py", [r"assert _forward_context is not None", "cudagraph_runtime_mode: "]),
    (None, "vllm/distributed/parallel_state.py", [rf"def get_{kind}_group\(" for kind in ("tp", "pp", "dp")]),
    (
        None,
        "vllm/model_executor/layers/fused_moe/*.py",
        [r"\.global_num_experts\b", r"\.local_num_experts\b"],
    ),
    (None, "vllm/model_executor/layers/fused_moe/*.py", [r"def weight_loader\(", '"w13_weight"']),
    (None, "vllm/v1/metrics/loggers.py", ["vllm:prompt_tokens", "vllm:generation_tokens"]),
    (None, "vllm/v1/metrics/loggers.py", ["vllm:request_success", "vllm:prefix_cache_hits"]),
    (None, "vllm/entrypoints/**/*.py", ['"/sleep"', '"/wake_up"', '"/is_sleeping"', '"/collective_rpc"']),
    (None, "vllm/entrypoints/**/*.py", ['"/health"', '"/tokenize"', '"/detokenize"', "return_token_ids"]),
    (
        "ge",
        "vllm_ascend/torchair/torchair_model_runner.py",
        [r"self\.torchair_compiled_model = torch\.compile"],
    ),
    ("ge", "vllm_ascend/torchair/torchair_model_runner.py", [r"self\.torchair_compiled_models\["]),
    ("reload_weights", "vllm/v1/worker/**/*model_runner.py", [r"def reload_weights\([^)]*weights_path"]),
]


def test_what_is_relied_on_is_there(published):
    missing = []
    for trait, files, patterns in RELIED_ON:
        if trait is None or published.release.has(trait):
            text = published.text(files)
            missing += [
                (files, pattern) for pattern in patterns if not re.search(pattern, text, re.MULTILINE)
            ]
    assert missing == []


def test_each_reload_call_names_a_method_of_the_worker_or_its_extension(published):
    extension = "".join(file.read_text() for file in ENGINE_PATH.glob("npu_matrix_engine/*.py"))
    engine, code = published.engine(), published.text(WORKER) + extension
    for case in (case for case, _ in published.launches(["a2"]) if case.sleep and case.expect == "pass"):
        calls = engine.reload_calls(case, Path("weights"))
        assert calls or (case.sleep == 1 and case.model.quantization), case
        assert all(f"def {call['method']}(" in code for call in calls), case
