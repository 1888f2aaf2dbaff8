"""Tiny checkpoints with random weights, made once from a seed and kept in the cache."""

import hashlib
import os
from pathlib import Path

from harness.cache import build_once
from harness.errors import HarnessError, suggestion
from harness.files import ENGINE_PATH, cache_folder
from harness.interpreter import run_code
from harness.terminal import Progress

ARCHITECTURES = (
    *("qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "qwen3_w8a8", "qwen3_moe_w8a8"),
    *("llama", "deepseek_mtp", "qwen3_tools", "gemma3_text", "qwen3_next", "idefics3"),
)

_GENERATOR = ENGINE_PATH / "npu_matrix_engine" / "tiny_models.py"
_RUN_SCRIPT = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
_SECONDS = 600


def generated_model(architecture: str, python: Path, progress: Progress) -> Path:
    """Return the folder of a tiny model, and generate it first if it is missing."""
    if architecture not in ARCHITECTURES:
        raise HarnessError(
            f"No '{architecture}' model can be generated. {suggestion(architecture, ARCHITECTURES)}"
        )
    # For each interpreter, since an older transformers cannot read the files of a newer one.
    key = hashlib.sha256(_GENERATOR.read_bytes() + bytes(python)).hexdigest()[:12]
    folder = cache_folder() / "tiny-models" / key
    try:
        build_once(folder, lambda: _generate(folder, python, progress), progress)
    except (HarnessError, OSError) as error:
        raise HarnessError(f"Cannot generate the tiny models with {python}: {error}") from None
    return folder / architecture


def _generate(folder: Path, python: Path, progress: Progress) -> None:
    """Make them all at once, since importing transformers is most of the work."""
    progress("generating the tiny models")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["PYTHONNOUSERSITE"] = "1"
    run_code(python, _RUN_SCRIPT, str(_GENERATOR), str(folder), seconds=_SECONDS, env=env)
