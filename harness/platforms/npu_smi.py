"""The host's devices, as `npu-smi` reports them."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

from harness.errors import HarnessError
from harness.platforms.platform import Card

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
TIMEOUT_SECONDS = 30

# Patterns for the name that npu-smi shows, in lower case and without a leading "ascend". They cover the lists
# in setup.py and vllm_ascend/device/hardware.py. A3 shows a plain "Ascend910". "910B" with no digit is the
# older Atlas 800, which vllm-ascend does not support.
_CHIP_NAMES = {
    "a2": r"910b\d.*|.*a2g3.*",
    "a3": r"910(_93\d*|c)?",
    "a5": r"950.*|910_95\d*",
    "310p": r"310p.*",
}

# "Warning" is the mildest alarm, which Huawei's Kubernetes device plugin also counts as healthy.
_USABLE = ("OK", "WARNING")

# The driver keeps up to 3,500 MB of an idle A2 or A3, and 5,900 of an A5's 131,072. More means a job in
# another container, whose processes are hidden, or one whose memory the driver has yet to free.
_MOST_IDLE_MB = 6000
_MOST_IDLE_SHARE = 0.08

# Each device takes two rows. On A5 the first has one more cell, and the second no chip number.
# The name can be anything: a device is still a device when its chip is unknown.
_DEVICE = re.compile(
    r"^\| *(?P<npu>\d+)[ |]+(?P<name>[^|\n]*?) *\| *(?P<health>[A-Za-z]+) *\|.*\n"
    r"\| *(?P<chip>\d*)(?P<rest>.*)",
    re.MULTILINE,
)
_USAGE = re.compile(r"(\d+) */ *(\d+)")
_PROCESS = re.compile(r"^\| *(\d+)(?: +(\d+))? *\| *\d+ *\|", re.MULTILINE)
_MAPPING = re.compile(r"^[ \t]*(\d+)[ \t]+(\d+)[ \t]+(\d+)[ \t]", re.MULTILINE)

Chip = tuple[int, int]  # the NPU and Chip columns


@dataclass(frozen=True)
class Device:
    """One die: A3 and the 300I Duo have two on a board."""

    card: Card
    chip: Chip
    name: str
    health: str

    @property
    def soc(self) -> str | None:
        """Return the chip's family, or None if its name is unknown."""
        name = self.name.lower().removeprefix("ascend").strip()
        for soc, pattern in _CHIP_NAMES.items():
            if re.fullmatch(pattern, name):
                return soc
        return None


def read_cards() -> list[Card]:
    """Return the cards that this process may use."""
    return [device.card for device in visible(read_devices())]


def read_devices() -> list[Device]:
    """Return every device, by logical id. There is at least one."""
    tool = shutil.which("npu-smi")
    if not tool:
        raise HarnessError(
            "npu-smi is not on PATH. Install the Ascend driver; in a container, mount "
            "/usr/local/bin/npu-smi, /usr/local/dcmi and /usr/local/Ascend/driver from the host."
        )
    output = _run(tool, "info")
    table, _, processes = output.partition("Process id")
    rows = {(int(row["npu"]), int(row["chip"] or 0)): row for row in _DEVICE.finditer(table)}
    if not rows:
        said = " ".join(output.split())[-300:] or "nothing"
        raise HarnessError(
            f"`npu-smi info` lists no device. It said: {said}\nCheck that the driver is loaded, that this "
            "user may open /dev/davinci*, and that no other container holds the devices."
        )
    busy = {(int(npu), int(chip or 0)) for npu, chip in _PROCESS.findall(processes)}
    ids = _logical_ids(tool, tuple(rows))
    return [_device(ids[chip], chip, rows[chip], chip in busy) for chip in sorted(rows, key=ids.__getitem__)]


def visible(devices: list[Device]) -> list[Device]:
    """Return the devices that an inherited ASCEND_RT_VISIBLE_DEVICES allows."""
    if VISIBLE not in os.environ:
        return devices
    allowed = {word.strip() for word in os.environ[VISIBLE].split(",")} - {""}
    present = [str(device.card.id) for device in devices]
    if not allowed or not allowed <= set(present):
        raise HarnessError(
            f"{VISIBLE} is '{os.environ[VISIBLE]}', but the logical ids here are {','.join(present)}. "
            "Unset it, or choose among those: they need not match the NPU column of `npu-smi info`."
        )
    return [device for device in devices if str(device.card.id) in allowed]


def _device(logical_id: int, chip: Chip, row: re.Match[str], has_process: bool) -> Device:
    # The last pair is HBM, or on 310P the only memory. A device that has dropped off shows none.
    usages = _USAGE.findall(row["rest"]) or [(0, 0)]
    used, total = map(int, usages[-1])
    healthy = row["health"].upper() in _USABLE and total > 0
    busy = has_process or used > max(_MOST_IDLE_MB, _MOST_IDLE_SHARE * total)
    card = Card(logical_id, f"npu{chip[0]}-chip{chip[1]}", total, used, busy, healthy)
    return Device(card, chip, row["name"], row["health"])


@cache
def _logical_ids(tool: str, chips: tuple[Chip, ...]) -> dict[Chip, int]:
    """Return each chip's logical id. These count only a container's devices, unlike the NPU column."""
    mapping = _MAPPING.findall(_run(tool, "info", "-m"))
    mapped = {(int(npu), int(chip)): int(logical) for npu, chip, logical in mapping}
    if mapped.keys() >= set(chips):
        return mapped
    return {chip: index for index, chip in enumerate(chips)}


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise HarnessError(
            f"npu-smi gave no answer in {TIMEOUT_SECONDS} s. The driver may have hung: see `dmesg`."
        ) from None
    except OSError as error:
        raise HarnessError(f"{command[0]} cannot be run: {error.strerror}. Reinstall the driver.") from None
    return done.stdout + done.stderr
