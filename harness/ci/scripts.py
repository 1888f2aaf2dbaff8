"""The shell commands that prepare a runner or a pod, and run a shard on it."""

import shlex
from pathlib import Path

import jinja2

from harness.ci.pools import Pool

# Their scripts are not written for `set -e`.
_LOAD_CANN = """\
for settings in /usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh; do
    if [ -f "$settings" ]; then source "$settings" || true; fi
done"""


def environment(pool: Pool) -> str:
    """Return the commands that load CANN and set the pool's variables."""
    lines = []
    if pool.backend == "ascend" and not pool.emulate:
        lines.append(_LOAD_CANN)
    for name, value in pool.env.items():
        lines.append(f"export {name}={shlex.quote(value)}")
    return "\n".join(lines)


def in_own_shell(commands: str) -> str:
    """Return a command that runs these, and stops at the first error. Their `cd` or `exit` stays inside."""
    return shlex.join(["bash", "-eo", "pipefail", "-c", commands])


def render(template: str, **values: object) -> str:
    """Return the text of a template in this folder."""
    text = Path(__file__).parent.joinpath(template).read_text(encoding="utf-8")
    jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    return jinja.from_string(text).render(shell=in_own_shell, **values)
