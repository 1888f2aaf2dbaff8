"""Runs one case on Kubernetes: creates the pods, joins them, fetches the results, and always deletes."""

import io
import json
import shlex
import subprocess
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from harness.ci import scripts
from harness.ci.pools import Cluster, Pool
from harness.errors import HarnessError
from harness.files import SHIPPED
from harness.terminal import Progress

_KIND = "leaderworkersets.leaderworkerset.x-k8s.io"
_CALL_SECONDS = 600
_POLL_SECONDS = 5
_RESULTS = "results"  # in each pod
_EXIT_CODE = "exit-code"
_MAX_FOLDER_BYTES = 500_000_000
GRACE_SECONDS = 90.0
WAIT_SECONDS = 1800  # for the pods, by default
# Besides that wait: creating the pods, copying to and from them, and deleting them.
SECONDS_BESIDES_THE_CASE = WAIT_SECONDS + GRACE_SECONDS + 8 * _CALL_SECONDS
# What a build needs to know its commit, and the record to show it.
_GIT_FILES = (".git", ".gitattributes", ".gitignore", ".gitmodules")


class GroupKept(HarnessError):
    """The group must not be deleted now: it is another run's, or has logs that were not fetched."""


def manifest(name: str, pool: Pool, cluster: Cluster, hosts: int) -> str:
    env = [{"name": variable, "value": value} for variable, value in cluster.env.items()]
    values = {"name": name, "pool": pool, "cluster": cluster, "hosts": hosts, "env": env}
    return scripts.render("leaderworkerset.yaml.j2", **values)


def pod_setup(pool: Pool, cluster: Cluster, requirements: Path | None) -> str:
    """Return the commands that give a pod the pool's variables, the harness and the engine."""
    lines = [scripts.environment(pool), scripts.in_own_shell(pool.setup or ":")]
    if cluster.setup:
        lines.append(cluster.setup)
    else:
        wanted = shlex.join(_pip_arguments(requirements))
        # Apart from the image's pinned stack, and last on PATH so that the image's programs stay first.
        lines += ["python3 -m venv .harness", f".harness/bin/pip install {wanted}"]
        lines.append('PATH="$PATH:$PWD/.harness/bin"')
    lines.append(scripts.in_own_shell(pool.install or ":"))
    return "\n".join(lines)


def _pip_arguments(requirements: Path | None) -> list[str]:
    if requirements:
        return ["-r", str(requirements)]
    if Path.cwd() == SHIPPED.resolve():  # a checkout of the harness
        return ["."]
    raise HarnessError(
        "the pods need npu-matrix. Give --requirements a file that tells pip where it is, "
        "or give the cluster a `setup`."
    )


