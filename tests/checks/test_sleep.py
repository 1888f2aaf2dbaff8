import json
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness
from harness.checks import sleep
from harness.checks.checkpoint import write_changed_copy
from harness.checks.sleep import check_sleep_cycles, check_wake_is_refused
from harness.errors import HarnessError
from harness.services.errors import RequestFailed
from harness.testing import FakeServer, make_case
from harness.testing.server import MATRIX_NAME, MIB


class SleepyServer(FakeServer):
    """Counts its sleeps, and calls ``after_waking`` once its weights are back."""

    def __init__(self, level, by_memory=True, **axes):
        self.sleeps, self.loads = 0, []
        super().__init__(make_case(sleep=level, **axes))
        self.engine.platform.sleep_frees_memory = by_memory
        self.after_waking = lambda: None

    def sleep(self, level):
        self.sleeps += 1
        super().sleep(level)

    def wake_up(self, tags):
        super().wake_up(tags)
        if "weights" in tags:
            self.after_waking()

    def load_weights(self, folder):
        self.loads.append(self.sleeps)
        super().load_weights(folder)

    def damage_weight_in(self, cycle):
        def damage():
            if self.sleeps == cycle:
                self.tensors[MATRIX_NAME] += 1

        self.after_waking = damage


def run_cycles(server):
    workloads, oracle = server.check_fixtures()
    check_sleep_cycles(workloads, oracle)
    return oracle


def test_more_cycles_find_damage_that_comes_late():
    server = SleepyServer(1)
    server.damage_weight_in(6)
    with pytest.raises(AssertionError, match="after sleep cycle 6"):
        check_sleep_cycles(*server.check_fixtures(), more_cycles=4)


@pytest.mark.parametrize("by_memory", [True, False])
@pytest.mark.parametrize(("level", "reloaded_in"), [(1, [3, 4]), (2, [1, 2, 3])])
def test_a_healthy_server_passes(level, reloaded_in, by_memory):
    server = SleepyServer(level, by_memory, parallel="dp2")
    oracle = run_cycles(server)
    assert server.loads[1:] == reloaded_in
    assert not oracle.not_judged
    if by_memory:
        assert oracle.measured["MiB taken by waking the weights, DP rank 1, worker 0"] == 1000


@pytest.mark.parametrize("cycle", [1, 2])
def test_a_weight_damaged_in_a_plain_level_1_cycle_is_named(cycle):
    server = SleepyServer(1)
    server.damage_weight_in(cycle)
    with pytest.raises(AssertionError, match=f"after sleep cycle {cycle} differ.*restored: {MATRIX_NAME}"):
        run_cycles(server)


@pytest.mark.parametrize("cycle", [3, 4])
def test_a_reload_does_not_hide_a_weight_damaged_at_level_1(cycle):
    server = SleepyServer(1)
    server.damage_weight_in(cycle)
    with pytest.raises(AssertionError, match=f"Waking from level 1 damaged the weights.*{MATRIX_NAME}"):
        run_cycles(server)


@pytest.mark.parametrize("cycle", [3, 4])
def test_a_release_that_cannot_reload_says_so_and_still_has_four_cycles(cycle):
    server = SleepyServer(1)
    server.engine.reload_calls = lambda case, weights: []
    assert run_cycles(server).not_judged == ["changed weights: this release cannot reload them"]
    server.logprob_error = lambda step: 0.1 * (server.sleeps == 4 + cycle)
    with pytest.raises(AssertionError, match=f"after sleep cycle {cycle} differ.*suspect a derived copy"):
        run_cycles(server)


def test_a_reload_that_changes_nothing_fails():
    server = SleepyServer(2)
    server.load_weights = lambda folder: FakeServer.load_weights(server, server.model_path)
    with pytest.raises(AssertionError, match=f"with {MATRIX_NAME} negated was loaded, yet logprobs moved"):
        run_cycles(server)


