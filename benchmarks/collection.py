"""Time and memory to collect 10,000 tests of the shipped suites: python -m benchmarks.collection

With --run it runs as many instead, on stand-in servers, with checks that only gather evidence.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

from harness.testing import StandinHost

AXES = {
    "model": ["toy", "toy-moe"],
    "parallel": ["tp1", "tp2", "tp4", "dp2", "pp2"],
    "graph": ["eager", "acl", "acl_decode"],
    "sleep": [0, 1, 2],
    "seed": {f"seed{n}": {"serve": {"seed": n}} for n in range(12)},
}
SUITE = """
    import pytest

    @pytest.mark.parametrize("number", range(10))
    def test_evidence(case, server, measured, number):
        measured["workers"] = len(server.evidence())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true")
    options, suite = (["-q"], SUITE) if parser.parse_args().run else (["--collect-only", "-q"], None)
    with tempfile.TemporaryDirectory() as folder:
        host = StandinHost(Path(folder))
        began = time.monotonic()
        run = host.pytest(
            f"axes: {json.dumps(AXES)}\ncover: all", *options, "--release=0.23.0", suite=suite, timeout=3600
        )
        seconds = time.monotonic() - began
    assert run.exit_code == 0, run.output
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu, megabytes = used.ru_utime + used.ru_stime, used.ru_maxrss // 1024
    print(run.output.splitlines()[-1])
    print(f"{seconds:.1f} s in all ({cpu:.1f} s of CPU), and {megabytes} MB in the largest process")


if __name__ == "__main__":
    main()
