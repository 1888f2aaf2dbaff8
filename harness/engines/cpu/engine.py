"""vLLM's CPU build as an engine."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.engines.cpu import install
from harness.engines.engine import Engine
from harness.engines.evidence import Evidence
from harness.engines.fingerprint import describe_code
from harness.engines.launch import Launch, LaunchContext, Node, vllm_launch
from harness.engines.rules import Exclusion, Kind, Rule
from harness.errors import Finding
from harness.files import cache_folder
from harness.interpreter import find_packages
from harness.lint.settings.linter import lint_vllm
from harness.matrix.case import GRAPHS, Case, Layer
from harness.matrix.models import Model
from harness.matrix.parallel import TRANSFER
from harness.models.download import fetch_weights
from harness.models.generated import generated_model
from harness.platforms.cpu import CpuPlatform
from harness.platforms.platform import Diagnosis, Options
from harness.terminal import Progress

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


def _nixl_env(port: int, node: Node | None) -> dict[str, str]:
    """Return the variables that keep NIXL on TCP, and on one interface."""
    return {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": node.interface if node else "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": node.address if node else "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),  # each DP rank adds its number
    }


class CpuEngine(Engine):
    """The build that `setup-cpu` installs, or the one behind --engine-python."""

    platform: CpuPlatform

    def __init__(self, options: Options, platform: CpuPlatform) -> None:
        self.platform = platform
        self.warm_start = not options.cold
        self._given_python = options.engine_python
        self._planning_only = options.planning_only

    @classmethod
    def examine(cls, options: Options, diagnosis: Diagnosis) -> None:
        diagnosis.graphs = list(GRAPHS["cpu"])
        diagnosis.max_sleep_level = 0
        diagnosis.notes.append("Stock vLLM cannot sleep on a CPU. The harness's own worker adds both levels.")
        with diagnosis.catch_problem():
            engine = cls(options, CpuPlatform(options))
            install.check_engine(engine.python)
            diagnosis.python = str(engine.python)
            diagnosis.versions.update(engine.describe())

    def describe(self) -> dict[str, str]:
        described = install.versions(self.python)
        if not self._planning_only:
            env = {name: value for name, value in os.environ.items() if name not in _UNSET}
            described |= describe_code(find_packages(self.python, "vllm", "torch", env=env))
        return described

    def rules(self) -> Sequence[Rule]:
        return (
            Rule(("graph",), _graph_exists),
            Rule(("nz",), _nz_exists),
            Rule(("model",), _weights_are_plain),
        )

    def launch(self, case: Case, context: LaunchContext) -> Launch:
        default_options: dict[str, Any] = dict(_DEFAULT_OPTIONS)
        env = {"NPU_MATRIX_PLATFORM": "cpu"}
        nixl_env = {}
        if context.part:
            default_options[TRANSFER] = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
            nixl_env = _nixl_env(context.part.kv_port, context.node)
        launch = vllm_launch(
            case,
            context,
            default_options=default_options,
            options={},
            default_env=self._default_env,
            env=env | nixl_env,
            unset=_UNSET,
        )
        return replace(launch, read_late=tuple(nixl_env))

    def lint(self, layers: Sequence[Layer]) -> dict[Layer, list[Finding]]:
        return lint_vllm(layers, self.python)

    def estimate_seconds(self, case: Case) -> float:
        compiling = 0 if case.graph == "eager" else 10 + (case.model.layers or 30)
        return 10 + 4 * case.cards + compiling + 5 * case.sleep + 80 * (case.model.weights_gib or 0)

    @property
    def python(self) -> Path:
        return self._given_python or install.installed_python()

    def prepare(self, progress: Progress) -> None:
        install.check_engine(self.python)

    def fetch_model(self, case: Case, progress: Progress) -> Path:
        model = case.model
        if model.generated:
            return generated_model(model.generated, self.python, progress)
        return fetch_weights(model.source, progress)

    def verify(self, case: Case, workers: Sequence[Evidence]) -> list[str]:
        mismatches = []
        for worker in workers:
            who, compiled = worker.name, worker.compiled_models
            if case.graph == "compile" and not compiled:
                mismatches.append(f"{who}: expected a compiled model, but it runs eagerly")
            if case.graph == "eager" and compiled:
                mismatches.append(f"{who}: expected an eager model, but it runs a compiled one")
        return mismatches

    def reload_calls(self, case: Case, weights: Path) -> list[dict[str, Any]]:
        return [{"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}]

    @cached_property
    def _default_env(self) -> dict[str, str]:
        caches = cache_folder() / "cpu-engine-caches"
        return {
            "OMP_NUM_THREADS": str(self.platform.threads_per_slot),
            "NUMBA_NUM_THREADS": str(self.platform.threads_per_slot),  # for the ngram drafter
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding wants a NUMA node for each rank
            # Or glibc hands each freed tensor back to the kernel, and the next one is paged in anew.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
            # Or oneDNN keeps a bfloat16 kernel for each new batch size, which looks like a leak for long.
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
            "LRU_CACHE_CAPACITY": "128",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            # Inductor keys its cache by the traced graph, so it is safe to keep. vLLM's own is keyed by
            # settings, and would hide a change of code.
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "VLLM_DISABLE_COMPILE_CACHE": "1",
            "VLLM_CACHE_ROOT": str(caches / "vllm"),
        }