@pytest.mark.parametrize("cycle", [1, 2], ids=["same weights", "changed weights"])
def test_cache_blocks_that_outlive_a_sleep_fail(cycle):
    server = SleepyServer(2)
    server.logprob_error = lambda step: 0.1 * (server.sleeps == cycle and not step.body.get("echo"))
    with pytest.raises(AssertionError, match=f"an answer after sleep cycle {cycle} .* that outlived it"):
        run_cycles(server)


def test_a_fault_that_needs_a_longer_prompt_fails():
    server = SleepyServer(2)
    server.reported_limits["max_num_seqs"] = 64
    server.logprob_error = lambda step: 0.1 * (server.sleeps > 0 and step.position > 100)
    with pytest.raises(AssertionError, match="a longer prompt after the last sleep cycle differ"):
        run_cycles(server)


@pytest.mark.parametrize(
    ("claim", "words"), [(False, "/sleep succeeded, yet"), (True, "Both tags were woken, yet")]
)
def test_is_sleeping_must_follow(claim, words):
    server = SleepyServer(1)
    server.get = lambda path: {"is_sleeping": claim}
    with pytest.raises(AssertionError, match=words):
        run_cycles(server)


def test_every_worker_must_answer():
    server = SleepyServer(1, parallel="tp2")
    server.gather = lambda method: FakeServer.gather(server, method)[:1]
    with pytest.raises(AssertionError, match="Only 1 of 2 workers answered"):
        run_cycles(server)


def test_freeing_the_kv_cache_alone_is_no_sleep():
    server = SleepyServer(1)
    server.memory["weights"] = 0
    with pytest.raises(AssertionError, match="waking them took 0 MiB of device memory, and they hold 1000"):
        run_cycles(server)


def test_weights_that_stay_in_place_are_no_sleep():
    server = SleepyServer(1, by_memory=False)
    server.sleep = lambda level: server.asleep.add("weights")
    with pytest.raises(AssertionError, match="The sleep did nothing on DP rank 0, worker 0"):
        run_cycles(server)


@pytest.mark.parametrize("by_memory", [True, False])
@pytest.mark.parametrize("level", [1, 2])
def test_the_other_level_is_caught(level, by_memory):
    server = SleepyServer(level, by_memory)
    server.sleep = lambda level: FakeServer.sleep(server, 3 - level)
    with pytest.raises(AssertionError, match=f"no level {level} sleep"):
        run_cycles(server)


def test_memory_may_not_grow_with_every_cycle():
    server = SleepyServer(2)
    server.after_waking = lambda: server.memory.update(leak=240 * MIB * server.sleeps)
    with pytest.raises(AssertionError, match=r"grows with every sleep cycle .* \[10240, 10480, 10720\] MiB"):
        run_cycles(server)


class BusyServer(SleepyServer):
    """After each answer, DP rank 1 runs a dummy step between any two calls, until none is left."""

    def __init__(self, steps_after_answer):
        super().__init__(1, parallel="dp2")
        self.steps = self.steps_left = 0
        self.edit_reply = lambda body, choices: setattr(self, "steps_left", steps_after_answer)

    def ask_worker(self, method, dp_rank, rank):
        if dp_rank == 1 and self.steps_left:
            self.steps += 1
            self.steps_left -= 1
        if dp_rank == 1 and method == "npu_matrix_dummy_steps":
            return {"steps": self.steps}
        return super().ask_worker(method, dp_rank, rank)

    def sleep(self, level):
        if self.steps_left:
            raise RuntimeError("The engine died: it slept during a dummy step.")
        super().sleep(level)


def test_a_sleep_waits_until_the_dummy_steps_have_stopped():
    server = BusyServer(32)
    run_cycles(server)
    assert (server.sleeps, server.steps) == (4, 4 * 32)


