"""Lays out a virtual environment that looks, to the harness, like one release of the Ascend stack."""

import re
import sys
import sysconfig
from pathlib import Path

from harness.engines.ascend.release import release_data
from harness.lint.settings.snapshots import shipped


def install_stack(folder, release):
    """Gives the interpreter."""
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    base = Path(sys.executable).resolve()
    write(folder / "pyvenv.cfg", f"home = {base.parent}\ninclude-system-site-packages = false\n")
    python = folder / "bin" / "python"
    write(folder / "bin" / "vllm", f"#!{python}\nimport standin.server\nstandin.server.main()\n", mode=0o755)
    python.symlink_to(base)

    versions = {"vllm_ascend": release.reported, **release.stack}
    for name in ("vllm_ascend", "vllm", "torch", "torch_npu"):
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {versions[name]}\n"
        write(site / f"{name}-{versions[name]}.dist-info" / "METADATA", metadata)
        write(site / name / "__init__.py", "import standin.libraries\n" if "torch" in name else "")
    write(site / "vllm/entrypoints/cli/main.py", "import standin.server\nstandin.server.main()\n")
    (site / "standin").symlink_to(Path(__file__).with_name("engine"))
    _write_features(site, release)
    _write_settings(site, release)
    return python


def write(path, text, mode=0o644):
    """Adds to the file, if there is one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)
    path.chmod(mode)


def _write_features(site, release):
    """The harness searches a release's source for its features: leave what it looks for, in comments."""
    for name, feature in release_data().features.items():
        text = ""
        if release.has(name) == bool(feature.has):
            pattern = feature.has or feature.lacks
            first_choice = re.sub(r"(?<!\\)\(([^|]*)\|[^)]*\)", r"\1", pattern).partition("|")[0]
            text = re.sub(r"\.\*|\\", "", first_choice.replace(r"\s+", " "))
            assert re.search(pattern, text), f"the stand-in cannot imitate the feature {name}"
        write(site / feature.source.replace("**/", "").replace("*", ""), f"# {text}\n")


def _write_settings(site, release):
    """Code that reads each setting of the real release, for lint to find."""
    for package in ("vllm_ascend", "vllm"):
        lines = []
        for section, *keys in sorted(shipped().known(package, shipped().nearest(release.version))):
            if section == "serve":
                lines.append(f"parser.add_argument('--{keys[0]}')")
            else:
                lines.append(section + "".join(f".get({key!r})" for key in keys))
        write(site / package / "engine" / "settings.py", "\n".join(lines))
