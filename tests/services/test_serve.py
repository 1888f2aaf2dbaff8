"""`npu-matrix serve`."""

import os
import signal
import subprocess

import psutil
import requests

from tests.services.processes import alive, wait_for

SECRET = "hf_abcdefghijkl"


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
