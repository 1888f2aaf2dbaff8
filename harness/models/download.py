"""Find a model's weights on this host, or download them from Hugging Face or ModelScope."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.errors import HarnessError
from harness.interpreter import run_code
from harness.terminal import Progress

# Other formats of the same weights, which some repositories hold beside the safetensors.
_UNUSED = ["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.tflite"]
_UNUSED_FOLDERS = ["onnx/*", "original/*", "coreml/*", "runs/*"]

_SLOWEST_BYTES_PER_SECOND = 1e6

_CACHED = """
from modelscope import snapshot_download
try:
    answer = snapshot_download(sys.argv[1], local_files_only=True)
except Exception:  # its type differs between versions of the client
    answer = None
"""
_SIZES = """
from modelscope.hub.api import HubApi
from modelscope.utils.file_utils import get_model_cache_root
files = HubApi().get_model_files(sys.argv[1], recursive=True)
answer = get_model_cache_root(), {file["Path"]: file["Size"] for file in files}
"""
_DOWNLOAD = """
from modelscope import snapshot_download
answer = snapshot_download(sys.argv[1])
"""


def fetch_weights(source: str, progress: Progress) -> Path:
    """Return the folder for a path or a Hugging Face id. A complete copy in the cache needs no network."""
    if Path(source).is_absolute() or Path(source).is_dir():
        if not (Path(source) / "config.json").is_file():
            raise HarnessError(f"{source} is not a model's folder: it has no config.json.")
        return Path(source).absolute()
    try:
        return _cached(source) or _download(source, progress)
    except HarnessError:
        raise
    except Exception as error:  # the hub's client raises its own errors, and those of its HTTP library
        raise HarnessError(
            f"Cannot download {source}: {error}\nGive the model's `source` as a folder, "
            "or check HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE."
        ) from None


def check_disk_space(folder: Path, needed_bytes: int, what: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < needed_bytes:
        raise HarnessError(
            f"{what} needs {needed_bytes / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free."
        )


def is_complete(folder: Path) -> bool:
    """Return whether a download has all its files. An interrupted one lacks some."""
    weights: list[Path] = []
    for index in folder.glob("*.safetensors.index.json"):
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        weights += [folder / shard for shard in shards]
    if not weights:
        weights = [file for file in folder.glob("*.safetensors") if "-of-" not in file.name]
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "tokenizer_config.json").exists()
    has_weights = bool(weights) and all(file.exists() for file in weights)
    return has_weights and has_tokenizer and (folder / "config.json").exists()


def _cached(hub_id: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(hub_id, "config.json")
    return Path(config).parent if isinstance(config, str) and is_complete(Path(config).parent) else None


def _download(hub_id: str, progress: Progress) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    files = [file.rfilename for file in hub.model_info(hub_id).siblings or []]
    unused = list(_UNUSED_FOLDERS)
    if any(name.endswith(".safetensors") for name in files):
        unused += _UNUSED
    names = list(filter_repo_objects(files, ignore_patterns=unused))
    absent = (name for name in names if not isinstance(hub.try_to_load_from_cache(hub_id, name), str))
    # Asked of each file, because a mirror's listing may leave the sizes out.
    missing = sum(hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, name)).size or 0 for name in absent)
    check_disk_space(Path(hub.constants.HF_HUB_CACHE), missing, f"Downloading {hub_id}")
    progress(f"downloading {hub_id} ({missing / 1e9:.2f} GB) to {hub.constants.HF_HUB_CACHE}")
    # The weights come last, so that a snapshot that has them has everything.
    hub.snapshot_download(hub_id, allow_patterns=names, ignore_patterns="*.safetensors")
    return Path(hub.snapshot_download(hub_id, allow_patterns=names))


def uses_modelscope(env: Mapping[str, str]) -> bool:
    return env.get("VLLM_USE_MODELSCOPE", "").lower() in ("true", "1")


def fetch_from_modelscope(model_id: str, python: Path, progress: Progress) -> Path:
    """Return the model's folder. Uses the client in the engine's environment, where images put it."""
    try:
        cached = run_code(python, _CACHED, model_id, seconds=120)
        if cached and is_complete(Path(cached)):
            return Path(cached)
        cache, sizes = run_code(python, _SIZES, model_id, seconds=120)
        missing = sum(
            size or 0 for name, size in sizes.items() if not (cached and Path(cached, name).exists())
        )
        check_disk_space(Path(cache), missing, "The download")
        progress(f"downloading {model_id} ({missing / 1e9:.2f} GB) from ModelScope to {cache}")
        return Path(run_code(python, _DOWNLOAD, model_id, seconds=600 + missing / _SLOWEST_BYTES_PER_SECOND))
    except HarnessError as error:
        raise HarnessError(
            f"Cannot download {model_id} from ModelScope: {error}\nThat takes the `modelscope` package in "
            f"{python}, a network and disk space. Or give the model's `source` as a folder."
        ) from None
