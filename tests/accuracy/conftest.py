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
from harness.testing import FakeServer

TASKS = Path(__file__).parent / "tasks"


class TaskServer(FakeServer):
    """Knows the answers to the tasks in tasks/, each of which asks about a number."""

    def __init__(self, case, folder):
        super().__init__(case, folder, max_model_len=4096)
        self.is_wrong = lambda number: number % 10 == 0
        self.before_reply = lambda number: None  # may return fields to change in the reply
        self.edit_reply = self._edit_reply
        self.first_token = 0
        self.bos = ""
        self.usual_logprob = -1.0

    def tokenize(self, text, add_special_tokens=True):
        return [self.first_token + token for token in super().tokenize(self.bos * add_special_tokens + text)]

    def answer(self, prompt, length):
        if length == 1:  # only the prompt's logprobs are wanted
            return "."
        number = last_number(prompt)
        return f" {number + self.is_wrong(number)}."

    def logprob(self, step):
        text = "".join(map(chr, step.tokens[:-1]))
        if step.body.get("echo") and text.endswith(("even", "odd")):
            number = last_number(text)
            if text.endswith("odd") != (number + self.is_wrong(number)) % 2:
                return 10 * self.usual_logprob
        return self.usual_logprob

    def _edit_reply(self, body, choices):
        [choice] = choices
        choice |= self.before_reply(last_number("".join(map(chr, choice["prompt_token_ids"])))) or {}


def last_number(text):
    return int(re.findall(r"[0-9]+", text)[-1])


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
        return TaskServer(case, self.folder / "run" / "cases" / f"m{next(self._numbers)}")

    def evaluator(self, server, chip="cpu", recording=False, every_item=False, against=None):
        self.scores, self.not_judged = [], []
        config = AccuracyConfig(
            self._run_folder,
            self.baselines,
            chip,
            recording,
            every_item,
            "  HOW TO RECORD",
            {},
            bool(against),
        )
        return AccuracyEvaluator(server, config, lambda text: None, self.scores, self.not_judged, against)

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
