"""A leader and a follower on two loopback addresses, each with an engine that is a shell script."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from harness.cards.leases import Lease
from harness.cli.main import main
from harness.engines.cpu.engine import CpuEngine
from harness.engines.launch import LaunchContext, Node
from harness.errors import HarnessError
from harness.matrix.loading import load_matrices
from harness.planning.planner import Planner
from harness.platforms.cpu import CpuPlatform
from harness.platforms.platform import Options
from harness.services.deployment import MAIN, Deployment
from harness.services.multinode import member as link
from harness.services.multinode.follower import Follower
from harness.services.multinode.leader import GroupStarter, RemoteNode, order_for
from harness.services.multinode.member import Member

NEVER_READY = "echo pid $$; exec sleep 60"


class ScriptEngine(CpuEngine):
    def __init__(self, rank, script, version):
        engine = Path(f"engine{rank}").absolute()
        engine.write_text(f"#!/bin/sh\n{script}\n")
        engine.chmod(0o755)
        options = Options(engine_python=engine, cold=True)
        super().__init__(options, CpuPlatform(options))
        self.version = version

    def describe(self):
        return {"vllm": self.version}

    def prepare(self, progress):
        pass

    def fetch_model(self, case, progress):
        return Path("model")


class Host:
    def __init__(self, port, rank, script=NEVER_READY, version="1", wait=10):
        self.member = Member(2, rank, "127.0.0.2", port, wait)
        self.planner = Planner(load_matrices(None), ScriptEngine(rank, script, version), None)
        self.case = self.planner.case("tiny_qwen-tp2-eager")

    def lead(self):
        with closing(GroupStarter(self.planner.engine, self.member)) as starter:
            Deployment(self.case, Lease((0,), ()), Path.cwd()).start(MAIN, starter, self.case)

    def order(self):
        node = Node(2, 0, "127.0.0.2", (1, 2), "127.0.0.2", "lo")
        site = LaunchContext((0,), 8000, "n", "model", Path("n"), node)
        return order_for(self.case, self.planner.engine, site, first_card=0, rank=1)

    def follow(self):
        Follower(self.member, self.planner, print).follow(self.case, 1)


@pytest.fixture
def background(project):
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def test_a_late_follower_is_named_and_no_engine_starts(project, port):
    with pytest.raises(
        HarnessError, match=rf"node 1 did not join the leader at 127.0.0.2:{port} within 0.1 s"
    ):
        Host(port, 0, wait=0.1).lead()
    assert not Path("server.log").exists()


def test_a_follower_gives_up_on_a_late_leader(project, port):
    with pytest.raises(HarnessError, match=rf"no leader at 127.0.0.2:{port} within 0.1 s"):
        Host(port, 1, wait=0.1).follow()


def test_a_followers_dead_engine_fails_the_start_and_its_log_arrives_without_secrets(
    background, port, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    following = background(Host(port, 1, 'echo "$@" $HF_TOKEN; exit 3').follow)
    with pytest.raises(HarnessError, match="lost node 1, whose engine exited with code 3"):
        Host(port, 0).lead()
    following.result()
    log = Path("node-1.log").read_text()
    assert "--headless" in log
    assert log.rstrip().endswith("***")


def test_hosts_with_different_stacks_do_not_form_a_server(background, port):
    background(Host(port, 1, version="2").follow)
    with pytest.raises(HarnessError, match=r"lost node 1.*its vllm is 2, and the leader's is 1"):
        Host(port, 0).lead()


def test_a_silent_follower_counts_as_dead(background, port, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.6)
    follower = Host(port, 1)
    leading = background(Host(port, 0).lead)
    with follower.member.connect() as frozen:
        frozen.sendall(b'{"rank": 1}\n')
        with pytest.raises(HarnessError, match=r"lost node 1, which has been silent for 0\.6 s"):
            leading.result()


def test_a_follower_stops_its_engine_when_the_leader_goes(background, port):
    leader = Host(port, 0)
    with leader.member.listen() as listener:
        following = background(Host(port, 1).follow)
        with closing(link.Link(listener.accept()[0])) as ours:
            assert ours.receive() == {"rank": 1}
            ours.send(start=leader.order())
            assert "--headless" in ours.receive()["command"]
            engine = int(ours.receive()["log"].split()[1])
    with pytest.raises(HarnessError, match="the leader closed its connection"):
        following.result()
    assert not psutil.pid_exists(engine)


def test_a_rank_outside_the_group_is_refused(project, port):
    leader = Host(port, 0)
    with (
        closing(GroupStarter(leader.planner.engine, leader.member)),
        pytest.raises(HarnessError, match="no free rank 2"),
    ):
        Host(port, 2).follow()


def test_joining_without_the_groups_variables_says_which_to_set(monkeypatch, capsys):
    monkeypatch.delenv("LWS_GROUP_SIZE", raising=False)
    assert main(["nodes", "join", "--case=any"]) == 2
    assert "set LWS_GROUP_SIZE to the number of hosts" in capsys.readouterr().err


def test_a_followers_log_gives_the_cause_of_the_leaders_fault(background, port):
    background(Host(port, 1, "echo 'NotEmulated: npu_swiglu is not emulated'; exit 1").follow)
    with pytest.raises(HarnessError, match="lost node 1") as raised:
        Host(port, 0).lead()
    cause = raised.value.cause
    assert (cause.kind, cause.title, cause.line) == ("configuration", "npu_swiglu is not emulated", None)


def test_stopping_a_nodes_service_ends_its_engine_and_keeps_the_follower(background, port):
    leader = Host(port, 0)
    with leader.member.listen() as listener:
        following = background(Host(port, 1).follow)
        with closing(link.Link(listener.accept()[0])) as ours:
            ours.receive()
            for _ in range(2):
                node = RemoteNode(ours, leader.order())
                while "log" not in ours.receive():
                    pass
                node.stop()
                assert ours.receive()["ended"] == "which stopped its engine"
            ours.send(done=True)
            following.result()
