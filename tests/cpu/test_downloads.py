import json
from types import SimpleNamespace

import huggingface_hub
import pytest

from harness.errors import HarnessError
from harness.models.download import fetch_weights

SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A repository whose files are copied into a cache of its own."""
    names = ["config.json", "tokenizer.json", "model.safetensors.index.json", "pytorch_model.bin", *SHARDS]
    hub = SimpleNamespace(sizes=dict.fromkeys(names, 10**7), snapshot=tmp_path / "models--a--b/snapshots/1")

    def download(hub_id, allow_patterns, ignore_patterns=""):
        for name in allow_patterns:
            (hub.snapshot / name).write_text(INDEX)
        return hub.snapshot

    def model_info(hub_id):
        if not hub.sizes:
            raise OSError("the hub is out of reach")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in hub.sizes])

    def metadata(url):
        return SimpleNamespace(size=hub.sizes[url.rpartition("/")[2]])

    hub.snapshot.mkdir(parents=True)
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text("1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)
    return hub


def test_a_download_shows_its_size_and_then_needs_no_hub(hub):
    said = []
    assert fetch_weights("a/b", said.append) == hub.snapshot
    assert "downloading a/b (0.05 GB)" in said[0]
    assert not (hub.snapshot / "pytorch_model.bin").exists()
    hub.sizes = {}
    assert fetch_weights("a/b", said.append) == hub.snapshot


def test_a_snapshot_that_lacks_a_shard_is_not_taken_for_the_model(hub):
    fetch_weights("a/b", print)
    (hub.snapshot / SHARDS[1]).unlink()
    hub.sizes = {}
    with pytest.raises(HarnessError, match="Cannot download a/b: the hub is out of reach"):
        fetch_weights("a/b", print)


def test_a_model_too_large_for_the_disk_is_refused_before_it_is_downloaded(hub):
    hub.sizes[SHARDS[0]] = 10**18
    with pytest.raises(HarnessError, match=r"Downloading a/b needs .* GB free"):
        fetch_weights("a/b", print)
    assert not list(hub.snapshot.iterdir())


def test_a_folder_must_hold_a_model(tmp_path):
    with pytest.raises(HarnessError, match=r"is not a model's folder: it has no config\.json"):
        fetch_weights(str(tmp_path), print)
