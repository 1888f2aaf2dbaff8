"""Reads each kind of upstream case file into imported cases."""

import shlex
from collections.abc import Sequence
from typing import Any

from harness.importer.benchmarks import add_benchmarks, repeats_and_drop
from harness.importer.cases import PLACEMENT, CannotImport, ImportedCase, case_from_options
from harness.importer.command import expand, read_options, read_serve
from harness.importer.formats import (
    ExternalDpFile,
    InternalDpFile,
    LmEvalFile,
    LmEvalTask,
    MultiNodeFile,
    SingleNodeCase,
    other_key_notes,
)
from harness.importer.servers import HostLaunch, pair_case, server_case
from harness.matrix.tasks import DEFAULT_DROP

_SENT_BY_SUITES = ("completion", "chat_completion", "image")
_ANCHORS = ("env_prefill", "env_decode", "prefill_server_cmd", "decode_server_cmd")
_PROXY_VARIABLE = "DISAGGREGATED_PREFILL_PROXY_SCRIPT"
# The defaults in tests/e2e/common/multi_node/external_dp/external_dp_config.py.
_TEMPLATE_DEFAULTS = {
    **dict.fromkeys(("DP_SIZE", "DP_SIZE_LOCAL", "TP_SIZE", "CP_SIZE", "SP_SIZE", "PP_SIZE", "NNODES"), "1"),
    **dict.fromkeys(("DP_RANK_START", "NODE_RANK"), "0"),
}


def single_node_case(test: SingleNodeCase) -> ImportedCase:
    """Return one entry of a single-node file as a case."""
    if test.service_mode == "pd":
        case = _single_node_pair(test)
    elif test.service_mode != "openai":
        raise CannotImport(
            f"a disaggregated multimodal encoder (service_mode {test.service_mode}) is not supported"
        )
    elif test.server_cmd:
        words = [expand(word, test.envs) for word in test.server_cmd + test.server_cmd_extra]
        options, notes = read_options(words)
        case = case_from_options(test.name, test.model, options, test.envs)
        case.notes += notes
        if "server_cmd_extra" in test.envs:
            case.notes.append("server_cmd_extra is indented under envs, so it never reaches the command")
    else:
        raise CannotImport("server_cmd is missing")
    return _with_gates(case, test)


def _single_node_pair(test: SingleNodeCase) -> ImportedCase:
    if len(test.pd_server_cmds) != 2 or not all(test.pd_server_cmds):
        raise CannotImport("pd_server_cmds must hold two commands: a prefiller's and a decoder's")
    launches = []
    for index, (model, *words) in enumerate(test.pd_server_cmds):
        own = test.pd_server_envs[index] if test.pd_server_envs[index:] else {}
        launches.append(_host_launch(index, model, words, test.envs | own))
    return pair_case(test.name, launches[:1], launches[1:])


def internal_dp_case(file: InternalDpFile) -> ImportedCase:
    """Return the one case of a file with one command for each node."""
    launches = []
    proxy = ""
    for index, node in enumerate(file.deployment):
        env = dict(node.envs or file.env_common)  # newer runners read only the first, older ones the second
        proxy = env.pop(_PROXY_VARIABLE, proxy)
        try:
            words = shlex.split(expand(node.server_cmd, env))
        except ValueError as error:
            raise CannotImport(f"server_cmd cannot be split into words: {error}") from None
        unset = []
        while words[:2] == ["env", "-u"] and words[2:]:
            unset.append(words.pop(2))
            del words[1]
        if unset:
            del words[0]
        if words[:2] != ["vllm", "serve"] or not words[2:] or words[2].startswith("-"):
            raise CannotImport("server_cmd does not start with `vllm serve MODEL`")
        launch = _host_launch(index, words[2], words[3:], {k: v for k, v in env.items() if k not in unset})
        launch.notes.extend(f"`env -u {name}`: unset it in the shell that starts a run" for name in unset)
        launches.append(launch)
    roles = file.disaggregated_prefill
    if roles.enabled:
        case = _pair(file, launches, roles.prefiller_host_index, roles.decoder_host_index, proxy)
    else:
        case = server_case(file.test_name, launches)
    case.notes += other_key_notes(*file.deployment)
    return _with_gates(case, file)


def external_dp_case(file: ExternalDpFile) -> ImportedCase:
    """Return the one case of a file in which each DP rank is a server."""
    routing = file.routing
    if routing.type != "disaggregated_prefill":
        raise CannotImport("external DP without disaggregated prefill is not supported")
    if len(file.config) != len(file.templates):
        raise CannotImport("config and templates differ in length")
    launches = []
    for index, (config, template) in enumerate(zip(file.config, file.templates, strict=True)):
        names = _TEMPLATE_DEFAULTS | {key.upper(): value for key, value in config.items()}
        names["MODEL"] = file.model
        names.pop("NODE_INDEX", None)  # a variable that holds it differs by host
        env = {name: expand(value, names) for name, value in template.envs.items()}
        names["DP_RANK"] = names["DP_RANK_START"]
        words = [expand(word, names) for word in template.server_cmd_template]
        launches.append(_host_launch(index, file.model, words, env))
    prefill, decode = (routing.groups.get(group, []) for group in ("prefiller", "decoder"))
    return _with_gates(_pair(file, launches, prefill, decode, routing.proxy_script), file)


