"""The CPU as a platform. Its cards are slots: shares of the machine's cores and memory."""

import os

import psutil

from harness.platforms.platform import Card, Diagnosis, Options, Platform

_SLOT_MB = 2000
_FEWEST_SLOTS = 4  # the widest shipped layout; on fewer cores its ranks take turns
_MOST_SLOTS = 8


class CpuPlatform(Platform):
    """The cores and memory of this machine."""

    name = "cpu"
    stall_seconds = 60.0
    stop_grace_seconds = 0.0  # there is no device to release

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        cores = len(os.sched_getaffinity(0))
        wanted = min(max(cores, _FEWEST_SLOTS), _MOST_SLOTS)
        fit_in_memory = (psutil.virtual_memory().total >> 20) // _SLOT_MB
        self._slots = max(1, min(wanted, fit_in_memory))
        self.cases_at_once = cores
        self.threads_per_slot = max(1, cores // self._slots)

    def cards(self) -> list[Card]:
        return [Card(slot, f"cpu-slot{slot}", _SLOT_MB) for slot in range(self._slots)]

    def examine(self) -> Diagnosis:
        diagnosis = Diagnosis(self.name, devices=self.cards())
        if not self._options.backend:
            diagnosis.notes.append(
                "No npu-smi, /dev/davinci* or vllm-ascend was found, so runs use the CPU. "
                "If this host has NPUs, `npu-matrix doctor --backend ascend` says what is missing."
            )
        return diagnosis
