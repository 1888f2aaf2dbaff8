"""Whose failure the end of a server is, and how an HTTP error reads."""

from types import SimpleNamespace

import pytest

from harness.diagnose.triage import triage_answer
from harness.services.blame import Ending, find_cause
from harness.services.errors import request_error

EXITED = Ending("exited with code 1")
FROZE = Ending("froze", frozen=True)
DIED = "ERROR 01-02 03:04:05 [multiproc_executor.py:1] Worker proc VllmWorker-1 died unexpectedly"
NO_KERNEL = "torch_npu.NotEmulated: npu_swiglu is not emulated"


@pytest.fixture
def cause_of(tmp_path):
    def find(ending, serving, starting=""):
        log = tmp_path / "server.log"
        log.write_text(f"{starting}\n{serving or ''}\n")
        return find_cause(ending, log, None if serving is None else len(starting) + 1)

    return find


@pytest.mark.parametrize(
    ("ending", "serving", "kind"),
    [
        pytest.param(FROZE, "", "product", id="a silent hang"),
        pytest.param(EXITED, "", "product", id="a silent crash"),
        pytest.param(EXITED, "RuntimeError: odd", "product", id="an unknown exception"),
        pytest.param(EXITED, DIED, "product", id="a worker died"),
        pytest.param(EXITED, f"{DIED} (exit code: -11)", "product", id="a segmentation fault"),
        pytest.param(EXITED, "ValueError: size 3 is not supported", "product", id="a refusal too late"),
        pytest.param(FROZE, "TimeoutError: RPC call to sample timed out.", "product", id="a stuck worker"),
        pytest.param(EXITED, f"{DIED} (exit code: -9)", "undetermined", id="a killed worker"),
        pytest.param(Ending("was killed", from_outside=True), "", "undetermined", id="a killed server"),
        pytest.param(EXITED, "RuntimeError: NPU out of memory.", "configuration", id="out of memory"),
        pytest.param(EXITED, "OSError: No space left on device", "infrastructure", id="a full disk"),
        pytest.param(EXITED, f"Segmentation fault\n{NO_KERNEL}", "configuration", id="not emulated"),
        pytest.param(
            Ending("lost its engine", reported=triage_answer(NO_KERNEL)),
            "Segmentation fault",
            "configuration",
            id="not emulated, says the answer",
        ),
        pytest.param(FROZE, None, "undetermined", id="it never served"),
    ],
)
def test_a_server_that_was_serving_is_at_fault_unless_something_shows_otherwise(
    cause_of, ending, serving, kind
):
    assert cause_of(ending, serving).kind == kind


def test_an_error_that_the_server_survived_while_starting_is_not_blamed(cause_of):
    harmless = "OSError: libavutil.so.60: cannot open shared object file"
    assert cause_of(FROZE, "", harmless).title == "The server froze while serving"
    assert cause_of(EXITED, "RuntimeError: odd", harmless).line == 2


def test_a_log_that_a_full_disk_cut_short_does_not_blame_the_engine(cause_of, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    assert cause_of(EXITED, "").kind == "infrastructure"


def test_a_long_http_error_keeps_its_exception():
    body = (
        "Traceback (most recent call last):\n" + "  File 'a.py', line 1\n" * 500 + "TypeError: no tokenizer\n"
    )
    message = str(request_error("/v1/completions", 400, body))
    assert message.startswith("/v1/completions answered HTTP 400: Traceback")
    assert message.endswith("TypeError: no tokenizer")
    assert len(message) < 2000


def test_nan_logprobs_are_named_and_fail_the_check():
    error = request_error("/v1/completions", 400, "Out of range float values are not JSON compliant: nan")
    assert str(error).startswith("The model computed NaN or infinite logprobs.")
    assert isinstance(error, AssertionError)
    assert not isinstance(request_error("/v1/completions", 400, "No such model"), AssertionError)
