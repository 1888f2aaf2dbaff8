"""Decides whose failure the end of a server is. A cause of kind "product" fails the case."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from harness.diagnose.signatures import KILLED, NOT_EMULATED
from harness.diagnose.triage import Cause, triage

_FULL_DISK_BYTES = 1 << 16


@dataclass(frozen=True)
class Ending:
    """What the harness saw of a server's end, apart from its log."""

    what: str  # goes on from "The server", as in "exited with code 1"
    frozen: bool = False
    from_outside: bool = False  # a signal, or the loss of a host
    reported: Cause | None = None  # by an HTTP answer, or by another host's log


def find_cause(ending: Ending, log: Path, served_from: int | None) -> Cause:
    """Return the cause. A server that was serving is at fault itself, unless something shows otherwise."""
    cause = triage(log, served_from)
    if ending.reported and _says_more(ending.reported, cause):
        cause = ending.reported
    if served_from is None or cause.kind != "undetermined":
        return cause
    if ending.from_outside or cause.title == KILLED:
        return cause
    if shutil.disk_usage(log.parent).free < _FULL_DISK_BYTES:
        remedy = f"The log's last lines are lost. Free space in {log.parent}."
        return Cause(kind="infrastructure", title="The disk is full", remedy=remedy)
    if cause.text:
        return cause.model_copy(update={"kind": "product"})
    if ending.frozen:
        title = "The server froze while serving"
        remedy = "The log shows no error. stacks.txt, beside the log, shows where each process waits."
    else:
        title = "The server crashed while serving"
        remedy = "The log shows no error. Look for a crash in `dmesg` and the device's plog (~/ascend/log)."
    return Cause(kind="product", title=title, remedy=remedy, context=cause.context)


def describe(cause: Cause | None) -> list[str]:
    """Return the lines that tell a user the cause, if the server's own words show one."""
    if not cause or not cause.text:
        return []
    lines = [f"Cause ({cause.kind}): {cause.title}"]
    if cause.line:
        lines.append(f"  line {cause.line}: {cause.text}")
    return [*lines, cause.remedy]


def _says_more(reported: Cause, logged: Cause) -> bool:
    if reported.title.endswith(NOT_EMULATED):
        return not logged.title.endswith(NOT_EMULATED)
    if not reported.text or logged.kind != "undetermined":
        return False
    return reported.kind != "undetermined" or not logged.text
