import csv
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.diagnose.triage import triage

# Written by vLLM 0.32 on the CPU. Paths, long lines and the list of routes are shortened.
LOGS = Path(__file__).parent / "logs"

PORT = "OSError: [Errno 98] Address already in use"
CRASH = "RuntimeError: ACL stream synchronize failed, error code:507035"
TIMEOUT = "EI0002: The wait execution of the Notify register times out."
OOM = (
    "RuntimeError: NPU out of memory. Tried to allocate 1 GiB (NPU 0; 60.96 GiB total capacity; "
    "{0} GiB already allocated; {0} GiB current active; {1} free; {0} GiB reserved in total by PyTorch)"
)
WORKER = "(Worker_TP1 pid=7) ERROR 01-02 03:04:05 [multiproc_executor.py:1] "
TORCHCODEC = [
    "RuntimeError: Could not load libtorchcodec. Likely causes:",
    "[start of libtorchcodec loading traceback]",
    "OSError: libavutil.so.60: cannot open shared object file: No such file or directory",
    "OSError: libtorchcodec_core4.so: undefined symbol: a",
    "[end of libtorchcodec loading traceback].",
]
FREE = "ValueError: Free memory on device ({}/60.96 GiB) on startup is less than desired GPU memory"


@pytest.fixture
def cause_in(tmp_path):
    def read(*lines):
        (tmp_path / "server.log").write_text("\n".join(lines), encoding="utf-8")
        return triage(tmp_path / "server.log")

    return read


@pytest.mark.parametrize("folder", ["logs", "more-logs"])
def test_public_ascend_logs_get_their_class_and_line(samples, capsys, folder):
    index = list(csv.DictReader((samples / folder / "INDEX.tsv").read_text().splitlines(), delimiter="\t"))
    assert index
    for row in index:
        assert main(["triage", str(samples / folder / row["file"]), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (found["class"], found["line"]) == (row["class"], int(row["cause_line"])), row["file"]
        assert found["remedy"]


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("bad-flag", "configuration", "unrecognized arguments: --no-such-flag"),
        ("tp-heads", "configuration", "must be divisible by tensor parallel size"),
        ("missing-model", "configuration", "Cannot find an appropriate cached snapshot"),
        ("bad-path", "configuration", "/models/no/such/folder'. Use"),
        ("port-in-use", "infrastructure", "Errno 98"),
        ("kv-too-big", "configuration", "less than requested memory for kv (1024.0 GiB)"),
        ("worker-killed", "undetermined", "VllmWorker-1 died unexpectedly (exit code: -9)"),
        ("worker-stopped", "undetermined", "RPC call to execute_model timed out"),
        ("term-in-flight", "undetermined", "API server: shutdown triggered"),
    ],
)
def test_real_failures_get_their_class_and_line(name, kind, words):
    log = LOGS / f"{name}.txt"
    lines = log.read_text(encoding="utf-8").split("\n")
    cause = triage(log)
    assert (cause.kind, cause.line) == (kind, next(n for n, line in enumerate(lines, 1) if words in line))
    assert cause.text == lines[cause.line - 1]
    assert cause.text in cause.context


def test_a_log_without_an_error_blames_no_line_and_shows_its_end():
    cause = triage(LOGS / "api-killed.txt")
    assert (cause.kind, cause.line, cause.title) == ("undetermined", None, "The log shows no error")
    assert cause.context[-1] == (LOGS / "api-killed.txt").read_text(encoding="utf-8").splitlines()[-1]


@pytest.mark.parametrize(
    ("lines", "kind", "line"),
    [
        pytest.param([TIMEOUT, PORT], "product", 1, id="a timeout is never retried"),
        pytest.param([CRASH, PORT], "product", 1, id="nor is a crash"),
        pytest.param(["KeyError: 'w2'", PORT], "product", 1, id="nor is a bug"),
        pytest.param(["RuntimeError: odd", *["."] * 99, PORT], "undetermined", 1, id="nor an earlier error"),
        pytest.param([PORT, "EI0006: Getting socket times out"], "infrastructure", 1, id="a clash first"),
        pytest.param(["[rank0]: AssertionError", TIMEOUT], "product", 1, id="the rank that fell first"),
        pytest.param([TIMEOUT, "BrokenPipeError: [Errno 32]"], "product", 1, id="not the teardown"),
        pytest.param(["INFO 01-02 03:04:05 prompt: 'EADDRINUSE'", CRASH], "product", 2, id="not a prompt"),
        pytest.param(
            ["WARNING 01-02 03:04:05 [a.py:1] KeyError: 1", PORT], "infrastructure", 2, id="recovered"
        ),
        pytest.param(["(Worker pid=507033) loading"], "undetermined", None, id="a pid is no code"),
        pytest.param([OOM.format(10.1, "9 MiB")], "infrastructure", 1, id="others fill the card"),
        pytest.param([OOM.format(10.1, "50 GiB")], "configuration", 1, id="one huge allocation"),
        pytest.param([FREE.format(60.5)], "configuration", 1, id="an idle card"),
        pytest.param(["\ufeff\x1b[31m.\r", f"\x1b[0m{PORT}\r", ""], "infrastructure", 2, id="colour, CRLF"),
        pytest.param([], "undetermined", None, id="empty"),
        pytest.param(
            ["RuntimeError: the current working operator name is A."], "product", 1, id="an operator"
        ),
        pytest.param(["torch._dynamo.exc.Unsupported: a call"], "product", 1, id="torch.compile"),
        pytest.param(["libascend_hal.so: cannot open it"], "configuration", 1, id="no driver"),
        pytest.param(["error code is 500001", "GEInitialize failed."], "configuration", 2, id="no compiler"),
        pytest.param(["AssertionError: local_world_size (4) is over"], "configuration", 1, id="few devices"),
        pytest.param([f"{WORKER}RuntimeError: sizes differ"], "product", 1, id="any exception in a worker"),
        pytest.param([f"{WORKER}RuntimeError: odd", PORT], "infrastructure", 2, id="unless it is explained"),
        pytest.param([f"{WORKER}ValueError: x is not supported"], "configuration", 1, id="or a refusal"),
        pytest.param(["RuntimeError: call failed, error code is 507899"], "product", 1, id="any CANN code"),
        pytest.param(["EZ3002: [PID: 7] 2027-01-02 no such kernel"], "product", 1, id="any CANN message"),
        pytest.param(["failed, runtime result = 207999"], "configuration", 1, id="a CANN resource"),
        pytest.param(
            ["error code is 500002", "Worker proc W died unexpectedly"], "product", 1, id="and a death"
        ),
        pytest.param(["[ERROR] (PID:7, Device:0) ERR99999 UNKNOWN"], "undetermined", None, id="no CANN code"),
        pytest.param([f"{WORKER}ImportError: cannot import name 'a'"], "configuration", 1, id="a mismatch"),
        pytest.param(["ModuleNotFoundError: No module named 'acl'"], "configuration", 1, id="a missing part"),
        pytest.param(["RuntimeError: aclnnA not in libopapi.so"], "configuration", 1, id="an old CANN"),
        pytest.param(["in _register_atb_extensions", "OSError: no"], "configuration", 2, id="no NNAL"),
        pytest.param(["Failed to load plugin a", "AttributeError: b"], "configuration", 2, id="a bad plugin"),
        pytest.param([*TORCHCODEC, f"{WORKER}RuntimeError: odd"], "product", 6, id="not an optional import"),
        pytest.param(
            ["ValueError: Out of range float values are not JSON compliant"], "product", 1, id="NaN"
        ),
    ],
)
def test_which_line_decides(cause_in, lines, kind, line):
    cause = cause_in(*lines)
    assert (cause.kind, cause.line) == (kind, line)


