"""The stand-in's cards. Run as a script, this is `npu-smi`."""

# pathlib takes longer to import than the rest takes to run.
# ruff: noqa: PTH123

import fcntl
import json
import os
import sys

IDLE_MB = 3000
WORKER_MB = 9000
NAMES = {"a2": "910B3", "a3": "Ascend910", "a5": "Ascend950PR", "310p": "310P3"}
BROKEN = "dcmi module initialize failed. ret is -8005"


def occupy(card: int) -> None:
    """Show this process on a card. The sign is a locked file, so it goes however the process ends."""
    path = f"{os.environ['STANDIN_HOST']}/allocations/{card}-{os.getpid()}"
    fcntl.flock(os.open(path, os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)


def _processes(folder: str, busy: list[int]) -> list[tuple[int, int, int]]:
    """Return the card, the pid and the megabytes of each process on a card."""
    found = [(card, 1, 20000) for card in busy]
    for entry in os.scandir(f"{folder}/allocations"):
        with open(entry) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                card, pid = entry.name.split("-")
                found.append((int(card), int(pid), WORKER_MB))
    return found


def main() -> None:
    folder = os.environ["STANDIN_HOST"]
    with open(f"{folder}/host.json") as file:
        host = json.load(file)
    if host["broken"]:
        sys.exit(BROKEN)
    name, dies = NAMES[host["soc"]], 2 if host["soc"] in ("a3", "310p") else 1
    chips = [divmod(card, dies) for card in range(host["cards"])]
    if "-m" in sys.argv:
        print("\tNPU ID    Chip ID    Chip Logic ID    Chip Name")
        for card, (npu, chip) in enumerate(chips):
            print(f"\t{npu}    {chip}    {card}    {name}")
        return
    running = _processes(folder, host["busy"])
    print("| NPU   Name | Health | Power(W)  Temp(C)  Hugepages-Usage(page) |")
    print("| Chip       | Bus-Id | AICore(%) Memory-Usage(MB) HBM-Usage(MB) |")
    for card, (npu, chip) in enumerate(chips):
        used = IDLE_MB + sum(megabytes for on, _, megabytes in running if on == card)
        print(f"| {npu}   {name} | {'Critical' if card in host['unhealthy'] else 'OK'} | 90.0  36  0 / 0 |")
        print(f"| {chip} | 0000:{card:02X}:00.0 | 0  0 / 0  {used}/ {host['memory_mb']} |")
    print("| NPU   Chip | Process id | Process name | Process memory(MB) |")
    for card, pid, megabytes in running:
        print(f"| {chips[card][0]}   {chips[card][1]} | {pid} | VLLMWorker | {megabytes} |")


if __name__ == "__main__":
    main()
