"""One upstream launch, as a case of a matrix: its axis values, and the settings that are left."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.engines.ascend.release import CUDAGRAPH_MODES
from harness.matrix.parallel import ROLES, Parallel
from harness.matrix.settings import OWNED, PLACEMENT_OPTIONS

# Where a server listens and which hosts and cards it takes. The harness decides these for each run.
PLACEMENT = {
    *("host", "port", *PLACEMENT_OPTIONS),
    *("SERVER_PORT", "ASCEND_RT_VISIBLE_DEVICES", "HCCL_IF_BASE_PORT"),
    *("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE", "HCCL_IF_IP", "VLLM_HOST_IP"),
}

_GRAPHS = {mode: graph for graph, mode in CUDAGRAPH_MODES.items() if mode != "NONE"}
_UNSUPPORTED_OPTIONS = {
    "kv-transfer-config": "a KV pool",
    "ec-transfer-config": "a disaggregated multimodal encoder",
    "data-parallel-rank": "external DP without disaggregated prefill",
    "config": "options in a separate file",
}

# What the harness does about an axis that a matrix leaves out.
UNSTATED: dict[str, str | int] = {"parallel": "tp1", "graph": "default", "sleep": 0, "nz": 1}


class CannotImport(Exception):
    """A case or a file that no matrix can express. The message is the reason."""


class Checkpoint(NamedTuple):
    source: str
    quantization: str | None


@dataclass
class ImportedCase:
    """One upstream launch, between the readers and the writer."""

    name: str  # upstream's, of the case
    model: Checkpoint
    axes: dict[str, str | int]  # those that the case states
    settings: dict[str, Any]  # serve, additional_config and env; for a pair, also prefill, decode and proxy
    notes: list[str]  # what was not carried over
    tasks: list[dict[str, Any]] = field(default_factory=list)
    benchmarks: list[dict[str, Any]] = field(default_factory=list)
    images: bool = False  # whether it sends any
    hardware: str = ""  # what the file says of its chip

    @property
    def max_model_len(self) -> int | None:
        """Return the shortest context that any of its servers states."""
        blocks = [self.settings, *(self.settings.get(role, {}) for role in ROLES)]
        lengths = [block.get("serve", {}).get("max-model-len") for block in blocks]
        return min((length for length in lengths if type(length) is int and length > 0), default=None)


def case_from_options(
    name: str, model: str, options: dict[str, Any], variables: dict[str, str], *, in_pair: bool = False
) -> ImportedCase:
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        if option in options and not (in_pair and option == "kv-transfer-config"):
            raise CannotImport(f"{feature} (--{option}) is not supported")
    serve = {key: value for key, value in options.items() if key not in PLACEMENT}
    env = {key: value for key, value in variables.items() if key not in PLACEMENT}
    config = _take_object(serve, "additional-config")
    checkpoint = Checkpoint(model, _take_quantization(model, serve))
    case = ImportedCase(name, checkpoint, {}, {"serve": serve, "additional_config": config, "env": env}, [])
    _take_parallel(case, serve)
    _take_graph(case, serve, config)
    _take_nz(case, config, env)
    if serve.pop("enable-sleep-mode", False):
        _choose_sleep(case)
    if env.get("VLLM_SERVER_DEV_MODE") == "1":  # as on every launch
        del env["VLLM_SERVER_DEV_MODE"]
    for (section, key, *nested), owner in OWNED.items():
        if not nested and case.settings[str(section)].pop(str(key), None) is not None:
            case.notes.append(f"{key} is left out: it is set by {owner}")
    return case


def _take_quantization(source: str, serve: dict[str, Any]) -> str | None:
    """Return the scheme in the model's name. The harness then adds `--quantization ascend` itself."""
    scheme = re.search(r"w\d+a\d+", source.lower())
    if not scheme or serve.get("quantization") != "ascend":
        return None
    del serve["quantization"]
    return scheme[0]


def _take_object(settings: dict[str, Any], key: str) -> dict[str, Any]:
    value = settings.pop(key, {})
    if not isinstance(value, dict):
        raise CannotImport(f"{key} is not a JSON object")
    return dict(value)


def _take_nested(settings: dict[str, Any], key: str, inner: str) -> Any:
    rest = _take_object(settings, key)
    value = rest.pop(inner, None)
    if rest:
        settings[key] = rest
    return value


def _take_parallel(case: ImportedCase, serve: dict[str, Any]) -> None:
    sizes = [
        serve.pop(f"{kind}-parallel-size", 1) for kind in ("data", "tensor", "pipeline", "prefill-context")
    ]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise CannotImport(
            f"the DP, TP, PP and PCP sizes are {sizes}, and each must be a whole number above 0"
        )
    dp, tp, pp, pcp = sizes
    ep = bool(serve.pop("enable-expert-parallel", False))
    if ep and dp * tp * pcp == 1:
        case.notes.append("enable-expert-parallel is left out: with DP 1 and TP 1 it changes nothing")
    case.axes["parallel"] = str(Parallel(dp, tp, pp, ep and dp * tp * pcp > 1, pcp))


def _take_graph(case: ImportedCase, serve: dict[str, Any], config: dict[str, Any]) -> None:
    eager = serve.pop("enforce-eager", False)
    ge = _take_nested(config, "torchair_graph_config", "enabled")
    mode = _take_nested(serve, "compilation-config", "cudagraph_mode")
    if ge is False or (ge and eager):
        why = "with --enforce-eager, a release either rejects or ignores it" if ge else "false is its default"
        case.notes.append(f"torchair_graph_config.enabled is left out: {why}")
    if eager or ge:
        case.axes["graph"] = "eager" if eager else "ge"
        if mode is not None:
            case.notes.append(f"cudagraph_mode {mode} is left out: {case.axes['graph']} mode overrides it")
    elif mode is not None:
        if str(mode).upper() not in _GRAPHS:
            raise CannotImport(f"cudagraph_mode {mode} without --enforce-eager is no value of the graph axis")
        case.axes["graph"] = _GRAPHS[mode.upper()]


def _take_nz(case: ImportedCase, config: dict[str, Any], env: dict[str, str]) -> None:
    key, variable = config.pop("weight_nz_mode", None), env.pop("VLLM_ASCEND_ENABLE_NZ", None)
    mode = variable if key is None else str(int(key) if isinstance(key, bool) else key)
    if mode is None:
        return
    if mode not in ("0", "1", "2"):
        raise CannotImport(f"the NZ mode is {mode}, not 0, 1 or 2")
    if variable not in (None, mode):
        case.notes.append(f"VLLM_ASCEND_ENABLE_NZ={variable} is left out: weight_nz_mode overrides it")
    case.axes["nz"] = int(mode)


def _choose_sleep(case: ImportedCase) -> None:
    if case.axes.setdefault("nz", 0):
        raise CannotImport("sleep mode with NZ on: a sleep case must wake, which the engine would refuse")
    case.axes["sleep"] = 1
    case.notes.append("--enable-sleep-mode names no level: it became `sleep: 1`, with NZ off to wake")
