import json
import re
import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import pytest

from harness.accuracy.evaluator import AccuracyEvaluator
from harness.accuracy.lm_eval_proxy import running_lm_eval
from harness.accuracy.plan import AccuracyConfig
from harness.matrix.case import Case
from harness.matrix.loading import read_matrix

TASKS = Path(__file__).parent / "tasks"


class FakeServer:
    """Knows the tasks in tasks/, and has one token for each character."""

    name = "fake"

    def __init__(self, case, folder):
        self.case = case
        self.folder = self.model_path = folder
        self.is_wrong = lambda number: number % 10 == 0
        self.before_reply = lambda number: None
        self.first_token = 0
        self.bos = ""
        self.logprob = -1.0
        self.bodies = []
        folder.mkdir(parents=True)
        (folder / "tokenizer_config.json").write_text('{"bos_token": null, "eos_token": "^"}')

    def post(self, path, body):
        text = body.get("prompt") or "".join(message["content"] for message in body.get("messages", []))
        if path == "/tokenize":
            text = self.bos * body["add_special_tokens"] + text
            return {"tokens": [self.first_token + ord(character) for character in text]}
        if path == "/detokenize":
            return {"prompt": "".join(map(chr, body["tokens"]))}
        self.bodies.append(body)
        if body.get("echo"):
            text = "".join(map(chr, text))
        number = int(re.findall(r"[0-9]+", text)[-1])
        wrong = self.is_wrong(number)
        said = f" {number + wrong}."
        unlikely = text.endswith(("even", "odd")) and text.endswith("odd") != (number + wrong) % 2
        logprobs = [self.logprob * (1 + 9 * unlikely)] * (len(text) + 1)
        choice = {
            "text": said,
            "message": {"content": said},
            "logprobs": {"token_logprobs": logprobs, "top_logprobs": [{"x": -0.5}] * len(logprobs)},
            "finish_reason": "stop",
        }
        return {"choices": [choice | (self.before_reply(number) or {})]}


class Bench:
    """Runs the accuracy check of a one-case matrix, as the plugin does."""

    def __init__(self, folder, run_folder):
        self.folder = folder
        self.baselines = folder / "baselines"
        self._run_folder = run_folder
        self._numbers = count()

    def matrix(self, serve=None, then=(), **task):
        tasks = [{"name": "say", "include_path": str(TASKS)} | each for each in (task, *then)]
        model = {"source": "org/model", "serve": serve, "tasks": tasks}
        file = self.folder / "matrix.yaml"
        file.write_text(
            json.dumps({"backend": "cpu", "models": {"m": model}, "axes": {"model": ["m"]}}, indent=1)
        )
        return read_matrix(file)

    def server(self, **task):
        matrix = self.matrix(**{"concurrency": 4} | task)
        case = Case(matrix, {"model": matrix.axes["model"][0]})
        return FakeServer(case, self.folder / "run" / "cases" / f"m{next(self._numbers)}")

    def evaluator(self, server, chip="cpu", recording=False, every_item=False):
        self.scores, self.not_judged = [], []
        config = AccuracyConfig(
            self._run_folder, self.baselines, chip, recording, every_item, "  HOW TO RECORD", {}
        )
        return AccuracyEvaluator(server, config, lambda text: None, self.scores, self.not_judged)

    def check(self, server, **config):
        self.evaluator(server, **config).check()
        return self.scores

    def adopt(self, **task):
        server = self.server(**task)
        self.check(server, recording=True)
        shutil.copytree(server.folder / "recorded", self.baselines, dirs_exist_ok=True)
        return next(self.baselines.rglob("*.yaml"))


class _ClosedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="package")
def hub():
    """Stand for Hugging Face, on loopback: refuse each request, and keep its path."""
    with HTTPServer(("127.0.0.1", 0), _ClosedHub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="package")
def run_folder(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("lm_eval")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
            patch.setenv("HF_HOME", str(folder / "hf"))
            patch.setenv("HF_DATASETS_CACHE", str(folder / "datasets"))
            patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
            patch.setenv("no_proxy", "127.0.0.1")
            for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_TOKEN"):
                patch.delenv(name, raising=False)
            stack.enter_context(running_lm_eval(folder))
        yield folder


@pytest.fixture
def bench(tmp_path, run_folder):
    return Bench(tmp_path, run_folder)