def _host_launch(node: int, model: str, words: Sequence[str], env: dict[str, str]) -> HostLaunch:
    """Return a node's launch, without the variables that upstream fills in on each host."""
    options, notes = read_options([expand(word, env) for word in words])
    fixed = {}
    for name, value in env.items():
        if "$" not in value:
            fixed[name] = value
        elif name not in PLACEMENT:
            notes.append(f"{name} depends on the host: export it in the shell that starts a run")
    return HostLaunch(node, model, options, fixed, notes)


def _pair(
    file: MultiNodeFile, launches: list[HostLaunch], prefill: list[int], decode: list[int], proxy: str
) -> ImportedCase:
    if sorted(prefill + decode) != list(range(len(launches))):
        raise CannotImport("each node must be listed once, as a prefiller or as a decoder")
    return pair_case(file.test_name, [launches[i] for i in prefill], [launches[i] for i in decode], proxy)


def _with_gates(case: ImportedCase, written: SingleNodeCase | MultiNodeFile) -> ImportedCase:
    other = written.other()
    if "kv_pool" in other:
        raise CannotImport("a KV pool (kv_pool) is not supported")
    case.images = "image" in written.test_content or "mm_request" in other
    add_benchmarks(case, written.benchmarks)
    case.notes += other_key_notes(written, but=[*_ANCHORS, "acceptance_rate"])
    for kind in written.test_content:
        if kind == "spec_decode_acceptance":
            case.notes.append("acceptance_rate is of upstream's prompts. A run with --record measures ours")
        elif kind not in _SENT_BY_SUITES:
            case.notes.append(f"test_content {kind} is not run")
    if isinstance(written, MultiNodeFile) and written.npu_per_node == 16:
        case.hardware = "A3"  # the only host with that many
    return case


_OTHER_KINDS = {
    "vllm-asr": "speech recognition",
    "vllm-rm": "a reward model, which generates no text,",
}
_TOP_LEVEL_IN_OLDER_FILES = (
    *("tensor_parallel_size", "enable_expert_parallel", "enforce_eager", "dtype", "quantization"),
    *("max_model_len", "gpu_memory_utilization", "trust_remote_code", "enable_thinking"),
)
_ENGINE_DEFAULTS = (("dtype", "auto"), ("trust_remote_code", False))


def lm_eval_case(file: LmEvalFile) -> ImportedCase:
    """Return the one case of an lm-eval file, with the defaults of test_lm_eval_correctness.py."""
    if file.model_type not in ("vllm", "vllm-vlm"):
        kind = _OTHER_KINDS.get(file.model_type, "this kind of model")
        raise CannotImport(f"{kind} is not supported (model_type {file.model_type})")
    top_level = {key: value for key, value in file.other().items() if key in _TOP_LEVEL_IN_OLDER_FILES}
    serve = {"max_model_len": 4096, **top_level, **file.serve}
    thinking = serve.pop("enable_thinking", None)
    options = {key: value for key, value in serve.items() if (key, value) not in _ENGINE_DEFAULTS}
    case = case_from_options(file.model_name, file.model_name, read_serve(options), file.envs)
    case.tasks = [_task(file, task, thinking, case.notes) for task in file.tasks]
    case.images = file.model_type == "vllm-vlm"
    case.hardware = file.hardware
    # A server batches by itself.
    case.notes += other_key_notes(file, *file.tasks, but=[*top_level, "batch_size"])
    return case


def _task(file: LmEvalFile, task: LmEvalTask, thinking: Any, notes: list[str]) -> dict[str, Any]:
    written: dict[str, Any] = {"name": task.name, "num_fewshot": file.num_fewshot, "limit": file.limit}
    # A server takes images only through its chat template.
    needs_template = file.model_type == "vllm-vlm" and not file.apply_chat_template
    if file.apply_chat_template or needs_template:
        written["apply_chat_template"] = True
        written["fewshot_as_multiturn"] = None if file.fewshot_as_multiturn else False
        written["chat_template_kwargs"] = None if thinking is None else {"enable_thinking": thinking}
    if file.limit:
        written |= repeats_and_drop(file.limit, DEFAULT_DROP, sampled=False)
    scores = {metric.name: metric.value for metric in task.metrics if 0 < metric.value <= 1}
    notes += [
        f"task {task.name}: {metric.name} of {metric.value:g} is a placeholder, or not a share of the items"
        for metric in task.metrics
        if metric.name not in scores
    ]
    if needs_template:
        notes.append(f"task {task.name}: its score is of prompts with no chat template, so record one")
    elif scores:
        source = ", ".join(filter(None, ["vllm-ascend's lm-eval case file", file.hardware]))
        written["published"] = {"scores": scores, "source": source}
    else:
        written["required"] = False
    return {key: value for key, value in written.items() if value is not None}
