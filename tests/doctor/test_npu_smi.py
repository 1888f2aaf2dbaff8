import pytest

from harness.errors import HarnessError
from harness.platforms import npu_smi

# A container that was given the host's boards 3 and 5.
TABLE = """\
| 3     910B3   | OK            | 85.0  36   0    / 0          |
| 0             | 0000:C1:00.0  | 0     0 / 0   3100 / 65536   |
| 5     910B3   | {health}      | NA    36   0    / 0          |
| 0             | NA            | 0     0 / 0   {used}/ 65536  |
| NPU     Chip  | Process id    | Process name | Process memory(MB) |
"""
MAPPING = "NPU ID  Chip ID  Chip Logic ID  Chip Name\n3 0 1 Ascend 910B3\n3 1 - Mcu\n5 0 0 Ascend 910B3\n"


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(npu_smi.VISIBLE, raising=False)

    def install(table=TABLE, mapping="", health="OK", used=3100):
        (tmp_path / "info").write_text(table.format(health=health, used=used))
        (tmp_path / "info-m").write_text(mapping)
        (tmp_path / "npu-smi").write_text(f"#!/bin/sh\n/bin/cat {tmp_path}/$1$2\n")
        (tmp_path / "npu-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("sample", "soc", "count", "busy", "last"),
    [
        ("a2-910b4-8dev-busy", "a2", 8, [0, 1, 6, 7], ("npu7-chip0", 30760, 32768)),
        ("fragment-a2-910b4-1-idle", "a2", 3, [], ("npu2-chip0", 3408, 65536)),
        ("a3-16dev-busy", "a3", 16, list(range(8, 16)), ("npu7-chip1", 52358, 65536)),
        ("a3-16dev-idle", "a3", 16, [], ("npu7-chip1", 2879, 65536)),
        ("310p-duo-8dev-idle", "310p", 8, [], ("npu2304-chip1", 1278, 43693)),
        ("a5-950pr-1dev-busy", "a5", 1, [0], ("npu0-chip0", 121576, 131072)),
        ("fragment-a3-smi26-head", "a3", 2, [], ("npu0-chip1", 2874, 65536)),
    ],
)
def test_real_layouts(tool, samples, sample, soc, count, busy, last):
    tool((samples / "npu-smi" / f"{sample}.txt").read_text())
    cards = npu_smi.read_cards()
    assert (npu_smi.read_devices()[0].soc, [card.id for card in cards]) == (soc, list(range(count)))
    assert [card.id for card in cards if card.busy] == busy
    assert (cards[-1].lock_name, cards[-1].used_mb, cards[-1].memory_mb) == last
    assert all(card.healthy for card in cards)


def test_a_small_process_makes_only_its_own_die_busy(tool, samples):
    head, tail, mapping = (
        (samples / "npu-smi" / f"fragment-{name}.txt").read_text()
        for name in ("a3-smi26-head", "a3-smi26-processes", "map-a3")
    )
    tool(head + tail[tail.index("| NPU ") :], mapping)
    assert [card.busy for card in npu_smi.read_cards()] == [True, False]


@pytest.mark.parametrize(("mapping", "boards"), [("", ["npu3", "npu5"]), (MAPPING, ["npu5", "npu3"])])
def test_ids_are_logical_and_lock_names_physical(tool, mapping, boards):
    tool(mapping=mapping)
    assert [(card.id, card.lock_name[:4]) for card in npu_smi.read_cards()] == list(enumerate(boards))


@pytest.mark.parametrize(
    ("name", "soc"),
    [
        ("910B4-1", "a2"),
        ("910B2C", "a2"),
        ("A2G3", "a2"),
        ("Ascend 910B3", "a2"),
        ("Ascend910_9363", "a3"),
        ("310P3vir02", "310p"),
        ("| Ascend950DT", "a5"),
        ("910B", None),
        ("Next (ES) 2.0", None),
        ("", None),
    ],
)
def test_a_device_is_seen_whatever_its_name(tool, name, soc):
    tool(TABLE.replace("910B3", name))
    cards = npu_smi.read_cards()
    assert (npu_smi.read_devices()[0].soc, [card.lock_name for card in cards]) == (
        soc,
        ["npu3-chip0", "npu5-chip0"],
    )


@pytest.mark.parametrize(("used", "busy"), [(6500, False), (20000, True)])
def test_the_driver_may_keep_more_of_a_larger_device(tool, used, busy):
    tool(TABLE.replace("65536", "131072"), used=used)
    assert npu_smi.read_cards()[1].busy == busy


def test_memory_in_use_is_busy_though_no_process_shows(tool):
    tool(used=22283)
    assert [card.busy for card in npu_smi.read_cards()] == [False, True]


@pytest.mark.parametrize(("health", "usable"), [("Warning", True), ("Alarm", False), ("UNKNOWN", False)])
def test_health(tool, health, usable):
    tool(health=health)
    assert npu_smi.read_cards()[1].healthy == usable


def test_inherited_visible_devices(tool, monkeypatch):
    tool()
    monkeypatch.setenv(npu_smi.VISIBLE, " 1,")
    assert [card.id for card in npu_smi.read_cards()] == [1]
    for wrong in ("3,5", "", "all"):
        monkeypatch.setenv(npu_smi.VISIBLE, wrong)
        with pytest.raises(HarnessError, match="the logical ids here are 0,1"):
            npu_smi.read_cards()


def test_a_missing_failing_or_hanging_tool(tool, tmp_path, monkeypatch):
    with pytest.raises(HarnessError, match="npu-smi is not on PATH"):
        npu_smi.read_cards()
    tool("dcmi model initialized failed. ret is -8020")
    with pytest.raises(HarnessError, match=r"lists no device.*-8020"):
        npu_smi.read_cards()
    (tmp_path / "npu-smi").write_text("#!/bin/sh\nexec /bin/sleep 60\n")
    monkeypatch.setattr(npu_smi, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(HarnessError, match="gave no answer"):
        npu_smi.read_cards()
