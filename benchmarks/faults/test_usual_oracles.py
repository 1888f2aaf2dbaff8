"""What vllm-ascend's own tests look at: 4 prompts, 5 greedy tokens each. `run.py` judges the answers."""

from typing import Any

import pytest

from harness.checks.client import CompletionClient
from harness.services.server import Server

PROMPTS = [
    "Hello, my name is",
    "The president of the United States is",
    "The capital of France is",
    "The future of AI is",
]


@pytest.mark.check(order=5, when=lambda case: not case.sleep)
def test_usual_answers(server: Server, measured: dict[str, Any]) -> None:
    answers = CompletionClient(server).generate(PROMPTS, 5, None)
    measured.update(texts=[answer.text for answer in answers], tokens=[answer.tokens for answer in answers])


# Last, and so on a fresh server if our own sleep check failed.
@pytest.mark.check(order=95, when=lambda case: case.sleep > 0)
def test_usual_answers_after_waking(server: Server, measured: dict[str, Any]) -> None:
    server.post(f"/sleep?level={server.case.sleep}")
    server.post("/wake_up?tags=weights")
    for call in server.engine.reload_calls(server.case, server.model_path) if server.case.sleep == 2 else ():
        server.post("/collective_rpc", call)
    server.post("/wake_up?tags=kv_cache")
    test_usual_answers(server, measured)
