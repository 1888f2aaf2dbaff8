"""`npu-matrix nodes run` against a fake kubectl. The pods' own `npu-matrix` is a shell script here."""

import io
import os
import signal
import tarfile
from pathlib import Path

import pytest

from harness.ci import kubernetes as driver
from harness.cli.main import main
from harness.files import write_atomically
from tests.ci.actions import commit_all

POOL = ("--pools=pools.yaml", "--pool=lab", "--name=trial")


@pytest.fixture
def run(cluster, capsys):
    def run(*words, in_pods="true"):
        cluster.add_program("npu-matrix", in_pods)
        code = main(["nodes", "run", *POOL, "--case=tiny_qwen-tp2-eager", *words])
        return code, capsys.readouterr().err

    return run


def test_the_verdict_and_results_are_the_leaders_and_the_pods_are_deleted(run, cluster):
    Path(".env").write_text("TOKEN=secret")
    in_pods = 'echo "$@" > results/words; ls -A > results/files; echo "node $LWS_WORKER_INDEX"; exit 1'
    code, _ = run("--tier=weekly", "--matrix=matrices", in_pods=in_pods)
    results = Path("results/trial")
    assert code == 1
    assert "--cards=1 --case=tiny_qwen-tp2-eager" in (results / "words").read_text()
    assert "--tier=weekly --matrix=matrices --results results" in (results / "words").read_text()
    assert (results / "files").read_text().split() == ["matrices", "pools.yaml", "results"]
    assert (results / "pod-1.log").read_text() == "node 1\n"
    assert (cluster.calls[0], cluster.calls[-1], cluster.has_group) == ("tests create", "tests delete", False)


@pytest.mark.parametrize(
    ("fault", "setup", "words", "message"),
    [
        ("unschedulable", "true", ["--wait=1"], "trial-0-1 is Pending (0/3 nodes are available)"),
        ("dropped", "true", [], "there is no verdict: the leader's setup failed, or the connection"),
        ("", "[ $LWS_WORKER_INDEX = 0 ] || exit 7; exec sleep 30", [], "node 1 exited with code 7"),
        ("", "exec sleep 30", ["--timeout=1"], "the case did not end within 1 s"),
    ],
)
def test_a_fault_is_an_error_and_the_pods_are_deleted(
    run, cluster, monkeypatch, fault, setup, words, message
):
    monkeypatch.setenv("FAKE_FAULT", fault)
    monkeypatch.setattr(driver, "GRACE_SECONDS", 0.1)
    cluster.set_up_with(setup)
    code, said = run(*words)
    assert (code, cluster.has_group) == (2, False)
    assert message in said


def test_a_cancelled_job_keeps_its_logs_and_deletes_its_pods(run, cluster):
    cancel = f"touch results/log; kill -{signal.SIGTERM.value} {os.getpid()}"
    cluster.set_up_with(f"if [ $LWS_WORKER_INDEX = 0 ]; then {cancel}; fi; exec sleep 30")
    assert (run()[0], cluster.has_group) == (130, False)
    assert Path("results/trial/log").exists()


def test_the_logs_of_a_job_that_was_killed_are_fetched_as_its_pods_are_deleted(cluster):
    write_atomically(cluster.folder / "group/trial-0/results/log", "")
    assert (main(["nodes", "delete", *POOL, "--results=rescued"]), cluster.has_group) == (0, False)
    assert Path("rescued/log").exists()


def test_one_failed_call_does_not_end_the_wait_for_the_pods(run, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "flaky")
    monkeypatch.setattr(driver, "_POLL_SECONDS", 0)
    assert run()[0] == 0


def test_the_pods_never_install_the_callers_repository_for_the_harness(run, cluster):
    cluster.set_up_with("")
    assert "the pods need npu-matrix. Give --requirements" in run()[1]


def test_each_pod_has_the_pools_variables_and_runs_its_setup_and_install(run):
    steps = (
        "env: {A: a b}\n    setup: echo $A > results/steps\n    install: echo built >> results/steps\n    "
    )
    pools = Path("pools.yaml").read_text().replace("backend: cpu", f"{steps}soc: a2\n    release: 0.23.0")
    Path("pools.yaml").write_text(pools)
    Path("matrices/wide.yaml").write_text("backend: ascend\naxes: {model: qwen3-0.6b, parallel: tp2}")
    assert run("--case=qwen3_0_6b-tp2")[0] == 0
    assert Path("results/trial/steps").read_text() == "a b\nbuilt\n"


def test_pods_that_build_the_checkout_get_its_commit_and_no_token(project):
    commit_all()
    Path(".git-credentials").touch()
    with tarfile.open(fileobj=io.BytesIO(driver._pack_working_folder(with_git=True))) as archive:
        names = archive.getnames()
    assert ".git/HEAD" in names
    assert not {".git/config", ".git-credentials"} & set(names)


def test_another_runs_group_is_left_alone_until_deleted_by_name(run, cluster):
    (cluster.folder / "group").mkdir()
    assert "already has a group named trial" in run()[1]
    assert cluster.has_group
    assert (main(["nodes", "delete", *POOL]), cluster.has_group) == (0, False)


def test_earlier_results_are_not_overwritten(run, cluster):
    assert "already holds something" in run("--results=matrices")[1]
    assert not (cluster.folder / "calls").exists()
