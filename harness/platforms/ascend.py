"""Ascend NPUs as a platform, and the emulated device that stands in for them."""

import os
import shutil
from functools import cached_property
from pathlib import Path

from harness.errors import HarnessError
from harness.platforms import npu_smi
from harness.platforms.platform import EMULATED, Card, Diagnosis, Options, Platform

_ASSUMED_SOC = "a2"  # by `plan` and `lint`, where no chip can be detected

# On one device, as npu-smi shows it. For plans that are made away from the host.
_MEMORY_MB = {"a2": 65536, "a3": 65536, "a5": 131072, "310p": 44000}

_UNKNOWN_CHIP = (
    "The chip {name} is not one that vllm-ascend is known to support. "
    "If it is one, give its family with --soc."
)

_EMULATED_CARDS = 8
EMULATED_SPARE_MB = 256  # on a card, beside the weights. vLLM fills it with KV cache, so it is kept small.


def has_driver() -> bool:
    """Return whether this host has any part of the Ascend driver, working or not."""
    return bool(shutil.which("npu-smi")) or any(Path("/dev").glob("davinci*"))


class AscendPlatform(Platform):
    """The NPUs that `npu-smi` shows."""

    name = "ascend"
    sleep_frees_memory = True

    @cached_property
    def devices(self) -> list[npu_smi.Device]:
        """Return the visible devices as they were first seen. A plan can do with none."""
        try:
            return npu_smi.visible(npu_smi.read_devices())
        except HarnessError:
            if self._options.soc or self._options.planning_only:
                return []  # `cards` raises it again if anything is to run
            raise

    @property
    def soc(self) -> str:
        if soc := self._known_soc():
            return soc
        if self._options.planning_only:
            return _ASSUMED_SOC
        raise HarnessError(_UNKNOWN_CHIP.format(name=self.devices[0].name))

    def describe_chip(self) -> str:
        """Return the chip as headers and records show it."""
        return self._known_soc() or f"{self.soc} (assumed)"

    def memory_mb(self) -> int:
        """Return the memory of the smallest card that a case could get."""
        sizes = []
        for device in self.devices:
            # With --soc, a plan may be for another chip than the one in this host.
            if device.card.healthy and device.soc in (self.soc, None):
                sizes.append(device.card.memory_mb)
        return min(sizes, default=_MEMORY_MB[self.soc])

    def cards(self) -> list[Card]:
        return npu_smi.read_cards()

    def examine(self) -> Diagnosis:
        diagnosis = Diagnosis(self.name, self._options.soc)
        with diagnosis.catch_problem():
            _examine_devices(diagnosis)
        return diagnosis

    def _known_soc(self) -> str | None:
        if self._options.soc or not self.devices:
            return self._options.soc
        return self.devices[0].soc


class EmulatedPlatform(AscendPlatform):
    """Eight emulated A2 cards, which compute on this machine's CPU."""

    emulated = True
    stall_seconds = 120.0
    stop_grace_seconds = 0.0  # there is no device to release

    def __init__(self, options: Options) -> None:
        if options.soc not in (None, "a2"):
            raise HarnessError(f"The emulated device is an A2. Leave out --soc {options.soc}.")
        super().__init__(options)
        self.devices = []
        self.cases_at_once = len(os.sched_getaffinity(0))

    @property
    def soc(self) -> str:
        return "a2"

    def describe_chip(self) -> str:
        return f"{EMULATED} (not an NPU)"

    def cards(self) -> list[Card]:
        return [Card(card, f"emulated{card}", EMULATED_SPARE_MB) for card in range(_EMULATED_CARDS)]

    def examine(self) -> Diagnosis:
        note = "The device is an emulated A2, not an NPU. Each card gets more memory for a case's weights."
        return Diagnosis(self.name, EMULATED, self.cards(), notes=[note])


def _examine_devices(diagnosis: Diagnosis) -> None:
    devices = usable = npu_smi.read_devices()
    with diagnosis.catch_problem():
        usable = npu_smi.visible(devices)
    diagnosis.devices = [device.card for device in usable]
    diagnosis.soc = diagnosis.soc or devices[0].soc
    if len(usable) < len(devices):
        diagnosis.notes.append(
            f"{npu_smi.VISIBLE} keeps runs to {len(usable)} of the {len(devices)} devices."
        )
    if diagnosis.soc is None:
        diagnosis.problems.append(_UNKNOWN_CHIP.format(name=devices[0].name))
    elif devices[0].soc not in (None, diagnosis.soc):
        diagnosis.problems.append(
            f"--soc says {diagnosis.soc}, but npu-smi shows {devices[0].soc}. Leave it out."
        )
    for device in usable:
        if device.health != "OK" or not device.card.healthy:
            use = "still use it" if device.card.healthy else "leave it out"
            diagnosis.notes.append(
                f"Device {device.card.id} has health {device.health}, and runs {use}. "
                f"See `npu-smi info -t health -i {device.chip[0]} -c {device.chip[1]}`."
            )
    if not any(card.healthy for card in diagnosis.devices):
        diagnosis.problems.append("No device is healthy. Reset or replace them.")
