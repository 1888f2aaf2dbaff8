"""Where the harness keeps its files, and how it replaces one."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parent

# Holds suites/, matrices/ and fixtures/: inside a wheel, or beside the package in a checkout.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

# Goes on the engine's PYTHONPATH, which sees `npu_matrix_engine` and nothing else of ours.
ENGINE_PATH = _PACKAGE / "engine"


# The emulated device: a `torch_npu` for the engine that `setup-emulator` installs.
EMULATOR_PATH = _PACKAGE / "emulator"


def cache_folder() -> Path:
    folder = os.environ.get("NPU_MATRIX_CACHE") or platformdirs.user_cache_dir("npu-matrix")
    return Path(folder).expanduser().absolute()


def explain_os_error(error: OSError) -> str:
    """Return the error's text, with a remedy if it is about the cache."""
    if cache_folder().is_relative_to(str(error.filename)) or str(cache_folder()) in str(error):
        return f"{error}. Set NPU_MATRIX_CACHE to a folder that you can write."
    return str(error)


def nearby(path: Path) -> Path:
    """Return the path as relative if it is under the working folder, so that it works in any checkout."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def write_atomically(path: Path, text: str) -> None:
    """Replace the file's content. Even after a crash or on a full disk, it is all old or all new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