def test_the_wait_for_dummy_steps_has_a_deadline(monkeypatch):
    monkeypatch.setattr(sleep, "_IDLE_SECONDS", -1)
    with pytest.raises(HarnessError, match="still run dummy steps"):
        run_cycles(BusyServer(32))


@pytest.fixture
def agent(monkeypatch):
    """Return the module whose methods are mixed into vLLM's workers."""
    monkeypatch.syspath_prepend(Path(harness.__file__).with_name("engine"))
    from npu_matrix_engine import weights

    return weights


def test_a_worker_counts_its_dummy_steps(agent):
    worker = agent.WeightMethods()
    worker.execute_dummy_batch = lambda: "ran"
    assert worker.npu_matrix_dummy_steps() == {"steps": 0}
    assert worker.execute_dummy_batch() == "ran"
    assert worker.npu_matrix_dummy_steps() == worker.npu_matrix_dummy_steps() == {"steps": 1}


@pytest.mark.parametrize(
    ("copied", "offloaded"),
    [([1000, 2000, 5000], 300), ([2000], 0), ([], 0)],
    ids=["level 1", "level 2 that keeps what is no parameter", "level 2"],
)
def test_only_parameters_count_as_offloaded(agent, monkeypatch, copied, offloaded):
    allocations = {}
    for start in (5000, 1000, 2000):
        backup = SimpleNamespace(numel=lambda: 800) if start in copied else None
        allocations[start] = SimpleNamespace(cpu_backup_tensor=backup)
    allocator = SimpleNamespace(get_instance=lambda: SimpleNamespace(pointer_to_data=allocations))
    camem = SimpleNamespace(CaMemAllocator=allocator)
    torch = SimpleNamespace(npu=SimpleNamespace(mem_get_info=lambda: (10, 70)))
    monkeypatch.setitem(sys.modules, "vllm_ascend.device_allocator.camem", camem)
    monkeypatch.setitem(sys.modules, "torch", torch)
    # Two parameters share an allocation. Those at 500 and 3000 lie in none.
    parameters = {500: 7, 1000: 100, 1400: 100, 3000: 7, 5000: 100}
    assert agent.ascend.memory(parameters) == {"used": 60, "offloaded": offloaded}


def test_waking_must_be_refused_in_the_guards_words():
    server = SleepyServer(1)
    with pytest.raises(AssertionError, match="woke with NZ weights"):
        check_wake_is_refused(server)

    def refuse(tags):
        raise RequestFailed("/wake_up", 500, "Internal Server Error")

    server.wake_up = refuse
    server.log.write_text("out of memory")
    with pytest.raises(AssertionError, match="not with the guard's 'NZ is on'"):
        check_wake_is_refused(server)
    server.log.write_text("ValueError: NZ is on.")
    check_wake_is_refused(server)


def checkpoint(names, values):
    offsets = ([8 * index, 8 * index + 8] for index in range(len(names)))
    header = json.dumps({name: {"dtype": "F32", "data_offsets": next(offsets)} for name in names}).encode()
    return struct.pack(f"<Q{len(header)}s{len(values)}f", len(header), header, *values)


def test_a_changed_copy_negates_one_matrix_and_leaves_the_original(tmp_path):
    names = ["visual.layers.0.attn.o_proj.weight", "model.layers.0.self_attn.o_proj.weight"]
    (weights := tmp_path / "weights").mkdir()
    (copy := tmp_path / "copy").mkdir()
    with pytest.raises(HarnessError, match="Cannot make changed weights"):
        write_changed_copy(weights, copy)
    (weights / "config.json").write_text("{}")
    (weights / "model.safetensors").write_bytes(checkpoint(names, [1, 2, 3, -4]))

    assert write_changed_copy(weights, copy) == names[1]
    assert (copy / "model.safetensors").read_bytes() == checkpoint(names, [1, 2, -3, 4])
    assert (weights / "model.safetensors").read_bytes() == checkpoint(names, [1, 2, 3, -4])
    assert (copy / "config.json").read_text() == "{}"
