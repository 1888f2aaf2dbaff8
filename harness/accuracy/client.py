"""Puts lm-eval's requests to a server, as its `local-completions` and `local-chat-completions` would.

Unlike them it never shortens a prompt, retries, or takes a failure for an empty answer.
"""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.accuracy.lm_eval_proxy import Doc, Prompt, Request, Response
from harness.errors import HarnessError
from harness.server.errors import RequestFailed
from harness.server.server import Server

# lm-eval's defaults.
MAX_GEN_TOKS = 256
SEED = 1234
ROLLING_WINDOW = 2046

MAX_STOP_STRINGS = 4  # vLLM refuses more


class LmEvalClient:
    def __init__(self, server: Server) -> None:
        self._server = server

    def send(self, doc: Doc) -> list[Response]:
        try:
            return [self._respond(request) for request in doc.requests]
        except RequestFailed as failed:
            too_long = "context length" in str(failed.body)
            remedy = " Prompts are never cut: raise `max-model-len` under `serve`." if too_long else ""
            raise HarnessError(f"{doc.name} has no answer, so there is no score. {failed}{remedy}") from None
        except (LookupError, TypeError) as error:
            raise HarnessError(f"{doc.name}: the server's reply is malformed ({error!r}).") from None

    def tokenizer_fingerprint(self, sample: str, prompt: Prompt) -> str:
        """Changes if the server splits the sample differently, or has another template for a chat."""
        return hashlib.sha256(str([self._tokens(sample), self._tokens(prompt)]).encode()).hexdigest()[:16]

    def _respond(self, request: Request) -> Response:
        if request.kind == "generate_until":
            return self._generate(request)
        if request.kind == "loglikelihood":
            return self._loglikelihood(request.prompt, request.continuation)
        return self._rolling_loglikelihood(request.text)

    def _generate(self, request: Request) -> str:
        options: dict[str, Any] = {"temperature": 0, "seed": SEED} | request.gen_kwargs
        options.pop("do_sample", None)
        options.setdefault("max_tokens", options.pop("max_gen_toks", MAX_GEN_TOKS))
        until = options.pop("until", None) or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        options["stop"] = stops[:MAX_STOP_STRINGS]
        if isinstance(request.prompt, str):
            body = {"prompt": request.prompt, "add_special_tokens": False} | options
            text = self._choice("/v1/completions", body)["text"]
        else:
            # A reasoning model that runs out of tokens while it thinks has no content.
            text = self._choice("/v1/chat/completions", request.prompt | options)["message"]["content"] or ""
        if not isinstance(text, str):
            raise TypeError(f"its text is {text!r}")
        for stop in stops[MAX_STOP_STRINGS:]:
            text = text.partition(stop)[0]
        return text

    def _loglikelihood(self, prompt: Prompt, continuation: str) -> tuple[float, bool]:
        if not isinstance(prompt, str):
            prompt = self._post("/detokenize", {"tokens": self._tokens(prompt)})["prompt"]
        whole = self._tokens(f"{prompt}{continuation}")
        # Spaces that end the context belong to the next word's token.
        if context := self._tokens(str(prompt).rstrip()):
            return self._score_tokens(context + whole[len(context) :], len(context))
        return self._score_tokens(whole if whole[:1] == self._start else self._start + whole, 1)

    def _rolling_loglikelihood(self, text: str) -> float:
        """Each token is scored once, in windows of which the last reaches back for more context."""
        tokens = self._start + self._tokens(text)
        total = 0.0
        for first in range(1, len(tokens), ROLLING_WINDOW):
            end = min(first + ROLLING_WINDOW, len(tokens))
            begin = max(0, end - ROLLING_WINDOW - 1)
            total += self._score_tokens(tokens[begin:end], first - begin)[0]
        return total

    def _score_tokens(self, tokens: list[int], given: int) -> tuple[float, bool]:
        body = {"prompt": tokens, "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
        logprobs = self._choice("/v1/completions", body)["logprobs"]
        scored = [
            (logprobs["token_logprobs"][at], logprobs["top_logprobs"][at]) for at in range(given, len(tokens))
        ]
        return sum(own for own, _ in scored), all(own == max(top.values()) for own, top in scored)

    @cached_property
    def _start(self) -> list[int]:
        """The token that stands for an empty context."""
        file = Path(self._server.model_path, "tokenizer_config.json")
        if not file.is_file():
            raise HarnessError(f"this task needs the tokenizer's first token, and there is no {file}.")
        config = json.loads(file.read_bytes())
        token = config.get("bos_token") or config["eos_token"]
        return self._tokens(token if isinstance(token, str) else token["content"])

    def _tokens(self, prompt: Prompt) -> list[int]:
        body = {"prompt": prompt} if isinstance(prompt, str) else prompt
        return list(self._post("/tokenize", body | {"add_special_tokens": False})["tokens"])

    def _choice(self, path: str, body: dict[str, Any]) -> Any:
        choice = self._post(path, body)["choices"][0]
        if choice["finish_reason"] in ("abort", "error"):  # these come with HTTP 200
            raise HarnessError(f"the server gave up on a request: finish_reason '{choice['finish_reason']}'.")
        return choice

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        return self._server.post(path, {"model": self._server.name} | body)
