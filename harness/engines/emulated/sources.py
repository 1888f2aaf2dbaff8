"""Get the source of vLLM and vllm-ascend, and read what a vllm-ascend tree asks for. Nothing is built."""

import ast
import os
import re
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.engines.ascend.installation import checkout_version
from harness.engines.environments import uv_settings
from harness.errors import HarnessError

# Where a tree names its vLLM: newer trees in the first, and all of them in the second.
VLLM_PINS = {
    ".github/vllm-release-tag.commit": r"^v?(\d[\w.]*)",
    "Dockerfile": r"^ARG VLLM_TAG=v?(\d[\w.]*)",
}


@dataclass(frozen=True)
class PluginTree:
    """A checkout of vllm-ascend, or an unpacked release of it."""

    root: Path

    def vllm_version(self) -> str:
        for name, pattern in VLLM_PINS.items():
            if version := self._search(name, pattern):
                return version
        raise HarnessError(
            f"Cannot tell which vLLM {self.root} needs: no release is named in {' or '.join(VLLM_PINS)}."
        )

    def version(self) -> str:
        """Return its own version. A checkout that was never built has none."""
        return checkout_version(self.root / "vllm_ascend") or "0.dev0"

    def transformers_requirement(self) -> str:
        return self._search("requirements.txt", r"^(transformers[<>=!][^\s#]*)") or "transformers"

    def entry_points(self) -> str:
        """Return those of its setup.py, as entry_points.txt holds them."""
        file = self.root / "setup.py"
        try:
            keywords = [
                node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.keyword)
            ]
            [groups] = [ast.literal_eval(node.value) for node in keywords if node.arg == "entry_points"]
        except (OSError, SyntaxError, ValueError) as error:
            raise HarnessError(f"Cannot read the entry points in {file}: {error}") from None
        lines = []
        for group, entries in groups.items():
            lines += [f"[{group}]", *entries]
        return "\n".join(lines)

    def _search(self, name: str, pattern: str) -> str | None:
        file = self.root / name
        if not file.is_file():
            return None
        found = re.search(pattern, file.read_text(encoding="utf-8-sig"), re.MULTILINE)
        return found[1] if found else None


def unpack_release(project: str, version: str, folder: Path, endings: tuple[str, ...] = ("",)) -> None:
    """Download a source package from pip's index, and unpack the files with these endings as ``folder``."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        archive = Path(draft, "source.tar.gz")
        _download(project, version, archive)
        with tarfile.open(archive) as tar:
            files = [member for member in tar if member.isfile() and member.name.endswith(endings)]
            tar.extractall(draft, files, filter="data")
        Path(draft, Path(files[0].name).parts[0]).rename(folder)


def _download(project: str, version: str, archive: Path) -> None:
    from unearth import PackageFinder

    settings = uv_settings() | dict(os.environ)
    main_index = settings.get("UV_INDEX_URL", "https://pypi.org/simple")
    finder = PackageFinder(
        index_urls=[main_index, *settings.get("UV_EXTRA_INDEX_URL", "").split()],
        trusted_hosts=settings.get("UV_INSECURE_HOST", "").split(),
        no_binary=[":all:"],
        ignore_compatibility=True,
    )
    try:
        package = finder.find_best_match(f"{project}=={version}").best
        if package is None:
            raise HarnessError(
                f"Found no source package of {project} {version}. Check the version, and pip's index-url."
            )
        with finder.session.get_stream(package.link.url_without_fragment) as response:
            response.raise_for_status()
            with archive.open("wb") as file:
                file.writelines(response.iter_bytes(1 << 20))
    except HarnessError:
        raise
    except Exception as error:  # of unearth's HTTP library. Its text may hold the index's password.
        raise HarnessError(
            f"Cannot download {project} {version} ({type(error).__name__}). Check pip's index-url."
        ) from None
