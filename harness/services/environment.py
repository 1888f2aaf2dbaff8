"""The variables that an engine starts with."""

import os
from collections.abc import Mapping
from pathlib import Path

from harness.engines.launch import Launch
from harness.files import ENGINE_PATH

# Where temporary files, vLLM's sockets and the workers' evidence go. All are read late, so one warm
# interpreter serves every case.
_SCRATCH_VARIABLES = ("TMPDIR", "VLLM_RPC_BASE_PATH", "NPU_MATRIX_SCRATCH")

# Never inherited: they differ between the processes of a run, or would give all its servers one port.
_DROPPED = ("COLUMNS", "LINES", "VLLM_PORT", "VLLM_API_KEY", *_SCRATCH_VARIABLES)


def engine_environment(inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
    """All but the `scratch_variables`."""
    env = {
        name: value
        for name, value in inherited.items()
        if name not in (*_DROPPED, *launch.unset) and not name.startswith("PYTEST_")
    }
    env.update(launch.env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ENGINE_PATH), env.get("PYTHONPATH")]))
    env["PYTHONUNBUFFERED"] = "1"  # so that the last words of a killed process reach the log
    if "VLLM_PLUGINS" in env:  # a list of the only plugins to load
        env["VLLM_PLUGINS"] = ",".join(filter(None, [env["VLLM_PLUGINS"], "npu_matrix"]))
    return env


def scratch_variables(scratch: Path) -> dict[str, str]:
    return dict.fromkeys(_SCRATCH_VARIABLES, str(scratch))
