"""The worker extension: what each worker says about itself, read from its live objects."""

from __future__ import annotations

import enum
import importlib
import json
import os
import sys
import traceback
import zlib
from pathlib import Path
from typing import Any

from npu_matrix_engine import ascend
from npu_matrix_engine.weights import WeightMethods


class Probe(WeightMethods):
    """vLLM mixes it into its worker, which provides these attributes."""

    rank: int
    vllm_config: Any
    model_runner: Any

    def npu_matrix_gather(self, call: str, method: str, *args: str) -> None:
        """Leaves a method's result in a file, because vLLM returns only those of DP rank 0.

        It never raises: after a failed call, vLLM answers the next one with a stale error.
        """
        try:
            result = getattr(self, method)(*args) or {}
        except Exception:
            result = {"raised": traceback.format_exc()}
        dp_rank = _dp_rank(self.vllm_config.parallel_config)
        file = Path(os.environ["NPU_MATRIX_SCRATCH"], "evidence", f"{call}-{dp_rank}-{self.rank}.json")
        file.parent.mkdir(exist_ok=True)
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps({**result, "dp_rank": dp_rank, "rank": self.rank}, default=str))
        draft.replace(file)

    def npu_matrix_report(self) -> dict[str, Any]:
        """Reads no tensor's contents, so it is safe while the worker sleeps."""
        model = self.get_model()
        report = {
            "pid": os.getpid(),
            **_groups(),
            "experts": _experts(model),
            "compiled_models": sum(_is_compiled(module) for module in model.modules()),
            "dtype": str(self.model_config.dtype).removeprefix("torch."),
            "limits": _limits(self.vllm_config),
        }
        if "torch_npu" in sys.modules:  # not `self.device`, which vllm-ascend 0.11 leaves unset
            report["ascend"] = ascend.report(self)
        return report

    def npu_matrix_config(self, *paths: str) -> dict[str, Any]:
        """The effective value at each dotted path that exists, and the classes that the model is built of."""
        values = {}
        for path in paths:
            try:
                values[path] = _look_up(self.vllm_config, path)
            except (AttributeError, ImportError, KeyError):
                continue
        return {"values": values, "classes": _classes(self.get_model())}

    def npu_matrix_cache_kinds(self) -> dict[str, Any]:
        """The kinds of state that the layers keep, such as FullAttentionSpec and MambaSpec."""
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        return {
            "block_sizes": {type(one.kv_cache_spec).__name__: one.kv_cache_spec.block_size for one in groups}
        }

    def npu_matrix_expert_maps(self) -> dict[str, Any]:
        """A checksum of each table that tells where the experts are: vllm-ascend's, or those of vLLM."""
        tables = [getattr(module, "log2phy", None) for module in self.get_model().modules()]
        if state := getattr(self.model_runner, "eplb_state", None):
            tables += [one.physical_to_logical_map for one in state.model_states.values()]
        return {"checksums": [zlib.crc32(repr(one.tolist()).encode()) for one in tables if one is not None]}


def _look_up(config: Any, path: str) -> Any:
    value, names = config, path.split(".")
    if names[0] == "ascend_config":
        value = importlib.import_module("vllm_ascend.ascend_config").get_ascend_config()
        del names[0]
    elif names[0] == "ascend_envs":
        value = importlib.import_module("vllm_ascend.envs")
        del names[0]
    for name in names:
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value.name if isinstance(value, enum.Enum) else value


def _classes(model: Any) -> list[str]:
    """Those of the modules, and of the objects to which a module hands its work."""
    names: set[str] = set()
    for module in model.modules():
        helpers = [getattr(module, name, None) for name in ("custom_op", "impl", "quant_method")]
        names.update(type(one).__name__ for one in (module, *helpers) if one is not None)
    return sorted(names)


def _dp_rank(parallel: Any) -> int:
    """Newer releases run a dense model's DP ranks as separate engines, each with rank 0 and its own index."""
    return int(max(parallel.data_parallel_rank, getattr(parallel, "data_parallel_index", 0)))


def _groups() -> dict[str, dict[str, int]]:
    from vllm.distributed import parallel_state as state

    groups = {"tp": state.get_tp_group(), "pp": state.get_pp_group(), "dp": state.get_dp_group()}
    # Older releases have no group for prefill context parallelism.
    for kind, group in (("dcp", state._DCP), ("pcp", getattr(state, "_PCP", None))):
        if group is not None:
            groups[kind] = group
    return {kind: {"rank": group.rank_in_group, "size": group.world_size} for kind, group in groups.items()}


def _experts(model: Any) -> dict[str, int] | None:
    """How many of a layer's experts this worker holds. An EP group proves nothing: it exists with EP off."""
    for module in model.modules():
        if hasattr(module, "global_num_experts") and hasattr(module, "local_num_experts"):
            # The weight is the better witness, but some quantization schemes move it elsewhere.
            weight = getattr(module, "w13_weight", None)
            local = weight.shape[0] if weight is not None and weight.ndim == 3 else module.local_num_experts
            return {"local": int(local), "total": int(module.global_num_experts)}
    return None


def _is_compiled(module: Any) -> bool:
    """vLLM's `support_torch_compile` leaves one of these on a module once it has compiled it."""
    has_code = getattr(module, "compiled", False) or getattr(module, "aot_compiled_fn", None)
    return not getattr(module, "do_not_compile", True) and bool(
        has_code or getattr(module, "compiled_codes", ())
    )


def _limits(config: Any) -> dict[str, Any]:
    return {
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "block_size": config.cache_config.block_size,
        "prefix_caching": bool(config.cache_config.enable_prefix_caching),
        "capture_sizes": sorted(config.compilation_config.cudagraph_capture_sizes or ()),
    }
