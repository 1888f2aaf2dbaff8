"""A reference from transformers, which runs in the engine's interpreter and sees no card."""

import json
import logging
import os
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from harness.accuracy.baselines import output_affecting_options
from harness.checks import text
from harness.checks.reference import scored_positions
from harness.checks.workloads import SAMPLE_TOKENS, SAMPLES
from harness.engines.companions import fetch_adapters
from harness.engines.engine import Engine
from harness.engines.fingerprint import digest_folder, library_versions
from harness.engines.launch import LaunchContext
from harness.files import ENGINE_PATH
from harness.interpreter import find_packages
from harness.matrix.case import Case
from harness.matrix.features import Features
from harness.references import images
from harness.references.cache import Cache, cache_name, checkpoint_bytes
from harness.references.data import DEPTH, FORMAT, Reference
from harness.references.resources import free_memory, usable_cores
from harness.secrets import scrub

DEADLINE_SECONDS = 900

logger = logging.getLogger(__name__)

_SCRIPT = ENGINE_PATH / "npu_matrix_engine" / "host_reference.py"
_NOISE_TOKENS = 256  # few, because bfloat16 is slow on CPUs without instructions for it
_FLOPS_PER_CORE = 20e9  # a cautious guess, in float32
_MOST_THREADS = 64  # the guess does not hold across more, which span several sockets
_ENVIRONMENT = {
    "ASCEND_RT_VISIBLE_DEVICES": "",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "HF_HUB_OFFLINE": "1",
}
# vllm-ascend's images set OMP_NUM_THREADS=1, for the sake of the workers.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class _Build:
    """The transformers behind one interpreter."""

    code: list[str]  # all that its answers depend on
    installed: list[str]  # every package beside it, since a missing one may be why it failed


class TransformersReference:
    """One case's reference from transformers, or the reason why there is none."""

    def __init__(self, engine: Engine, case: Case, weights: Path, cache: Cache) -> None:
        self._engine = engine
        self._python = engine.python
        self._case = case
        self._weights = weights
        self._cache = cache
        self._length = min(_context_length(engine, case), DEPTH)
        self._threads = min(usable_cores(), _MOST_THREADS)

    def unsuitable(self) -> str | None:
        """Return why transformers could never give this case a reference, if so."""
        if altered := output_affecting_options(self._case):
            return f"it cannot follow the case's {', '.join(altered)}"
        if _is_quantized(self._weights):
            return "it would not round a quantized checkpoint as the engine does"
        if _find_build(self._python) is None:
            return f"it is not installed in {self._python}"
        return None

    def load(self) -> Reference | None:
        if self.unsuitable():
            return None
        path = self._cache.find(self._result_name())
        return Reference.load(path) if path else None

    def obstacle(self) -> str | None:
        """Return why the reference cannot be computed here and now, if so."""
        if reason := self.unsuitable():
            return reason
        if log := self._cache.find(self._failure_name()):
            last_line = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            return f'it failed with "{last_line[:200]}". See {log}, and delete that file to try again'
        parameters = checkpoint_bytes(self._weights) / 2
        if 4 * parameters > free_memory() / 2:
            return "the model in float32 would take over half of the free memory"
        if 2 * parameters * self._length / (_FLOPS_PER_CORE * self._threads) > DEADLINE_SECONDS / 2:
            return "it would be too slow on this host"
        return None

    def compute(self) -> None:
        """Cache the reference, or else its failure, so that no later run waits for either."""
        if self.load() or self.obstacle():
            return
        logger.info("computing the reference for %s with transformers, once", self._case.model_name)
        with self._cache.lock(self._result_name()), tempfile.TemporaryDirectory() as folder:
            if self.load() or self._cache.find(self._failure_name()):  # by the run that held the lock
                return
            result = Path(folder, "reference.json")
            if failure := self._run(result):
                self._cache.write(self._failure_name(), scrub(failure, os.environ))
            else:
                self._cache.write(self._result_name(), result.read_text(encoding="utf-8"))

    def _run(self, result: Path) -> str | None:
        """Run the script, and return its failure, with the cause on the last line."""
        env = {**os.environ, **_ENVIRONMENT, **dict.fromkeys(_THREAD_VARIABLES, str(self._threads))}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ENGINE_PATH), env.get("PYTHONPATH")]))
        env["HF_MODULES_CACHE"] = str(result.parent)  # remote code is copied there, and HOME may be read-only
        try:
            process = subprocess.run(
                [self._python, "-m", "npu_matrix_engine.host_reference", result],
                input=json.dumps({"model_path": str(self._weights.resolve()), **self._request()}),
                env=env,
                cwd=result.parent,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=DEADLINE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"transformers did not finish in {DEADLINE_SECONDS} s."
        if process.returncode < 0:
            return f"{process.stderr}\nKilled by signal {-process.returncode}, perhaps for lack of memory."
        if process.returncode:
            return f"Exit code {process.returncode}.\n{process.stderr}"
        return None

    def _result_name(self) -> str:
        build = _find_build(self._python)
        adapters = [cache_name("adapter", Path(folder)) for folder in self._adapters.values()]
        key = (self._request(), build and build.code, adapters)
        return cache_name("transformers", self._weights, *key) + ".json"

    def _failure_name(self) -> str:
        build = _find_build(self._python)
        key = (self._result_name(), build and build.installed, self._threads)
        return cache_name("transformers", self._weights, key) + ".log"

    def _request(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "trust_remote_code": bool(self._case.serve.get("trust-remote-code")),
            "dtype": self._case.dtype,
            "document": text.document(self._length),
            "length": self._length,
            "positions": scored_positions(self._length),
            "noise_tokens": _NOISE_TOKENS,
            "openings": text.openings(SAMPLES),
            "sample_tokens": SAMPLE_TOKENS,
            "adapters": self._adapters,
            "images": self._image_request(),
        }

    @cached_property
    def _adapters(self) -> dict[str, str]:
        folders = fetch_adapters(self._case, self._weights, self._engine)
        return {name: str(folder) for name, folder in folders.items()}

    def _image_request(self) -> dict[str, Any] | None:
        most = Features(self._case).images
        if not most:
            return None
        return {
            "questions": [asdict(question) for question in images.questions(most)],
            "options": self._case.serve.get("mm-processor-kwargs", {}),
            "scored_tokens": images.SCORED_TOKENS,
            "answer_tokens": images.ANSWER_TOKENS,
        }


@cache
def _find_build(python: Path) -> _Build | None:
    folders = find_packages(python, "transformers", "torch")
    if len(folders) < 2:
        return None
    site_packages = folders["torch"].parent
    code = [_SCRIPT.read_text(encoding="utf-8"), digest_folder(folders["transformers"])]
    installed = sorted(record.name for record in site_packages.glob("*.dist-info"))
    return _Build(code + library_versions(site_packages), installed)


def _is_quantized(weights: Path) -> bool:
    if (weights / "quant_model_description.json").exists():
        return True
    try:
        return bool(json.loads((weights / "config.json").read_bytes()).get("quantization_config"))
    except (OSError, ValueError):
        return False  # the engine says what is wrong with the file


def _context_length(engine: Engine, case: Case) -> int:
    argv = engine.launch(case, LaunchContext.example(case)).argv
    length = argv[argv.index("--max-model-len") + 1] if "--max-model-len" in argv else ""
    return int(length) if length.isdecimal() else DEPTH
