"""The Ascend backend on the emulated device. Launches, rules and proofs are those of an A2 host."""

import os
from dataclasses import replace
from pathlib import Path

from harness.backends.ascend import npu_smi
from harness.backends.ascend.backend import AscendBackend
from harness.backends.ascend.installation import Installation, find_release, installation_of
from harness.backends.ascend.release import Release, release_data
from harness.backends.base import EMULATED, Card, Launch, Options, Progress, Site
from harness.backends.emulated.install import Emulator
from harness.backends.generated import generated_model
from harness.backends.rules import Exclusion, Kind
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.matrix.models import Model

_CARDS = 8
_LARGEST_MODEL_GIB = 0.5
_SPARE_MB = 256  # on a card, beside the weights. vLLM fills it with KV cache, so it is kept small.

# They differ with every launch. No import reads them.
_READ_LATE = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "HCCL_IF_BASE_PORT",
    "HCCL_HOST_SOCKET_PORT_RANGE",
    "HCCL_NPU_SOCKET_PORT_RANGE",
    "NPU_EMULATOR_FILL",
    "NPU_EMULATOR_MEMORY_MB",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
)


class EmulatedBackend(AscendBackend):
    emulated = True
    stall_seconds = 120.0
    stop_grace_seconds = 0.0  # there is no device to hand back

    def __init__(self, options: Options) -> None:
        if options.engine_python:
            raise HarnessError(
                "--emulate has its own interpreter. Leave out --engine-python, and give --release."
            )
        if options.soc not in (None, "a2"):
            raise HarnessError(f"The emulated device is an A2. Leave out --soc {options.soc}.")
        self._emulator = Emulator(options.release)
        self.warm_start = not options.cold
        self.cases_at_once = len(os.sched_getaffinity(0))
        super().__init__(options)

    def describe(self) -> dict[str, str]:
        described = super().describe()
        described.pop("cann", None)  # of this host, and not in use
        return described | {"soc": f"{EMULATED} (not an NPU)"}

    def launch(self, case: Case, site: Site) -> Launch:
        launch = super().launch(case, site)
        defaults = {
            "OMP_NUM_THREADS": "1",
            "NPU_EMULATOR_MEMORY_MB": str(_SPARE_MB + round(3 * 1024 * (case.model.weights_gib or 0))),
        }
        if self.warm_start:
            defaults["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        env = {**launch.env, **defaults}
        env.update({name: case.env[name] for name in defaults if name in case.env})
        # Either could bring in another vLLM, or the real torch_npu.
        unset = (*launch.unset, "PYTHONPATH", "PYTHONHOME")
        return replace(launch, env=env, unset=unset, read_late=_READ_LATE)

    def estimate_seconds(self, case: Case) -> float:
        compiling = 0 if case.graph == "eager" else 8
        return 15 + (8 + compiling) * case.cards + 5 * case.sleep + 600 * (case.model.weights_gib or 0)

    @property
    def engine_python(self) -> Path:
        if self._installation is None:
            raise self._not_installed()
        return self._installation.python

    def cards(self) -> list[Card]:
        return [Card(card, f"emulated{card}", _SPARE_MB) for card in range(_CARDS)]

    def prepare(self, progress: Progress) -> None:
        """Do nothing: there is no driver to check, and a missing installation has already raised."""

    def fetch_model(self, case: Case, progress: Progress) -> Path:
        if case.model.generated:
            return generated_model(case.model.generated, self._emulator.base_python, progress)
        return super().fetch_model(case, progress)

    def _model_suits_device(self, model: Model) -> Exclusion | None:
        is_local = model.generated or Path(model.source).is_absolute()
        size = model.weights_gib or (0 if is_local else None)
        if size is None or size > _LARGEST_MODEL_GIB:
            reason = f"the emulated device takes models with a `weights_gib` of at most {_LARGEST_MODEL_GIB}"
            return Exclusion(Kind.UNSUPPORTED, reason)
        return None

    def _find_installation(self) -> Installation | None:
        if not self._emulator.is_installed():
            if self._options.planning_only:
                return None
            raise self._not_installed()
        installation = installation_of(self._emulator.python())
        # Through the link, so that the record names a checkout's commit.
        folders = {name: folder.resolve() for name, folder in installation.folders.items()}
        return replace(installation, folders=folders)

    def _detect_release(self) -> Release:
        named = None if self._installation else self._options.release or release_data().assumed["release"]
        release = find_release(named, self._installation)
        assert release
        return release

    def _detect_devices(self) -> list[npu_smi.Device]:
        return []

    def _detect_soc(self) -> str:
        return "a2"

    def _not_installed(self) -> HarnessError:
        return HarnessError(f"The emulator is not installed. Run: {self._emulator.setup_command}")
