"""Tiny checkpoints with random weights, made once from a seed and kept in the cache."""

import hashlib
import subprocess
from pathlib import Path

from harness.cache import build_once
from harness.errors import HarnessError, suggestion
from harness.files import ENGINE_PATH, cache_folder
from harness.terminal import Progress

ARCHITECTURES = ("qwen3", "qwen3_moe", "deepseek_v2", "qwen3_w8a8", "qwen3_moe_w8a8")

_GENERATOR = ENGINE_PATH / "npu_matrix_engine" / "tiny_models.py"
_SECONDS = 600


def generated_model(architecture: str, python: Path, progress: Progress) -> Path:
    if architecture not in ARCHITECTURES:
        raise HarnessError(
            f"No '{architecture}' model can be generated. {suggestion(architecture, ARCHITECTURES)}"
        )
    # For each interpreter, since an older transformers cannot read the files of a newer one.
    key = hashlib.sha256(_GENERATOR.read_bytes() + bytes(python)).hexdigest()[:12]
    folder = cache_folder() / "tiny-models" / key
    try:
        build_once(folder, lambda: _generate(folder, python, progress), progress)
    except subprocess.CalledProcessError as error:
        raise HarnessError(f"{python} could not generate the tiny models:\n{error.stderr[-2000:]}") from None
    except OSError as error:
        raise HarnessError(f"The tiny models could not be generated: {error}") from None
    return folder / architecture


def _generate(folder: Path, python: Path, progress: Progress) -> None:
    """Make them all at once, since importing transformers is most of the work."""
    progress("generating the tiny models")
    command = [str(python), "-I", str(_GENERATOR), str(folder)]
    subprocess.run(command, check=True, capture_output=True, errors="replace", timeout=_SECONDS)