def test_unknown_exceptions_share_a_title_only_if_they_are_the_same(cause_in):
    titles = [
        cause_in(f"(Worker pid=1) RuntimeError: {words}").title for words in ("size 3", "size 48", "no")
    ]
    assert titles[0] == titles[1] != titles[2]


def test_secrets_are_hidden(cause_in, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    assert "hf_abcdefgh" not in cause_in("with hf_abcdefgh", "ValueError: hf_abcdefgh").model_dump_json()


def test_memory_does_not_grow_with_the_log_or_its_longest_line(tmp_path):
    log = tmp_path / "server.log"
    log.write_bytes(b"x" * 6_000_000 + (b"\n" + b"fine " * 40) * 20_000 + b"\n" + PORT.encode())
    tracemalloc.start()
    cause = triage(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause.line == 20_002
    assert peak < 2_000_000


def test_a_missing_log_is_a_plain_error(tmp_path, capsys):
    assert main(["triage", str(tmp_path / "none.log")]) == 2
    assert "none.log cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("torch_npu.NotEmulated: npu_swiglu is not emulated", "npu_swiglu"),
        (f"{WORKER}NotEmulated: graph task update is not emulated", "graph task update"),
        ("Dynamo failed to run FX node: got NotEmulated('npu::rope is not emulated')", "npu::rope"),
        ("RuntimeError: Worker failed with error 'atb.mla is not emulated', please check", "atb.mla"),
        ("WARNING 01-02 03:04:05 [a.py:1] NotEmulated: npu_swiglu is not emulated", "npu_swiglu"),
    ],
)
def test_a_kernel_that_is_not_emulated_wins_over_every_other_cause(cause_in, line, name):
    cause = cause_in(PORT, CRASH, '    raise NotEmulated(f"{name} is not emulated")', line)
    assert (cause.kind, cause.title, cause.line) == ("configuration", f"{name} is not emulated", 4)


def test_an_unknown_cann_code_is_in_the_title(cause_in):
    assert cause_in("RuntimeError: a failed, error code is 507899").title == "A CANN call failed with 507899"


@pytest.mark.parametrize(
    "saved",
    [str.encode, lambda text: gzip.compress(text.encode()), lambda text: text.encode("utf-16")],
    ids=["plain", "gzip", "UTF-16"],
)
def test_a_log_reads_the_same_from_a_pipe_and_however_it_was_saved(cause_in, tmp_path, saved):
    text = f"starting\n{PORT}\nleaving"
    (tmp_path / "saved").write_bytes(saved(text))
    reading, writing = os.pipe()
    os.write(writing, saved(text))
    os.close(writing)
    assert triage(Path(f"/dev/fd/{reading}")) == triage(tmp_path / "saved") == cause_in(text)
    os.close(reading)


@pytest.mark.parametrize(
    ("data", "words"),
    [(gzip.compress(PORT.encode(), mtime=0)[:30], "cannot be read"), (b"PK\x03\x04", "Unpack it")],
)
def test_an_archive_that_cannot_be_read_is_not_taken_for_a_clean_log(tmp_path, capsys, data, words):
    (tmp_path / "log").write_bytes(data)
    assert main(["triage", str(tmp_path / "log")]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_log_cannot_command_the_terminal(tmp_path, capsys, options):
    (tmp_path / "log").write_text("RuntimeError: \x1b]0;title\x07 ##[error]a\r::set-output name=a::b")
    assert main(["triage", str(tmp_path / "log"), *options]) == 0
    printed = capsys.readouterr().out
    assert "title" in printed
    assert not [command for command in ("\x1b", "\r", "##[") if command in printed]
