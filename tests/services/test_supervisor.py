"""A server that does its best to leave something behind."""

import fcntl
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from harness.services.process import collect_stacks
from harness.services.tree import ProcessSpec, ProcessTree, new_supervisor
from tests.services.processes import alive, wait_for

TOKEN = "hf_not_for_logs"

STUBBORN = """
import faulthandler, mmap, os, signal, sys, time

def stuck_in_a_kernel():
    time.sleep(60)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
faulthandler.register(signal.SIGURG)
segment = os.open(sys.argv[1], os.O_CREAT | os.O_RDWR)
os.ftruncate(segment, 1)
mapping = mmap.mmap(segment, 1)
open("socket", "w").close()
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    print("up with", os.environ["HF_TOKEN"], flush=True)
stuck_in_a_kernel()
"""


class Launched:
    def __init__(self, folder):
        self.segment = Path("/dev/shm", f"psm_{uuid.uuid4().hex}")
        self.log, self.scratch, self.lock = folder / "log", folder / "scratch", folder / "card"
        self.log.touch()
        command = [sys.executable, "-S", "-c", STUBBORN, str(self.segment)]
        self.spec = ProcessSpec(command, {"HF_TOKEN": TOKEN}, str(self.log), str(self.scratch), grace=0.05)

    def start(self):
        with self.lock.open("w") as lease:
            fcntl.flock(lease, fcntl.LOCK_EX)
            self.tree = ProcessTree(new_supervisor(), self.spec, [lease.fileno()])
        self.note(self.tree.pid)
        return self

    def note(self, pid):
        wait_for(lambda: "up" in self.log.read_text())
        self.server = psutil.Process(pid)
        self.inner, self.outer = self.server.parents()[:2]
        self.processes = [self.outer, *self.outer.children(recursive=True)]

    def is_leased(self):
        with self.lock.open("w") as lease:
            try:
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def assert_nothing_is_left(self):
        wait_for(lambda: not alive(self.processes))
        assert not self.scratch.exists()
        assert not self.segment.exists()
        assert not self.is_leased()


@pytest.fixture
def launched(tmp_path):
    launched = Launched(tmp_path).start()
    yield launched
    launched.tree.stop()


def test_stop_takes_everything_down_and_only_then_frees_the_cards(launched):
    assert launched.is_leased()
    assert (launched.scratch / "socket").exists()
    assert launched.tree.stop()
    assert not alive(launched.processes[2:])
    launched.assert_nothing_is_left()


@pytest.mark.parametrize("victim", ["server", "inner", "outer"])
def test_one_kill_takes_all_the_rest_along(launched, victim):
    getattr(launched, victim).kill()
    assert launched.tree.ended.wait(20)
    launched.assert_nothing_is_left()
    expected = "was killed by signal 9" if victim == "server" else "lost its supervisor"
    assert launched.tree.how_it_ended() == expected


def test_a_killed_harness_leaves_nothing(tmp_path):
    launched = Launched(tmp_path)
    program = (
        "from harness.services.tree import *\n"
        f"tree = ProcessTree(new_supervisor(), {launched.spec!r}, [])\n"
        "print(tree.pid, flush=True); tree.ended.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as harness:
        launched.note(int(harness.stdout.readline()))
        harness.kill()
    launched.assert_nothing_is_left()
    assert launched.log.read_text() == "up with ***\n"


def test_shared_memory_of_others_stays(launched):
    foreign = Path("/dev/shm", f"psm_{uuid.uuid4().hex}")
    foreign.touch()
    launched.tree.stop()
    assert foreign.exists()
    foreign.unlink()


def test_stacks_are_had_even_from_a_stopped_process(launched):
    os.kill(launched.server.pid, signal.SIGSTOP)
    stacks = collect_stacks([launched.server], launched.log)
    assert f"pid {launched.server.pid}" in stacks
    assert "stuck_in_a_kernel" in stacks


def run_script(folder, script, *arguments):
    (folder / "log").open("a").close()
    command = [sys.executable, "-S", "-c", f"import os, time\n{script}", *arguments]
    order = ProcessSpec(command, {"HF_TOKEN": TOKEN}, str(folder / "log"), str(folder / "scratch"), grace=0)
    return ProcessTree(new_supervisor(), order, [])


def test_the_last_words_of_a_killed_server_are_in_the_log_when_it_ends(tmp_path):
    script = """
for piece in b"key sk-123456, hf_not_", b"for_logs at http://me:p@", b"ss@hub, no line feed":
    os.write(2, piece)
    time.sleep(0.02)
os.kill(os.getpid(), 9)
"""
    tree = run_script(tmp_path, script, "--api-key", "sk-123456")
    assert tree.ended.wait(20)
    assert (tmp_path / "log").read_text() == "key ***, *** at http://***@hub, no line feed"
    assert tree.stop()


def test_stopping_keeps_an_unfinished_line(tmp_path):
    tree = run_script(tmp_path, "os.write(1, b'one\\ntwo'); time.sleep(60)")
    wait_for((tmp_path / "log").read_text)
    assert tree.stop()
    assert (tmp_path / "log").read_text() == "one\ntwo"


def test_an_endless_line_is_scrubbed_as_it_comes(tmp_path):
    script = "for _ in range(3000): os.write(1, b'hf_not_for_logs a://me:pw@b ' * 7)\nopen('done', 'w')"
    tree = run_script(tmp_path, script + "\ntime.sleep(60)")
    expected = b"*** a://***@b " * 21_000
    wait_for(lambda: (tmp_path / "log").stat().st_size > len(expected) - 70_000)
    wait_for((tmp_path / "scratch/done").exists)
    assert tree.stop()
    assert (tmp_path / "log").read_bytes() == expected


def test_a_full_disk_does_not_block_the_server(tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    tree = run_script(tmp_path, "print('.' * 3_000_000)")
    assert tree.ended.wait(20)
    assert tree.how_it_ended() == "exited with code 0"
    assert tree.stop()
