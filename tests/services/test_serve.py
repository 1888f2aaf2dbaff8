"""`npu-matrix serve`."""

import os
import signal
import subprocess

import psutil
import pytest
import requests

from tests.services.processes import alive, wait_for

SECRET = "hf_abcdefghijkl"

ATTACHED_SUITE = """
def test_probe(server): assert server.evidence()
def test_requests(workloads): assert len(workloads.document) > 200 and workloads.single_answers
def test_control(server): server.post("/reset_prefix_cache")
"""


def url_of(serving):
    for line in serving.stdout:
        if line.startswith("http://"):
            return line.strip()
    raise AssertionError("it printed no URL")


def test_it_holds_its_cards_until_it_is_interrupted(standin_host):
    standin_host.set(cards=2)
    standin_host.write_matrix("axes: {model: toy, parallel: tp2}")
    standin_host.env["NPU_MATRIX_WAIT"] = "0"
    serving = standin_host.start("npu-matrix", "serve", "toy-tp2")
    assert requests.get(f"{url_of(serving)}/health").ok
    processes = psutil.Process(serving.pid).children(recursive=True)
    assert "did not get 2 aligned cards" in standin_host.npu_matrix("serve", "toy-tp2").output

    serving.send_signal(signal.SIGTERM)
    assert standin_host.finish(serving).exit_code == 0
    wait_for(lambda: not alive(processes))


def test_a_server_that_dies_ends_it_with_the_cause(standin_host):
    standin_host.write_matrix("axes: {model: toy}")
    serving = standin_host.start("npu-matrix", "serve", "toy")
    url_of(serving)
    psutil.Process(serving.pid).children(recursive=True)[-1].kill()
    ended = standin_host.finish(serving)
    assert ended.exit_code == 2
    assert "A worker died without a word" in ended.output


def test_the_printed_script_starts_the_same_server_and_holds_no_secret(standin_host, tmp_path):
    odd = "a b'$(touch owned)"
    standin_host.write_matrix(f'axes: {{model: toy}}\nenv: {{HF_TOKEN: {SECRET}, ODD: "{odd}"}}')
    script = standin_host.npu_matrix("serve", "toy", "--print").output
    assert SECRET not in script
    assert "Export 'HF_TOKEN' yourself" in script

    # Port 8000 may be another's, so the shell only shows what it would start.
    shown = subprocess.check_output(
        ["sh", "-c", script.replace("exec ", 'env; printf "%s\\n" ')],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        text=True,
    ).splitlines()
    [scratch] = tmp_path.glob("tmp.*")
    assert {f"ODD={odd}", f"VLLM_CACHE_ROOT={scratch}/vllm", "ASCEND_RT_VISIBLE_DEVICES=0"} <= set(shown)
    assert {str(standin_host.engine_python), str(standin_host.folder / "models/toy"), "8000"} <= set(shown)


def test_an_attached_server_is_checked_and_controlled_only_if_asked(standin_host):
    standin_host.write_matrix("axes: {model: toy}")
    (standin_host.project / "test_own.py").write_text(ATTACHED_SUITE)
    serving = standin_host.start("npu-matrix", "serve", "toy")
    url = url_of(serving)

    def outcomes(*words):
        run = standin_host.npu_matrix("run", "--case=toy", f"--url={url}/v1/", "test_own.py", *words)
        assert run.exit_code == 0, run.output
        assert "which build is behind --url" in run.output
        assert run.cases["toy"]["cards"] == []
        return [check["outcome"] for check in run.cases["toy"]["checks"]], run.output

    try:
        seen, output = outcomes()
        assert seen == ["passed", "passed", "skipped"]
        assert "--may-control allows that" in output
        assert outcomes("--may-control")[0] == ["passed"] * 3
        standin_host.env["TMPDIR"] = "/var/tmp"  # where its workers' reports are not
        seen, output = outcomes()
        assert seen == ["skipped", "passed", "skipped"]
        assert "test_probe skipped: it needs our probe" in output
        assert requests.get(f"{url}/health").ok
    finally:
        serving.terminate()
        standin_host.finish(serving)
    gone = standin_host.npu_matrix("run", "--case=toy", f"--url={url}", "-k=lone")
    assert gone.outcomes == {"toy": "error"}
    assert "No vLLM server answers at" in gone.output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--url=http://127.0.0.1:1"], "exactly one --case"),
        (["--url=http://127.0.0.1:1", "--case=m-tp1", "--record"], "does not go with"),
        (["--url=https://127.0.0.1:1", "--case=m-tp1"], "expected plain HTTP"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(project, words, said):
    run = project.run(*words)
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert said in run.output
