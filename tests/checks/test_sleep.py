import json
import struct

import pytest

from harness.checks.checkpoint import write_changed_copy
from harness.checks.sleep import Sleeper, check_wake_is_refused
from harness.errors import HarnessError
from harness.services.errors import RequestFailed
from tests.checks.toy import MIB, ToyServer


def three_cycles(server):
    sleeper = Sleeper(server, measured := {})
    for _ in range(3):
        sleeper.cycle(None)
    sleeper.require_no_creep()
    return measured


@pytest.mark.parametrize("level", [1, 2])
def test_memory_proves_a_sleep(level):
    assert (
        three_cycles(ToyServer(sleep=level))["MiB taken by waking the weights, DP rank 0, worker 0"] == 1000
    )


def test_freeing_the_kv_cache_alone_is_no_sleep():
    server = ToyServer(sleep=1)
    server.memory["weights"] = 0
    with pytest.raises(AssertionError, match="waking them took 0 MiB of device memory, and they hold 1000"):
        three_cycles(server)


@pytest.mark.parametrize("level", [1, 2])
def test_the_other_level_is_caught(level):
    server = ToyServer(sleep=level)
    server.offloads = not server.offloads
    with pytest.raises(AssertionError, match=f"no level {level} sleep"):
        three_cycles(server)


def test_memory_may_not_creep():
    server = ToyServer(sleep=1)
    server.leak = 240 * MIB
    with pytest.raises(AssertionError, match=r"grows with every sleep cycle .* \[11240, 11480, 11720\] MiB"):
        three_cycles(server)


def test_waking_must_be_refused_in_the_guards_words(tmp_path):
    server = ToyServer(sleep=1)
    with pytest.raises(AssertionError, match="woke with NZ weights"):
        check_wake_is_refused(server)

    def refuse(path):
        if path == "/wake_up":
            raise RequestFailed(path, 500, "Internal Server Error")

    server.post, server.log = refuse, tmp_path / "server.log"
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
