"""The CPU backend. Its cards are slots: shares of the machine's cores and memory."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from harness.backends.base import Backend, Card, Evidence, Launch, Options, Progress, Site, worker_name
from harness.backends.command import vllm_launch
from harness.backends.cpu import install
from harness.backends.downloads import fetch_weights
from harness.backends.fingerprint import describe_code, find_packages
from harness.backends.generated import generated_model
from harness.backends.rules import Exclusion, Kind, Rule
from harness.files import cache_folder
from harness.lint.finding import Finding
from harness.lint.settings.linter import lint_vllm
from harness.matrix.case import Case, Layer
from harness.matrix.models import Model
from harness.matrix.parallel import Parallel

_SLOT_MB = 2000
_FEWEST_SLOTS = 4  # the widest shipped layout; on fewer cores its ranks take turns
_MOST_SLOTS = 8

_DEFAULT_OPTIONS = {
    "max-model-len": 512,
    "max-num-seqs": 32,
    "block-size": 32,
    "kv-cache-memory-bytes": 256 << 20,
}

# They would pick the stock platform or the wrong libraries.
_UNSET = ("VLLM_TARGET_DEVICE", "VLLM_CPU_CI_ENV", "VLLM_CPU_KVCACHE_SPACE", "PYTHONPATH", "PYTHONHOME")


def _graph_exists(graph: str | None) -> Exclusion | None:
    if graph in (None, "eager", "compile"):
        return None
    return Exclusion(Kind.INVALID, f"the CPU has no {graph} graphs, only eager and compile")


def _nz_exists(nz: int | None) -> Exclusion | None:
    return Exclusion(Kind.INVALID, "NZ is a weight format of Ascend chips") if nz else None


def _weights_are_plain(model: Model) -> Exclusion | None:
    if model.quantization:
        return Exclusion(Kind.INVALID, f"{model.quantization} weights need Ascend kernels")
    return None


def _launcher_takes_layout(launcher: str, parallel: Parallel) -> Exclusion | None:
    if launcher == "external" and parallel.pp > 1:
        return Exclusion(Kind.UNSUPPORTED, "vLLM's external launcher crashes on prompt logprobs under PP")
    return None


class CpuBackend(Backend):
    name = "cpu"
    stall_seconds = 60.0
    stop_grace_seconds = 0.0  # there is no device to hand back

    def __init__(self, options: Options) -> None:
        self.warm_start = not options.cold
        self._given_python = options.engine_python
        self._planning_only = options.planning_only
        self.cases_at_once = len(os.sched_getaffinity(0))

    def describe(self) -> dict[str, str]:
        described = install.versions(self.engine_python)
        if not self._planning_only:
            env = {name: value for name, value in os.environ.items() if name not in _UNSET}
            described |= describe_code(find_packages(self.engine_python, "vllm", "torch", env=env))
        return described

    def rules(self) -> Sequence[Rule]:
        return (
            Rule(("graph",), _graph_exists),
            Rule(("nz",), _nz_exists),
            Rule(("model",), _weights_are_plain),
            Rule(("launcher", "parallel"), _launcher_takes_layout),
        )

    def launch(self, case: Case, site: Site) -> Launch:
        return vllm_launch(
            case,
            site,
            default_options=_DEFAULT_OPTIONS,
            options={},
            default_env=self._default_env,
            env={"NPU_MATRIX_PLATFORM": "cpu"},
            unset=_UNSET,
        )

    def lint(self, layers: Sequence[Layer]) -> dict[Layer, list[Finding]]:
        return lint_vllm(layers, self.engine_python)

    def estimate_seconds(self, case: Case) -> float:
        compiling = 0 if case.graph == "eager" else 10 + (case.model.layers or 30)
        return 10 + 4 * case.cards + compiling + 5 * case.sleep + 80 * (case.model.weights_gib or 0)

    @property
    def engine_python(self) -> Path:
        return self._given_python or install.installed_python()

    def cards(self) -> list[Card]:
        return [Card(slot, f"cpu-slot{slot}", _SLOT_MB) for slot in range(self._slots)]

    def prepare(self, progress: Progress) -> None:
        install.check_engine(self.engine_python)

    def fetch_model(self, case: Case, progress: Progress) -> Path:
        model = case.model
        if model.generated:
            return generated_model(model.generated, self.engine_python, progress)
        return fetch_weights(model.source, progress)

    def disprove(self, case: Case, workers: Sequence[Evidence], log: Path) -> list[str]:
        doubts = []
        for worker in workers:
            who, compiled = worker_name(worker), worker["compiled_models"]
            if case.graph == "compile" and not compiled:
                doubts.append(f"{who}: expected a compiled model, but it runs eagerly")
            if case.graph == "eager" and compiled:
                doubts.append(f"{who}: expected an eager model, but it runs a compiled one")
        return doubts

    def reload_calls(self, case: Case, weights: Path) -> list[dict[str, Any]]:
        return [{"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}]

    @cached_property
    def _slots(self) -> int:
        wanted = min(max(len(os.sched_getaffinity(0)), _FEWEST_SLOTS), _MOST_SLOTS)
        return max(1, min(wanted, (psutil.virtual_memory().total >> 20) // _SLOT_MB))

    @cached_property
    def _default_env(self) -> dict[str, str]:
        caches = cache_folder() / "cpu-engine-caches"
        return {
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self._slots)),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding wants a NUMA node for each rank
            # Or glibc hands each freed tensor back to the kernel, and the next one is paged in anew.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            # Inductor keys its cache by the traced graph, so it is safe to keep. vLLM's own is keyed by
            # settings, and would hide a change of code.
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "VLLM_DISABLE_COMPILE_CACHE": "1",
            "VLLM_CACHE_ROOT": str(caches / "vllm"),
        }
