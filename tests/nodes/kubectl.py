"""A fake kubectl. Its cluster is the folder FAKE_CLUSTER, where each pod is a folder of its own.

FAKE_FAULT may be `unschedulable` (the last pod), `flaky` (the first `get` fails), or `dropped`
(each session ends at once, with code 0).
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

cluster, fault = Path(os.environ["FAKE_CLUSTER"]), os.environ.get("FAKE_FAULT")
group = cluster / "group"
_, namespace, verb, *words = sys.argv[1:]
with (cluster / "calls").open("a") as calls:
    print(namespace, verb, file=calls)


def pods():
    name, size = re.search(
        r'name: "(.*?)".*size: (\d+)', (group / "manifest.yaml").read_text(), re.S
    ).groups()
    return [f"{name}-0", *(f"{name}-0-{rank}" for rank in range(1, int(size)))]


if verb == "create":
    if group.exists():
        sys.exit("Error from server (AlreadyExists): error when creating STDIN")
    group.mkdir()
    (group / "manifest.yaml").write_text(sys.stdin.read())
    for pod in pods():
        (group / pod).mkdir()
elif verb == "get" and words[0] != "pods":
    print("found" if group.exists() else "")
elif verb == "get":
    if fault == "flaky" and (cluster / "calls").read_text().count("get") == 1:
        sys.exit("Unable to connect to the server: EOF")
    items = [{"metadata": {"name": pod}, "status": {"phase": "Running"}} for pod in pods()]
    if fault == "unschedulable":
        items[-1]["status"] = {"phase": "Pending", "conditions": [{"message": "0/3 nodes are available"}]}
    print(json.dumps({"items": items}))
elif verb == "exec":
    pod, command = words[words.index("--") - 1], words[words.index("--") + 1 :]
    if command[0] == "bash":
        # This host's own profile is not the image's.
        command[1:] = ["-c", "mkdir results" if fault == "dropped" else command[2]]
    place = {
        "LWS_GROUP_SIZE": len(pods()),
        "LWS_WORKER_INDEX": pods().index(pod),
        "LWS_LEADER_ADDRESS": "127.0.0.2",
    }
    os.chdir(group / pod)
    os.execvpe(command[0], command, os.environ | {name: str(value) for name, value in place.items()})
elif verb == "cp":
    shutil.copytree(group / words[-2].replace(":", "/"), words[-1], dirs_exist_ok=True)
elif verb == "delete":
    shutil.rmtree(group, ignore_errors=True)
else:
    sys.exit(f"unknown command {verb}")