@dataclass(frozen=True)
class Pods:
    name: str
    namespace: str

    def pod(self, rank: int) -> str:
        return f"{self.name}-0-{rank}" if rank else f"{self.name}-0"

    def create(self, manifest: str) -> None:
        try:
            self._call("create", "-f", "-", data=manifest.encode())
        except HarnessError as error:
            if "AlreadyExists" not in str(error):
                raise
            hint = "Choose another --name, or remove it with `npu-matrix nodes delete`."
            raise GroupKept(f"{self.namespace} already has a group named {self.name}. {hint}") from None

    def wait_until_running(self, hosts: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while late := self._not_running(hosts):
            if (left := deadline - time.monotonic()) <= 0:
                raise HarnessError(f"not every pod was running within {seconds:g} s: {'; '.join(late)}")
            time.sleep(min(left, _POLL_SECONDS))

    def unpack(self, rank: int, archive: bytes) -> None:
        self._call("exec", "-i", self.pod(rank), "--", "tar", "--no-same-owner", "-xf", "-", data=archive)

    def start(self, rank: int, script: str, output: IO[bytes] | None) -> "subprocess.Popen[bytes]":
        # A login shell, which is what loads CANN's environment in the Ascend images.
        command = self._command("exec", self.pod(rank), "--", "bash", "-lc", script)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def fetch_results(self, into: Path) -> None:
        self._call("cp", "--retries=3", f"{self.pod(0)}:{_RESULTS}", str(into.absolute()))

    def rescue_results(self, into: Path, progress: Progress) -> None:
        """Fetch what a run that did not end has written. A failure must not keep the pods alive."""
        try:
            self.fetch_results(into)
        except HarnessError as error:
            progress(f"the logs of {self.name} could not be fetched: {error}")

    def exists(self) -> bool:
        return bool(self._call("get", _KIND, self.name, "--ignore-not-found", "-o", "name").strip())

    def delete(self) -> None:
        """Returns when the pods are gone, and their cards free."""
        self._call("delete", _KIND, self.name, "--ignore-not-found", "--cascade=foreground")

    def _not_running(self, hosts: int) -> list[str]:
        label = f"leaderworkerset.sigs.k8s.io/name={self.name}"
        try:
            found = self._call("get", "pods", "-l", label, "-o", "json")
        except HarnessError as error:  # the API server may answer the next time
            return [str(error)]
        statuses = {pod["metadata"]["name"]: pod["status"] for pod in json.loads(found)["items"]}
        return [
            f"{pod} {_why_waiting(statuses[pod]) if pod in statuses else 'was not created'}"
            for pod in map(self.pod, range(hosts))
            if statuses.get(pod, {}).get("phase") != "Running"
        ]

    def _command(self, *words: str) -> list[str]:
        return ["kubectl", "--namespace", self.namespace, *words]

    def _call(self, *words: str, data: bytes = b"") -> bytes:
        try:
            done = subprocess.run(
                self._command(*words), input=data, capture_output=True, timeout=_CALL_SECONDS
            )
        except FileNotFoundError:
            raise HarnessError("kubectl is not on PATH.") from None
        except subprocess.TimeoutExpired:
            raise HarnessError(f"kubectl {words[0]} did not finish within {_CALL_SECONDS} s.") from None
        if done.returncode:
            raise HarnessError(f"kubectl {words[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout


def _why_waiting(status: dict[str, Any]) -> str:
    """The container's reason, such as an image that cannot be pulled, or else the scheduler's."""
    waiting = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", [])]
    said = (each.get("message") or each.get("reason") for each in waiting + status.get("conditions", []))
    return f"is {status.get('phase')} ({next(filter(None, said), 'no reason given')})"


@dataclass(frozen=True)
class ClusterJob:
    manifest: str
    hosts: int
    setup: str
    with_git: bool  # the pods build the working folder
    join_arguments: Sequence[str]
    results: Path
    wait_seconds: float  # for the pods
    timeout_seconds: float  # for the case, once they run


def run_job(job: ClusterJob, pods: Pods, progress: Progress) -> int:
    """The exit code of the leader's pytest."""
    if job.results.is_file() or any(job.results.glob("*")):
        raise HarnessError(f"{job.results} already holds something. Choose another --results.")
    archive = _pack_working_folder(job.with_git)
    with _created(pods, job.manifest, progress):
        progress(f"waiting for the {job.hosts} pods of {pods.name}")
        pods.wait_until_running(job.hosts, job.wait_seconds)
        for rank in range(job.hosts):
            pods.unpack(rank, archive)
        job.results.mkdir(parents=True, exist_ok=True)
        try:
            why_ended = _join(job, pods)
        except KeyboardInterrupt:
            _rescue_after_cancel(pods, job.results, progress)
            raise
        pods.fetch_results(job.results)
    if not (job.results / _EXIT_CODE).is_file():
        raise HarnessError(f"there is no verdict: {why_ended}. The logs are in {job.results}.")
    return int((job.results / _EXIT_CODE).read_text())


def _rescue_after_cancel(pods: Pods, results: Path, progress: Progress) -> None:
    progress(f"fetching the logs of {pods.name} before it is deleted")
    try:
        pods.rescue_results(results, progress)
    except KeyboardInterrupt:  # a CI runner sends its second signal within seconds
        raise GroupKept(
            f"{pods.name} still holds its hosts and its logs. "
            f"Run `npu-matrix nodes delete` with its pool, --name {pods.name} and --results {results}."
        ) from None


@contextmanager
def _created(pods: Pods, manifest: str, progress: Progress) -> Iterator[None]:
    try:
        pods.create(manifest)
        yield
    except GroupKept:
        raise
    except BaseException:
        try:
            pods.delete()
        except HarnessError as error:  # must not hide the first one
            progress(f"{pods.name} may still hold its hosts: {error}")
        raise
    pods.delete()


def _join(job: ClusterJob, pods: Pods) -> str:
    """Runs the case in every pod. Returns what to say if that leaves no verdict."""
    join = shlex.join(["npu-matrix", "nodes", "join", *job.join_arguments, "--results", _RESULTS])
    # The exit code travels in a file: kubectl's own does not tell a verdict from a dropped connection.
    script = f"set -e; mkdir {_RESULTS}\n{job.setup}\nset +e; {join}\n"
    script += f"code=$?; echo $code > {_RESULTS}/{_EXIT_CODE}; exit $code"
    with ExitStack() as stack:
        sessions = []
        for rank in range(job.hosts):
            output = stack.enter_context((job.results / f"pod-{rank}.log").open("wb")) if rank else None
            sessions.append(stack.enter_context(pods.start(rank, script, output)))
            stack.callback(sessions[-1].kill)
        return _wait(sessions, job.timeout_seconds)


def _wait(sessions: Sequence["subprocess.Popen[bytes]"], seconds: float) -> str:
    """A follower that fails before it joins would keep the leader, and every card, waiting for it."""
    deadline = time.monotonic() + seconds
    while not (failed := [rank for rank, session in enumerate(sessions) if rank and session.poll()]):
        if sessions[0].poll() is not None:
            break
        if time.monotonic() > deadline:
            return f"the case did not end within {seconds:g} s"
        time.sleep(0.05)
    # The others have a moment to notice, and to finish their records.
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline and any(session.poll() is None for session in sessions):
        time.sleep(0.05)
    if failed:
        return f"node {failed[0]} exited with code {sessions[failed[0]].returncode} (see pod-{failed[0]}.log)"
    return "the leader's setup failed, or the connection to it was lost"


def _pack_working_folder(with_git: bool) -> bytes:
    """Without earlier results, or hidden files, which is where credentials and environments live."""
    archive = io.BytesIO()

    def wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = Path(entry.name)
        if entry.name == _RESULTS or (".git" in path.parts and path.name in ("config", "FETCH_HEAD", "logs")):
            return None  # those of git may hold a token
        if path.name.startswith(".") and not (with_git and path.name in _GIT_FILES):
            return None
        if archive.tell() + entry.size > _MAX_FOLDER_BYTES:
            limit = f"{_MAX_FOLDER_BYTES // 1_000_000} MB"
            raise HarnessError(f"{Path.cwd()} is copied to each pod, and passes {limit} at {entry.name}.")
        return entry

    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in Path().iterdir():
            tar.add(path, filter=wanted)
    return archive.getvalue()
