"""Finds the interpreter that has vllm-ascend, and asks it what it has. Needs no driver."""

import importlib.util
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from harness.engines.ascend.release import Release, named_release, release_of_tree
from harness.errors import HarnessError
from harness.interpreter import Installation, read_installation, run_code

SOURCE_CANN = "Install the CANN toolkit, and source its set_env.sh in the shell that runs the tests."
SOURCE_NNAL = (
    "Install the NNAL package that goes with your CANN, and source /usr/local/Ascend/nnal/atb/set_env.sh "
    "in the shell that runs the tests."
)

# Each worker makes the second call as it starts.
_LOAD_TORCH_NPU = """
import torch, torch_npu
answer = {"devices": torch.npu.device_count(), "nnal_error": None}
try:
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
    _register_atb_extensions()
except Exception as error:
    answer["nnal_error"] = str(error.__cause__ or error) or repr(error)
"""


@cache
def installation_of(python: Path) -> Installation:
    return read_installation(python, "vllm", "vllm_ascend", "torch", "torch_npu", "ray")


def find_installation(given: Path | None) -> Installation | None:
    """Return vllm-ascend's installation: in the given interpreter, else in this or `vllm`'s on PATH."""
    pythons = [given] if given else [_this_python(), _python_behind_vllm()]
    found = (installation_of(python) for python in pythons if python)
    return next((installation for installation in found if "vllm_ascend" in installation.folders), None)


def not_installed(given: Path | None) -> HarnessError:
    where = given or "this interpreter, or in one behind `vllm` on PATH"
    return HarnessError(
        f"vllm-ascend is not installed in {where}. Give --engine-python the interpreter that has it, "
        "or --backend cpu to run the CPU matrices."
    )


def check_torch_npu(python: Path) -> None:
    """Check that torch_npu loads CANN and NNAL, and sees a device. This opens no device."""
    try:
        loaded = run_code(python, _LOAD_TORCH_NPU, seconds=180)
    except HarnessError as error:
        raise HarnessError(f"torch_npu does not load: {error}\n{SOURCE_CANN}") from None
    if not loaded["devices"]:
        raise HarnessError(
            "torch_npu sees none of the devices. Check that ASCEND_RT_VISIBLE_DEVICES, if set, is in "
            "ascending order with no spaces, and that this user may open /dev/davinci*."
        )
    if loaded["nnal_error"] and _needs_nnal(installation_of(python).folders["vllm_ascend"]):
        raise HarnessError(
            f"torch_npu cannot load NNAL, which workers need: {loaded['nnal_error']}\n{SOURCE_NNAL}"
        )


def _needs_nnal(plugin: Path) -> bool:
    """Return whether this build's workers load NNAL. It depends on the chip that it was built for."""
    file = plugin / "_build_info.py"
    built_for = file.read_bytes() if file.is_file() else b""
    if b"_310P" in built_for:  # it stopped when hardware profiles came in, in 0.27
        return not (plugin / "device" / "hardware_profile.py").is_file()
    return not re.search(rb"A5|A6|_910_95", built_for)


def find_release(given: str | None, installation: Installation | None) -> Release | None:
    """Return the release that --release names (a version or a checkout), or else the installed one."""
    if given and (folder := Path(given).expanduser()).is_dir():
        plugin = checkout_root(folder) / "vllm_ascend"
        return release_of_tree(plugin.absolute(), checkout_version(plugin))
    if given:
        return named_release(given)
    if installation is None:
        return None
    folders, versions = installation.folders, installation.versions
    return release_of_tree(
        folders["vllm_ascend"], versions["vllm_ascend"], folders.get("vllm"), versions.get("vllm", "")
    )


def checkout_root(folder: Path) -> Path:
    """Return the root of a vllm-ascend checkout, given that root or the package folder in it."""
    for root in (folder, folder.resolve().parent):
        if (root / "vllm_ascend" / "platform.py").is_file():
            return root
    raise HarnessError(f"--release {folder}: not a checkout of vllm-ascend, as it has no vllm_ascend/.")


def cann_version() -> str | None:
    """Return the version of the toolkit whose set_env.sh was sourced, else of the default one."""
    home = Path(os.environ.get("ASCEND_HOME_PATH") or "/usr/local/Ascend/ascend-toolkit/latest")
    for file in home.glob("*-linux/ascend_toolkit_install.info"):
        if found := re.search(r"^version=(\S+)", file.read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return None


def _this_python() -> Path | None:
    return Path(sys.executable) if importlib.util.find_spec("vllm_ascend") else None


def _python_behind_vllm() -> Path | None:
    if not (script := shutil.which("vllm")):
        return None
    with Path(script).open(errors="replace") as file:
        head = file.read(1000)
    # The first line names it, or the second where pip found the path too long for a first line.
    named = re.search(r"""(?:^#!|^'''exec' ["']?)(/[^"'\n]*/python[\d.]*)""", head, re.MULTILINE)
    beside = Path(script).resolve().with_name("python")
    if named and Path(named[1]).exists():
        return Path(named[1])
    return beside if beside.exists() else None


def checkout_version(plugin: Path) -> str:
    """Return the version of a tree that was built or came as a source distribution, else an empty one."""
    file = plugin / "_version.py"
    found = file.is_file() and re.search(r"""__version__ =.*['"](.+)['"]""", file.read_text("utf-8"))
    return found[1] if found else ""
