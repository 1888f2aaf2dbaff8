"""Where the user's pip looks for packages. uv reads none of pip's settings, so they are handed over."""

import configparser
import os
import sys
from pathlib import Path

import platformdirs

from harness.errors import HarnessError

# pip's name -> uv's variable. Not arguments, which anyone can read: an index's address may hold a password.
_VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
}


def uv_settings() -> dict[str, str]:
    files = configparser.RawConfigParser()
    try:
        files.read(_configuration_files(), encoding="utf-8-sig")
    except configparser.Error as error:
        raise HarnessError(f"pip's configuration cannot be read: {error}") from None
    written = {
        name.replace("_", "-"): value
        for section in ("global", "install")
        if files.has_section(section)
        for name, value in files.items(section)
    }
    # Like pip, take the best version from any index, and not just from the first that has the package.
    settings = {"UV_INDEX_STRATEGY": "unsafe-best-match"}
    for name, (variable, separator) in _VARIABLES.items():
        values = (os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or written.get(name, "")).split()
        if usable := [value for value in values if not _is_missing_folder(value)]:
            settings[variable] = separator.join(usable)
    return settings


def _configuration_files() -> list[Path]:
    """Lowest first, as in https://pip.pypa.io/en/stable/topics/configuration/."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = [*platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep), "/etc"]
    user = [] if Path(named).is_file() else [str(Path.home() / ".pip"), platformdirs.user_config_dir("pip")]
    return [*(Path(folder) / "pip.conf" for folder in (*system, *user, sys.prefix)), Path(named)]


def _is_missing_folder(location: str) -> bool:
    """pip passes over these, and uv stops at them."""
    return location.startswith(("/", "file://")) and not Path(location.removeprefix("file://")).exists()
