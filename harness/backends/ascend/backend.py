"""The Ascend backend."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.backends.ascend import npu_smi, proof
from harness.backends.ascend.installation import (
    Installation,
    cann_version,
    check_torch_npu,
    find_installation,
    find_release,
    not_installed,
)
from harness.backends.ascend.launch import ascend_launch
from harness.backends.ascend.modelscope import fetch_from_modelscope
from harness.backends.ascend.release import Release, named_release, release_data
from harness.backends.ascend.rules import AscendRules
from harness.backends.base import Backend, Card, Evidence, Launch, Options, Progress, Site
from harness.backends.downloads import fetch_weights
from harness.backends.fingerprint import describe_code
from harness.backends.rules import Exclusion, Kind, Rule
from harness.errors import HarnessError
from harness.lint.finding import Finding
from harness.lint.settings.ascend import lint_ascend
from harness.matrix.case import Case, Layer
from harness.matrix.models import Model


def ascend_is_present(options: Options) -> bool:
    """Any one sign is enough, working or not."""
    has_driver = shutil.which("npu-smi") or any(Path("/dev").glob("davinci*"))
    return bool(has_driver or find_installation(options.engine_python))


class AscendBackend(Backend):
    name = "ascend"
    soc: str
    sleep_frees_memory = True
    wake_refusal = "FRACTAL_NZ mode is enabled"

    def __init__(self, options: Options) -> None:
        self._options = options
        self._assumed: set[str] = set()
        self._installation = self._find_installation()
        self._release = self._detect_release()
        self._devices = self._detect_devices()
        self.soc = self._detect_soc()
        self._fetched: dict[str, Path] = {}
        self.release = self._release.version
        self.honours_rank_pin = self._release.has("rank_pin")

    def describe(self) -> dict[str, str]:
        described = {"vllm-ascend": str(self._release), "soc": self.soc}
        for name in self._assumed:
            described[name] += " (assumed)"
        if self._installation:
            versions = self._installation.versions | {"cann": cann_version()}
            described |= {
                name: found
                for name in ("vllm", "torch", "torch_npu", "cann")
                if (found := versions.get(name))
            }
            if not self._options.planning_only:
                described |= describe_code(self._installation.folders)
        return described

    def precision(self, case: Case) -> str:
        rounds = case.model.mla and self._release.has("mla_prefill_in_bfloat16")
        return "bfloat16" if rounds else case.dtype

    def rules(self) -> Sequence[Rule]:
        has_ray = self._installation is None or "ray" in self._installation.folders
        # With --soc, a plan may be for another chip than the one in this host.
        usable = (d.card for d in self._devices if d.card.healthy and d.soc in (self.soc, None))
        memory_mb = min((card.memory_mb for card in usable), default=release_data().memory_mb[self.soc])
        ascend = AscendRules(self._release, self.soc, memory_mb, has_ray)
        return [Rule(("model",), self._model_suits_device), *ascend.all()]

    def launch(self, case: Case, site: Site) -> Launch:
        chips = {device.card.id: device.chip for device in self._devices}
        return ascend_launch(case, site, self._release, self.soc, chips)

    def lint(self, layers: Sequence[Layer]) -> dict[Layer, list[Finding]]:
        return lint_ascend(layers, self._release.version, self._release.plugin, self._release.vllm)

    def estimate_seconds(self, case: Case) -> float:
        loading = 2 * (case.model.weights_gib or 20)
        graphs = {"eager": 0, "ge": 180}.get(case.graph or "", 60)
        if case.expect == "refusal":
            return 90 + loading + graphs
        scoring = 120 * sum(task.required for task in case.model.tasks)
        return 150 + loading + graphs + scoring + 4 * loading * bool(case.sleep)

    @property
    def engine_python(self) -> Path:
        if self._installation is None:
            raise not_installed(self._options.engine_python)
        return self._installation.python

    def cards(self) -> list[Card]:
        return npu_smi.read_host().cards

    def prepare(self, progress: Progress) -> None:
        python = self.engine_python
        if self._installation and "vllm" not in self._installation.folders:
            raise HarnessError(
                f"{python} has vllm-ascend but no vllm. `npu-matrix doctor` names the version."
            )
        progress("checking that torch_npu loads CANN and sees the devices")
        check_torch_npu(python)

    def fetch_model(self, case: Case, progress: Progress) -> Path:
        model = case.model
        if model.source not in self._fetched:
            hub_switch = {**os.environ, **case.env}.get("VLLM_USE_MODELSCOPE", "")
            if hub_switch.lower() in ("true", "1") and not Path(model.source).is_absolute():
                self._fetched[model.source] = fetch_from_modelscope(
                    model.source, self.engine_python, progress
                )
            else:
                self._fetched[model.source] = fetch_weights(model.source, progress)
        return self._fetched[model.source]

    def disprove(self, case: Case, workers: Sequence[Evidence], log: Path) -> list[str]:
        return proof.disprove(case, workers, self._release, self.soc)

    def reload_calls(self, case: Case, weights: Path) -> list[dict[str, Any]]:
        """No call where quantized weights cannot be reloaded, which the rules allow at level 1 alone."""
        model, release = case.model, self._release
        transposed = release.has("wake_transposes_experts") and model.experts != 0 and not model.quantization
        if release.has("reload_weights") and not transposed:
            return [{"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}]
        return [] if model.quantization else [{"method": "npu_matrix_reload_weights", "args": [str(weights)]}]

    def _model_suits_device(self, model: Model) -> Exclusion | None:
        if model.generated:
            return Exclusion(Kind.UNSUPPORTED, "generated models are for the emulated device (--emulate)")
        return None

    def _find_installation(self) -> Installation | None:
        installation = find_installation(self._options.engine_python)
        if installation and installation.versions.get("torch_npu", "").endswith("+emulated"):
            raise HarnessError(
                f"{installation.python} has the emulated device, not an NPU. Run it with --emulate."
            )
        return installation

    def _detect_release(self) -> Release:
        release = find_release(self._options.release, self._installation)
        if release is None:
            if not self._options.planning_only:
                raise not_installed(self._options.engine_python)
            self._assumed.add("vllm-ascend")
            return named_release(release_data().assumed["release"])
        if not release.is_supported:
            raise HarnessError(
                f"vllm-ascend {release} is too old: npu-matrix needs {release_data().oldest} or later."
            )
        return release

    def _detect_devices(self) -> list[npu_smi.Device]:
        try:
            return npu_smi.visible(npu_smi.read_devices())
        except HarnessError:
            if self._options.soc or self._options.planning_only:
                return []  # `cards` raises it again if anything is to run
            raise

    def _detect_soc(self) -> str:
        if soc := self._options.soc or next((device.soc for device in self._devices), None):
            return soc
        if not self._options.planning_only:
            raise HarnessError(
                f"The chip {self._devices[0].name} is not one that vllm-ascend is known to support. "
                "If it is one, give --soc."
            )
        self._assumed.add("soc")
        return release_data().assumed["soc"]
