"""Reads each kind of upstream case file into imported cases."""

import re
import shlex
from typing import Any

from harness.importer.cases import CannotImport, ImportedCase, case_from_options
from harness.importer.command import expand, read_options, read_serve
from harness.importer.formats import (
    Benchmark,
    InternalDpFile,
    LmEvalFile,
    LmEvalTask,
    SingleNodeCase,
    UpstreamDeployment,
    other_key_notes,
)

_PLAIN_REQUESTS = ("completion", "chat_completion")  # which the suites send as well


def single_node_case(test: SingleNodeCase) -> ImportedCase:
    """Return one entry of a single-node file as a case."""
    if test.service_mode != "openai":
        raise CannotImport(
            f"a disaggregated multimodal encoder (service_mode {test.service_mode}) is not supported"
        )
    if "kv_pool" in test.other():
        raise CannotImport("a KV pool (kv_pool) is not supported")
    if "image" in test.test_content or "mm_request" in test.other() or all_multimodal(test.benchmarks):
        raise CannotImport("a multimodal case (it sends images) is not supported")
    if not test.server_cmd:
        raise CannotImport("server_cmd is missing")
    options, notes = read_options(
        [expand(word, test.envs) for word in test.server_cmd + test.server_cmd_extra]
    )
    case = case_from_options(test.name, test.model, options, test.envs)
    case.notes += notes + benchmark_notes(test.benchmarks) + other_key_notes(test)
    case.notes += [
        f"test_content {kind} is not run" for kind in test.test_content if kind not in _PLAIN_REQUESTS
    ]
    return case


def internal_dp_case(file: InternalDpFile) -> ImportedCase:
    """Return the one case of a file that runs a server over several nodes."""
    if file.disaggregated_prefill.enabled:
        raise CannotImport("disaggregated prefill is not supported")
    if "kv_pool" in file.other():
        raise CannotImport("a KV pool (kv_pool) is not supported")
    if all_multimodal(file.benchmarks):
        raise CannotImport("a multimodal case (it sends images) is not supported")
    (leader, _), *followers = (_node_case(file, node) for node in file.deployment)
    for rank, (follower, options) in enumerate(followers, start=1):
        if not options.get("headless"):
            raise CannotImport(
                f"node {rank} is a server of its own (no --headless), and a case has one server"
            )
        if (follower.model, follower.axes) != (leader.model, leader.axes):
            raise CannotImport(f"node {rank} has another model, layout, graph mode or NZ mode than node 0")
        if different := _differences(leader, follower):
            leader.notes.append(f"node {rank} differs in {', '.join(different)}: every host takes node 0's")
    leader.notes += benchmark_notes(file.benchmarks) + other_key_notes(file, *file.deployment)
    return leader


def _node_case(file: InternalDpFile, node: UpstreamDeployment) -> tuple[ImportedCase, dict[str, Any]]:
    env = node.envs or file.env_common  # newer runners read only the first, older ones the second
    try:
        words = shlex.split(expand(node.server_cmd, env))
    except ValueError as error:
        raise CannotImport(f"server_cmd cannot be split into words: {error}") from None
    if words[:2] != ["vllm", "serve"] or not words[2:] or words[2].startswith("-"):
        raise CannotImport("server_cmd does not start with `vllm serve MODEL`")
    options, notes = read_options(words[3:])
    case = case_from_options(file.test_name, words[2], options, env)
    case.notes += notes
    return case, options


def _differences(leader: ImportedCase, follower: ImportedCase) -> list[str]:
    differing = []
    for section, ours in leader.settings.items():
        theirs = follower.settings[section]
        for key in sorted(ours | theirs):
            if ours.get(key) != theirs.get(key) and key != "api-server-count":
                differing.append(key)
    return differing


_OTHER_KINDS = {
    "vllm-vlm": "a multimodal case",
    "vllm-asr": "a multimodal case (speech recognition)",
    "vllm-rm": "a reward model, which generates no text,",
}
_TOP_LEVEL_IN_OLDER_FILES = (
    *("tensor_parallel_size", "enable_expert_parallel", "enforce_eager", "dtype", "quantization"),
    *("max_model_len", "gpu_memory_utilization", "trust_remote_code", "enable_thinking"),
)
_ENGINE_DEFAULTS = (("dtype", "auto"), ("trust_remote_code", False))


