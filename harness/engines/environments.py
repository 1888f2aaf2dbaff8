"""Build an engine's virtual environment in the user's cache, for `setup-cpu` and `setup-emulator`."""

import configparser
import ctypes
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from harness.cache import BUILD_SECONDS, mark_unbuilt
from harness.errors import HarnessError


def forget_if_broken(folder: Path) -> None:
    """Mark an environment as not built if its base interpreter has been removed."""
    if not (folder / "bin" / "python").exists():
        mark_unbuilt(folder)


def create_environment(folder: Path, newest_minor: int) -> None:
    """Use this Python if the engine's wheels exist for it. Otherwise let uv find one."""
    fits = (3, 11) <= sys.version_info[:2] <= (3, newest_minor)
    python = sys.executable if fits else f">=3.11,<3.{newest_minor + 1}"
    uv("venv", "--no-project", "--python", python, str(folder))


def pip_install(folder: Path, *arguments: str) -> None:
    uv("pip", "install", "--python", str(folder), *arguments)


def uv(*arguments: str) -> None:
    from uv import find_uv_bin

    # The system's certificates, as pip uses; and no settings of whatever project the user is in.
    env = {"UV_SYSTEM_CERTS": "1", "UV_HTTP_TIMEOUT": "300", **uv_settings(), **os.environ}
    command = [find_uv_bin(), *arguments, "--no-config"]
    if subprocess.run(command, env=env, stdout=sys.stderr, timeout=BUILD_SECONDS).returncode:
        raise HarnessError(
            f"`uv {' '.join(arguments[:2])}` failed. Fix the error above, then run the command again."
        )


def site_packages(folder: Path) -> Path:
    [packages] = folder.glob("lib/python*/site-packages")
    return packages


def declare_package(packages: Path, name: str, version: str, entry_points: str = "") -> None:
    """Write the metadata of a package that no installer put there."""
    record = packages / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (record / "entry_points.txt").write_text(entry_points)


def compiler() -> str:
    return os.environ.get("CXX", "g++")


def check_host(engine: str, *, needs_numa: bool) -> None:
    if platform.system() != "Linux":
        raise HarnessError(f"{engine} needs Linux, not {platform.system()}.")
    missing = []
    if not shutil.which(compiler()):
        missing.append(("g++", "g++", "gcc-c++"))
    if needs_numa and not _has_library("libnuma.so.1"):
        missing.append(("libnuma", "libnuma1", "numactl-libs"))
    if missing:
        names, debian, fedora = zip(*missing, strict=True)
        raise HarnessError(
            f"{engine} needs {' and '.join(names)}. "
            f"Run `apt-get install {' '.join(debian)}` or `dnf install {' '.join(fedora)}`."
        )


def _has_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


# pip's name -> uv's variable. Not arguments, which anyone can read: an index's address may hold a password.
_PIP_TO_UV = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
}


def uv_settings() -> dict[str, str]:
    """Return pip's settings for package indexes as uv's variables. uv reads none of pip's."""
    files = configparser.RawConfigParser()
    try:
        files.read(_configuration_files(), encoding="utf-8-sig")
    except configparser.Error as error:
        raise HarnessError(f"pip's configuration cannot be read: {error}") from None
    written = {}
    for section in filter(files.has_section, ("global", "install")):
        for name, value in files.items(section):
            written[name.replace("_", "-")] = value
    # Like pip, take the best version from any index, and not just from the first that has the package.
    settings = {"UV_INDEX_STRATEGY": "unsafe-best-match"}
    for name, (variable, separator) in _PIP_TO_UV.items():
        exported = os.environ.get("PIP_" + name.upper().replace("-", "_"))
        values = (exported or written.get(name, "")).split()
        if usable := [value for value in values if not _is_missing_folder(value)]:
            settings[variable] = separator.join(usable)
    return settings


def _configuration_files() -> list[Path]:
    """Return pip's files, lowest first, as in https://pip.pypa.io/en/stable/topics/configuration/."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = [*platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep), "/etc"]
    user = [] if Path(named).is_file() else [str(Path.home() / ".pip"), platformdirs.user_config_dir("pip")]
    return [*(Path(folder) / "pip.conf" for folder in (*system, *user, sys.prefix)), Path(named)]


def _is_missing_folder(location: str) -> bool:
    """Return whether this is a local folder that does not exist. pip ignores those, and uv fails on them."""
    return location.startswith(("/", "file://")) and not Path(location.removeprefix("file://")).exists()
