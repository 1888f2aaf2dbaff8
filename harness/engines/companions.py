"""The weights that a case needs beside its model's: a draft model, and LoRA adapters."""

import os
from pathlib import Path

from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.interpreter import run_code
from harness.matrix.case import Case
from harness.matrix.features import Features, in_model_folder
from harness.models.download import uses_modelscope

_DOWNLOAD_SECONDS = 3600

# By the engine's own client, so that the server finds the files in the cache that it reads.
_DOWNLOAD = """
from {client} import snapshot_download
answer = snapshot_download(sys.argv[1])
"""

_downloaded: dict[tuple[str, str], Path] = {}


def fetch_adapters(case: Case, weights: Path, engine: Engine) -> dict[str, Path]:
    """Return the folder of each of the case's adapters, by name. Download those that a hub has."""
    return {name: _fetch(source, case, weights, engine) for name, source in Features(case).adapters.items()}


def fetch_companions(case: Case, weights: Path, engine: Engine) -> None:
    """Fetch the case's adapters and draft model, so that the server holds no card while they download."""
    fetch_adapters(case, weights, engine)
    drafter = str(Features(case).speculation.get("model", ""))
    if "/" in drafter:  # or it names a method, such as ngram
        _fetch(drafter, case, weights, engine)


def _fetch(source: str, case: Case, weights: Path, engine: Engine) -> Path:
    source = in_model_folder(source, str(weights.absolute()))
    folder = Path(source)
    if folder.is_absolute():
        if not folder.is_dir():
            raise HarnessError(f"{source}, which {case.id} names under `serve`, is not a folder.")
        return folder
    if source.startswith((".", "~")) or folder.is_dir():
        raise HarnessError(
            f"The server would not find {source}, since it runs in a folder of its own. "
            "Give an absolute path, a hub id, or a path that starts with $MODEL/."
        )
    env = {**os.environ, **case.env}
    client = "modelscope" if uses_modelscope(env) else "huggingface_hub"
    if (client, source) not in _downloaded:
        try:
            found = run_code(
                engine.python, _DOWNLOAD.format(client=client), source, seconds=_DOWNLOAD_SECONDS, env=env
            )
        except HarnessError as error:
            raise HarnessError(f"Cannot download {source} with {client}: {error}") from None
        _downloaded[client, source] = Path(found)
    return _downloaded[client, source]
