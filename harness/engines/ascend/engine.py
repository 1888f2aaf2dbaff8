"""vllm-ascend as an engine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.engines.ascend import doctor
from harness.engines.ascend.installation import (
    cann_version,
    check_torch_npu,
    find_installation,
    find_release,
    not_installed,
)
from harness.engines.ascend.launch import ascend_launch
from harness.engines.ascend.release import Release, named_release, release_data
from harness.engines.ascend.rules import AscendRules
from harness.engines.ascend.verify import verify_workers
from harness.engines.engine import Engine
from harness.engines.estimate import estimate_seconds
from harness.engines.evidence import Evidence
from harness.engines.fingerprint import describe_code
from harness.engines.launch import Launch, LaunchContext
from harness.engines.rules import Exclusion, Kind, Rule
from harness.errors import Finding, HarnessError
from harness.interpreter import Installation
from harness.lint.settings.ascend import lint_ascend
from harness.matrix.case import Case, Layer
from harness.matrix.models import Model
from harness.models.download import fetch_from_modelscope, fetch_weights, uses_modelscope
from harness.platforms.ascend import AscendPlatform
from harness.platforms.platform import Diagnosis, Options
from harness.terminal import Progress


class AscendEngine(Engine):
    """One installation or named release of vllm-ascend, with its vLLM."""

    platform: AscendPlatform
    wake_refusal = "FRACTAL_NZ mode is enabled"

    def __init__(self, options: Options, platform: AscendPlatform) -> None:
        self.platform = platform
        self._options = options
        self._installation = self._find_installation()
        self._release = self._detect_release()
        self._soc = platform.soc  # a broken driver fails here, before anything is planned
        self._fetched: dict[str, Path] = {}
        self.release = self._release.version
        self.honours_rank_pin = self._release.has("rank_pin")
        self.mixes_token_masks = self._release.has("mixed_token_masks")

    def lacks(self, feature: str) -> bool:
        return not self._release.has(feature)

    @classmethod
    def examine(cls, options: Options, diagnosis: Diagnosis) -> None:
        doctor.examine(options, diagnosis)

    def describe(self) -> dict[str, str]:
        described = {"vllm-ascend": str(self._release), "soc": self.platform.describe_chip()}
        if not (self._installation or self._options.release):
            described["vllm-ascend"] += " (assumed)"
        if self._installation:
            versions = self._installation.versions | {"cann": cann_version()}
            for name in ("vllm", "torch", "torch_npu", "cann"):
                if version := versions.get(name):
                    described[name] = version
            if not self._options.planning_only:
                described |= describe_code(self._installation.folders)
        return described

    def precision(self, case: Case) -> str:
        rounds = case.model.mla and self._release.has("mla_prefill_in_bfloat16")
        return "bfloat16" if rounds else case.dtype

    def rules(self) -> Sequence[Rule]:
        has_ray = self._installation is None or "ray" in self._installation.folders
        ascend = AscendRules(self._release, self._soc, self.platform.memory_mb(), has_ray)
        return [Rule(("model",), self._model_suits_device), *ascend.all()]

    def launch(self, case: Case, context: LaunchContext) -> Launch:
        chips = {device.card.id: device.chip for device in self.platform.devices}
        return ascend_launch(case, context, self._release, self._soc, chips)

    def lint(self, layers: Sequence[Layer]) -> dict[Layer, list[Finding]]:
        return lint_ascend(layers, self._release.version, self._release.plugin, self._release.vllm)

    def estimate_seconds(self, case: Case) -> float:
        return estimate_seconds(case)

    @property
    def python(self) -> Path:
        if self._installation is None:
            raise self._not_installed()
        return self._installation.python

    def prepare(self, progress: Progress) -> None:
        python = self.python
        if self._installation and "vllm" not in self._installation.folders:
            raise HarnessError(
                f"{python} has vllm-ascend but no vllm. `npu-matrix doctor` names the version."
            )
        progress("checking that torch_npu loads CANN and sees the devices")
        check_torch_npu(python)

    def fetch_model(self, case: Case, progress: Progress) -> Path:
        model = case.model
        if model.source not in self._fetched:
            if uses_modelscope({**os.environ, **case.env}) and not Path(model.source).is_absolute():
                self._fetched[model.source] = fetch_from_modelscope(model.source, self.python, progress)
            else:
                self._fetched[model.source] = fetch_weights(model.source, progress)
        return self._fetched[model.source]

    def verify(self, case: Case, workers: Sequence[Evidence]) -> list[str]:
        return verify_workers(case, workers, self._release, self._soc)

    def reload_calls(self, case: Case, weights: Path) -> list[dict[str, Any]]:
        model, release = case.model, self._release
        transposed = release.has("wake_transposes_experts") and model.experts != 0 and not model.quantization
        if release.has("reload_weights") and not transposed:
            return [{"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}]
        if model.quantization:
            return []  # they cannot be reloaded, so the rules allow only sleep level 1
        return [{"method": "npu_matrix_reload_weights", "args": [str(weights)]}]

    def _model_suits_device(self, model: Model) -> Exclusion | None:
        if model.generated:
            return Exclusion(Kind.UNSUPPORTED, "generated models are for the emulated device (--emulate)")
        return None

    def _not_installed(self) -> HarnessError:
        return not_installed(self._options.engine_python)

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
                raise self._not_installed()
            return named_release(release_data().assumed)
        release.check_supported()
        return release
