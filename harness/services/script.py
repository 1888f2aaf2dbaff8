"""A shell script that starts a case's servers without the harness."""

import os
import shlex
from dataclasses import replace

from harness.engines.engine import Engine
from harness.engines.launch import Launch, LaunchContext
from harness.engines.pair import example_launches
from harness.matrix.case import Case
from harness.secrets import redact, redact_argv
from harness.services.starter import command_of, engine_environment, scratch_variables
from harness.terminal import Progress, printable

_SCRATCH = "$scratch"


def launch_script(engine: Engine, case: Case, progress: Progress) -> str:
    """Return the script. It takes the first cards with no lease, and holds no secret."""
    example = replace(LaunchContext.example(case), model_path=str(engine.fetch_model(case, progress)))
    launches = example_launches(engine, case, example)
    lines = [f"# {case.id}, on the first {case.cards} card(s). It takes no lease."]
    for name, launch in launches.items():
        if len(launches) > 1:
            lines.append(f"# {name}")
        lines += ["(", "scratch=$(mktemp -d)", f'cd "{_SCRATCH}" || exit']
        lines += _start(engine, case, launch, example)
        lines.append(") &" if len(launches) > 1 else ")")
    if len(launches) > 1:
        lines += [
            "# Put a proxy in front of these servers. `npu-matrix serve` has one.",
            "wait",
        ]
    return printable("\n".join(lines))


def _start(engine: Engine, case: Case, launch: Launch, context: LaunchContext) -> list[str]:
    def quote(word: str) -> str:
        """Quote all but the scratch folder, which is known only when the script runs."""
        parts = word.split(str(context.scratch))
        return f'"{_SCRATCH}"'.join(shlex.quote(part) if part else "" for part in parts) or "''"

    inherited = {name: os.environ[name] for name in ("PYTHONPATH", "VLLM_PLUGINS") if name in os.environ}
    env = scratch_variables(context.scratch) | engine_environment(inherited, launch)
    lines = [f"unset {shlex.quote(name)}" for name in launch.unset if name not in env]
    for name, shown in redact(env).items():
        if shown == env[name]:
            lines.append(f"export {shlex.quote(name)}={quote(shown)}")
        else:
            lines.append(f"# Export {name!r} yourself: it holds a secret.")
    command = redact_argv(command_of(engine, case, launch), env)
    text = "exec"
    for word in command:
        text += " \\\n  " if word.startswith("--") else " "
        text += quote(word)
    return [*lines, text]
