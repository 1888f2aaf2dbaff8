"""Put each fault into a copy of vllm-ascend, and see whether its case turns red and says why.

python -m benchmarks.upstream_faults.run [NAME ...]
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.upstream_faults.catalog import FAULTS, RELEASE, Fault
from harness.files import cache_folder
from harness.results.record import load_run

NPU_MATRIX = str(Path(sys.executable).with_name("npu-matrix"))


def copy_release(checkout: Path) -> None:
    subprocess.run([NPU_MATRIX, "setup-emulator", "--release", RELEASE], check=True, capture_output=True)
    unneeded = shutil.ignore_patterns("csrc", "docs", "tests", "examples", "benchmarks")
    shutil.copytree(cache_folder() / f"emulator-vllm_ascend-{RELEASE}", checkout, ignore=unneeded)


def edit(checkout: Path, file: str, pattern: str, replacement: str) -> None:
    path = checkout / "vllm_ascend" / file
    text, count = re.subn(pattern, replacement, path.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{pattern} matches {count} places in {path}.")
    path.write_text(text, encoding="utf-8")


def run_case(project: Path, checkout: Path, case: str) -> tuple[str, str]:
    """Return the case's outcome, and the messages of its checks. No waiver applies."""
    (project / "fixtures").mkdir(exist_ok=True)
    (project / "fixtures" / "waivers.yaml").write_text("waivers: []\n")
    options = ["--emulate", f"--release={checkout}", f"--case={case}", "--results=results", "-x"]
    subprocess.run([NPU_MATRIX, "run", *options], cwd=project, capture_output=True)
    [result] = load_run(project / "results").cases
    return result.outcome, "\n".join(check.message for check in result.checks if check.message)


def is_caught(fault: Fault) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder, "vllm-ascend")
        copy_release(checkout)
        if fault.file:
            edit(checkout, fault.file, fault.pattern, fault.replacement)
        outcome, message = run_case(Path(folder), checkout, fault.case)
    caught = outcome == "failed" and fault.expected in message
    row = {"fault": fault.name, "outcome": outcome, "caught": caught, "message": message[:500]}
    print(json.dumps(row), flush=True)
    return caught


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    names = parser.parse_args().names
    faults = [fault for fault in FAULTS if fault.name in names or not names]
    with ThreadPoolExecutor(2) as pool:
        caught = sum(pool.map(is_caught, faults))
    print(f"{caught} of {len(faults)} faults turned their case red, with a message that names the cause.")


if __name__ == "__main__":
    main()
