"""Every flag, key and variable that the shipped matrices launch with, against the code that reads it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.engines.ascend.launch import NZ_VARIABLE
from harness.engines.ascend.release import CUDAGRAPH_MODES
from harness.engines.ascend.verify import converts
from harness.files import ENGINE_PATH
from harness.lint.settings.ascend import lint_ascend

pytestmark = pytest.mark.contract

# Read by HCCL, CANN, torch and Ray, whose source is not here.
READ_ELSEWHERE = {
    "GLOO_SOCKET_IFNAME",
    "HCCL_BUFFSIZE",
    "HCCL_HOST_SOCKET_PORT_RANGE",
    "HCCL_IF_BASE_PORT",
    "HCCL_NPU_SOCKET_PORT_RANGE",
    "RAY_ADDRESS",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "TASK_QUEUE_ENABLE",
    "TORCHINDUCTOR_CACHE_DIR",
}


def replay(published, launches, folder):
    """What the release's own parser and config class make of each (argv, env)."""
    given, answers = folder / "launches.json", folder / "answers.json"
    given.write_text(json.dumps([{"argv": argv[2:], "env": env} for argv, env in launches]))
    path = os.pathsep.join(map(str, (ENGINE_PATH, published.vllm, published.ascend)))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("replay.py"), given, answers],
        env={"PYTHONPATH": path, "HOME": str(folder)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(answers.read_text())


def test_the_release_reads_each_launch_as_its_label(published, tmp_path):
    cases, launches = zip(*published.launches(["a2"]), strict=True)
    misspelt = ((*launches[0].argv, "--tensor-paralel-size", "2"), {})
    *answers, refused = replay(published, [*((each.argv, each.env) for each in launches), misspelt], tmp_path)

    assert "--tensor-paralel-size" in refused["refused"]
    for case, seen in zip(cases, answers, strict=True):
        nz = 1 if case.nz is None else case.nz
        sizes = {role: [layout.dp, layout.tp] for role, layout in case.pair.parallel.roles.items()}
        assert seen == {
            "transfer": {"role": case.role, **sizes} if case.role else None,
            "layout": [case.parallel.dp, case.parallel.tp, case.parallel.pp, case.parallel.ep],
            "sleep": bool(case.sleep),
            "graph_mode": CUDAGRAPH_MODES[case.graph],
            "ge": case.graph == "ge",
            "cpu_binding": False,
            "nz_mode": nz,
            "converts": {dtype: converts(dtype, nz, published.release, "a2") for dtype in seen["converts"]},
        }, case


def test_each_variable_is_read(published):
    names = {name for _, launch in published.launches() for name in launch.env}
    readers = (published.text("vllm/envs.py") + published.text("vllm_ascend/**/*.py")).replace("'", '"')
    assert {name for name in names - READ_ELSEWHERE if f'"{name}"' not in readers} == set()
    assert (NZ_VARIABLE in names) == (f'"{NZ_VARIABLE}"' in readers)


def test_the_shipped_matrices_set_nothing_dead(published):
    layers = list({layer: None for case, _ in published.launches() for layer in case.layers})
    plugin, vllm = published.ascend / "vllm_ascend", published.vllm / "vllm"
    assert lint_ascend(layers, published.release.version, plugin, vllm) == {}
