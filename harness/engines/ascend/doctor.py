"""Examine an installation of vllm-ascend: each part on its own, so that one fault hides no other."""

import re

from harness.engines.ascend.installation import (
    SOURCE_CANN,
    cann_version,
    check_torch_npu,
    find_installation,
    find_release,
    not_installed,
)
from harness.engines.ascend.release import Release
from harness.engines.ascend.rules import NO_PROMPT_LOGPROBS
from harness.errors import HarnessError
from harness.interpreter import Installation
from harness.platforms.platform import Diagnosis, Options

_PACKAGES = ("vllm_ascend", "vllm", "torch", "torch_npu")


def examine(options: Options, diagnosis: Diagnosis) -> None:
    """Add what is installed, and what would stop a run."""
    installation = None
    with diagnosis.catch_problem():
        installation = find_installation(options.engine_python)
        if installation is None:
            raise not_installed(options.engine_python)
        examine_installation(diagnosis, installation)
    with diagnosis.catch_problem():
        if release := find_release(options.release, installation):
            examine_release(diagnosis, release)
    _examine_cann(diagnosis)
    if installation:
        _compare_versions(diagnosis, installation)
        if {"torch", "torch_npu"} <= installation.folders.keys():
            with diagnosis.catch_problem():
                check_torch_npu(installation.python)


def examine_installation(diagnosis: Diagnosis, installation: Installation) -> None:
    diagnosis.python = str(installation.python)
    diagnosis.versions = {name: installation.versions.get(name) for name in _PACKAGES}


def examine_release(diagnosis: Diagnosis, release: Release) -> None:
    diagnosis.release = str(release)
    diagnosis.expected_versions = release.stack
    diagnosis.max_sleep_level = release.max_sleep_level
    release.check_supported()
    if not release.has("prompt_logprobs"):
        raise HarnessError(f"{NO_PROMPT_LOGPROBS.format(release=release)}. Install that or a later release.")
    diagnosis.graphs = release.graphs
    if diagnosis.soc == "310p":
        diagnosis.graphs = ["eager"]
        if release.has("310p_acl_decode"):
            diagnosis.graphs.append("acl_decode")
        diagnosis.max_sleep_level = 0  # its weights are always NZ, with which the engine refuses to wake
    if not release.stack:
        diagnosis.notes.append(f"Which versions go with vllm-ascend {release} is unknown: see its README.")


def _examine_cann(diagnosis: Diagnosis) -> None:
    found = diagnosis.versions["cann"] = cann_version()
    expected = diagnosis.expected_versions.get("cann")
    # Only notes, since loading torch_npu is the real test, and releases accept more than one CANN.
    if not found:
        diagnosis.notes.append(f"No CANN version was found under ASCEND_HOME_PATH. {SOURCE_CANN}")
    elif expected and _numbers(found)[:2] != _numbers(expected)[:2]:
        diagnosis.notes.append(f"vllm-ascend {diagnosis.release} is built for CANN {expected}, not {found}.")


def _compare_versions(diagnosis: Diagnosis, installation: Installation) -> None:
    for name in _PACKAGES:
        found, expected = installation.versions.get(name), diagnosis.expected_versions.get(name)
        remedy = f"Install {name}=={expected}." if expected else "Install it."
        if found is None:
            diagnosis.problems.append(f"{name} is not installed in {installation.python}. {remedy}")
        elif found and expected and _numbers(found) != _numbers(expected):
            # A development build is named after the last tag behind it, so its number proves little.
            doubtful = "dev" in found + (diagnosis.versions["vllm_ascend"] or "")
            message = f"{name} {found} does not go with vllm-ascend {diagnosis.release}. {remedy}"
            if doubtful:
                diagnosis.notes.append(message)
            else:
                diagnosis.problems.append(message)


def _numbers(version: str) -> list[str]:
    """Return the first three numbers, which 2.10.0.post4 and 2.10.0+cpu share."""
    return re.findall(r"\d+", version)[:3]