def lm_eval_case(file: LmEvalFile) -> ImportedCase:
    """Return the one case of an lm-eval file, with the defaults of test_lm_eval_correctness.py."""
    if file.model_type != "vllm":
        kind = _OTHER_KINDS.get(file.model_type, "this kind of model")
        raise CannotImport(f"{kind} is not supported (model_type {file.model_type})")
    top_level = {key: value for key, value in file.other().items() if key in _TOP_LEVEL_IN_OLDER_FILES}
    serve = {"max_model_len": 4096, **top_level, **file.serve}
    thinking = serve.pop("enable_thinking", None)
    options = {key: value for key, value in serve.items() if (key, value) not in _ENGINE_DEFAULTS}
    case = case_from_options(file.model_name, file.model_name, read_serve(options), file.envs)
    case.tasks = [_task(file, task, thinking, case.notes) for task in file.tasks]
    # A server batches by itself.
    case.notes += other_key_notes(file, *file.tasks, but=[*top_level, "batch_size"])
    return case


def _task(file: LmEvalFile, task: LmEvalTask, thinking: Any, notes: list[str]) -> dict[str, Any]:
    written: dict[str, Any] = {"name": task.name, "num_fewshot": file.num_fewshot, "limit": file.limit}
    if file.apply_chat_template:
        written["apply_chat_template"] = True
        written["fewshot_as_multiturn"] = None if file.fewshot_as_multiturn else False
        written["chat_template_kwargs"] = None if thinking is None else {"enable_thinking": thinking}
    scores = {metric.name: metric.value for metric in task.metrics if 0 < metric.value <= 1}
    notes += [
        f"task {task.name}: {metric.name} of {metric.value:g} is a placeholder, or not a share of the items"
        for metric in task.metrics
        if metric.name not in scores
    ]
    if scores:
        source = ", ".join(filter(None, ["vllm-ascend's lm-eval case file", file.hardware]))
        written["published"] = {"scores": scores, "source": source}
    else:
        written["required"] = False
    return {key: value for key, value in written.items() if value is not None}


# The start of an AISBench dataset_conf's file name -> the lm-eval 0.4.13 task on the same questions.
_LM_EVAL_TASKS = {
    "aime2024": "aime24",
    "aime2025": "aime25",
    "ceval": "ceval-valid",
    "gpqa": "gpqa_diamond_cot_zeroshot",
    "gsm8k": "gsm8k",
    "humaneval": "humaneval",
    "ifeval": "ifeval",
    "math500": "minerva_math500",
    "mmlu_pro": "mmlu_pro",
    "mmlu": "mmlu",
    "superglue_boolq": "boolq",
}
_MULTIMODAL = re.compile(r"vqa|mmmu|mmstar|ocrbench|video|vocalsound", re.I)


def all_multimodal(benchmarks: dict[str, Benchmark]) -> bool:
    return bool(benchmarks) and all(_MULTIMODAL.search(each.dataset) for each in benchmarks.values())


def benchmark_notes(benchmarks: dict[str, Benchmark]) -> list[str]:
    """Return why each of upstream's AISBench benchmarks does not become a gate."""
    return [f"benchmark {name}: {_why_no_gate(benchmark)}" for name, benchmark in benchmarks.items()]


def _why_no_gate(benchmark: Benchmark) -> str:
    if benchmark.case_type not in ("accuracy", "performance"):
        return f"a {benchmark.case_type} benchmark is not run"
    baseline = max(benchmark.baseline, default=1)
    # 1 is what upstream's runner assumes, and what its files hold until someone measures.
    placeholder = f"baseline {baseline:g} is a placeholder" if baseline <= 1 else None
    if benchmark.case_type == "performance":
        return ", and ".join(filter(None, ["throughput is not measured", placeholder]))
    score = placeholder or f"baseline {baseline:g} was measured with AISBench's prompts"
    dataset = benchmark.dataset
    task = next((task for start, task in _LM_EVAL_TASKS.items() if dataset.lower().startswith(start)), None)
    if task:
        return f"{score}; to gate, record the task {task}"
    return f"{score}, and the harness knows no lm-eval equivalent of {dataset}"
