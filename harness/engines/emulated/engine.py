"""vllm-ascend on the emulated device. Launches, rules and evidence are those of an A2 host."""

from dataclasses import replace
from pathlib import Path

from harness.engines.ascend import doctor
from harness.engines.ascend.engine import AscendEngine
from harness.engines.ascend.installation import installation_of
from harness.engines.emulated.install import Emulator
from harness.engines.launch import Launch, LaunchContext
from harness.engines.rules import Exclusion, Kind
from harness.errors import HarnessError
from harness.interpreter import Installation
from harness.matrix.case import Case
from harness.matrix.models import Model
from harness.models.generated import generated_model
from harness.platforms.ascend import EMULATED_SPARE_MB, EmulatedPlatform
from harness.platforms.platform import Diagnosis, Options
from harness.terminal import Progress

_LARGEST_MODEL_GIB = 0.5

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


class EmulatedEngine(AscendEngine):
    """vllm-ascend as `setup-emulator` installs it."""

    def __init__(self, options: Options, platform: EmulatedPlatform) -> None:
        if options.engine_python:
            raise HarnessError(
                "--emulate has its own interpreter. Leave out --engine-python, and give --release."
            )
        self._emulator = Emulator(options.release)
        self.warm_start = not options.cold
        super().__init__(options, platform)

    @classmethod
    def examine(cls, options: Options, diagnosis: Diagnosis) -> None:
        with diagnosis.catch_problem():
            engine = cls(options, EmulatedPlatform(options))
            if engine._installation:
                doctor.examine_installation(diagnosis, engine._installation)
            doctor.examine_release(diagnosis, engine._release)
        diagnosis.expected_versions = {}  # the emulator pins its own torch, and needs no CANN

    def describe(self) -> dict[str, str]:
        described = super().describe()
        described.pop("cann", None)  # of this host, and not in use
        return described

    def launch(self, case: Case, context: LaunchContext) -> Launch:
        launch = super().launch(case, context)
        memory_mb = EMULATED_SPARE_MB + round(3 * 1024 * (case.model.weights_gib or 0))
        defaults = {"OMP_NUM_THREADS": "1", "NPU_EMULATOR_MEMORY_MB": str(memory_mb)}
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

    def prepare(self, progress: Progress) -> None:
        """Do nothing: there is no driver to check, and a missing installation has already raised."""

    def fetch_model(self, case: Case, progress: Progress) -> Path:
        if case.model.generated:
            return generated_model(case.model.generated, self._emulator.base_python, progress)
        return super().fetch_model(case, progress)

    def _model_suits_device(self, model: Model) -> Exclusion | None:
        is_local = model.generated or Path(model.source).is_absolute()
        is_small = model.weights_gib <= _LARGEST_MODEL_GIB if model.weights_gib else is_local
        if not is_small:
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

    def _not_installed(self) -> HarnessError:
        return HarnessError(f"The emulator is not installed. Run: {self._emulator.setup_command}")
