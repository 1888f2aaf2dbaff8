"""Sends lm-eval's requests to a server.

Unlike lm-eval's own clients it never shortens a prompt, retries, or takes a failure for an empty answer.
"""

import hashlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.accuracy.lm_eval_proxy import Doc, ImageRequest, Prompt, Request, Response
from harness.errors import HarnessError
from harness.services import completions
from harness.services.completions import CHAT, COMPLETIONS
from harness.services.errors import EngineFailed, RequestFailed
from harness.services.server import Server

# lm-eval's defaults.
MAX_GEN_TOKS = 256
SEED = 1234
ROLLING_WINDOW = 2046

MAX_STOP_STRINGS = 4  # vLLM refuses more

# Prompt logprobs take a row as wide as the vocabulary for each token. vLLM reserves no memory for that.
PROMPT_LOGPROB_TOKENS = 2048


class _TokenBudget:
    """Limits the tokens in flight across threads. A request larger than the limit goes alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_flight = 0
        self._next_in_line = threading.Lock()  # so that short requests cannot keep a long one waiting
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, tokens: int) -> Iterator[None]:
        tokens = min(tokens, self._limit)
        with self._next_in_line, self._released:
            self._released.wait_for(lambda: self._in_flight + tokens <= self._limit)
            self._in_flight += tokens
        try:
            yield
        finally:
            with self._released:
                self._in_flight -= tokens
                self._released.notify()


class LmEvalClient:
    """Gets a server's responses to the docs of one task. Safe to share between threads."""

    def __init__(self, server: Server, *, add_bos_token: bool, think_end_token: str | None = None) -> None:
        self._server = server
        self._add_bos_token = add_bos_token
        self._think_end_token = think_end_token
        self._budget = _TokenBudget(PROMPT_LOGPROB_TOKENS)

    def send(self, doc: Doc, pool: Executor) -> list[Response]:
        """Send the doc's requests through the pool, and return a response to each."""
        names = [f"{doc.name} {position}" for position in range(len(doc.requests))]
        try:
            return list(pool.map(self._respond, doc.requests, names))
        except EngineFailed as failed:
            raise AssertionError(f"The engine failed on {doc.name}, so there is no score. {failed}") from None
        except RequestFailed as failed:
            message = f"{doc.name} has no answer, so there is no score. {failed}"
            if "context length" in str(failed.body):
                message += " Prompts are never cut: raise `max-model-len` under `serve`."
            raise HarnessError(message) from None
        except (LookupError, TypeError) as error:
            raise HarnessError(f"{doc.name}: the server's reply is malformed ({error!r}).") from None

    def tokenizer_fingerprint(self, sample: str, prompt: Prompt) -> str:
        """Return a digest of how the server tokenizes a sample text and a prompt, which may be a chat."""
        tokens = [self._tokens(sample), self._tokens(prompt, bos=self._adds_bos(prompt))]
        return hashlib.sha256(str(tokens).encode()).hexdigest()[:16]

    def _respond(self, request: Request, request_name: str) -> Response:
        if request.kind == "generate_until":
            return self._generate(request, request_name)
        if request.kind == "loglikelihood":
            return self._loglikelihood(request.prompt, request.continuation)
        return self._rolling_loglikelihood(request.text)

    def _generate(self, request: Request, request_name: str) -> str:
        options: dict[str, Any] = {"temperature": 0, "seed": SEED} | request.gen_kwargs
        options.pop("do_sample", None)
        options.setdefault("max_tokens", options.pop("max_gen_toks", MAX_GEN_TOKS))
        if request.sampled:
            # With one seed for all, repeats would be equal, and items would be lucky or unlucky together.
            digest = hashlib.sha256(f"{options['seed']} {request_name}".encode()).hexdigest()
            options["seed"] = int(digest[:12], 16)
        until = options.pop("until", None) or []
        if isinstance(until, str):
            until = [until]
        stops = [stop for stop in until if stop]
        options["stop"] = stops[:MAX_STOP_STRINGS]
        if self._think_end_token:
            options["stop"] = []  # they apply to the answer, and must not end the thinking

        if isinstance(request.prompt, str):
            body = {"prompt": request.prompt, "add_special_tokens": self._add_bos_token} | options
            text = self._choice(COMPLETIONS, body)["text"]
        else:
            body = request.prompt | options
            if isinstance(request, ImageRequest):
                body = request.with_images(body)
            # A reasoning model that runs out of tokens while it thinks has no content.
            text = self._choice(CHAT, body)["message"]["content"] or ""
        if not isinstance(text, str):
            raise TypeError(f"its text is {text!r}")

        if self._think_end_token:
            text = text.rpartition(self._think_end_token)[2].lstrip()
        for stop in stops[len(options["stop"]) :]:
            text = text.partition(stop)[0]
        return text

    def _loglikelihood(self, prompt: Prompt, continuation: str) -> tuple[float, bool]:
        bos = self._adds_bos(prompt)
        if not isinstance(prompt, str):
            body = {"model": self._server.name, "tokens": self._tokens(prompt)}
            prompt = self._server.post("/detokenize", body)["prompt"]
        # Spaces that end the context belong to the next word's token.
        if context_text := str(prompt).rstrip():
            context = self._tokens(context_text, bos=bos)
            whole = self._tokens(f"{prompt}{continuation}", bos=bos)
            return self._score_tokens(context + whole[len(context) :], len(context))
        whole = self._tokens(f"{prompt}{continuation}")
        if whole[:1] != self._start:
            whole = self._start + whole
        return self._score_tokens(whole, 1)

    def _rolling_loglikelihood(self, text: str) -> float:
        """Return the text's logprob. Each token is scored once; the last window reaches back for context."""
        tokens = self._start + self._tokens(text, bos=self._add_bos_token)
        total = 0.0
        for first in range(1, len(tokens), ROLLING_WINDOW):
            end = min(first + ROLLING_WINDOW, len(tokens))
            begin = max(0, end - ROLLING_WINDOW - 1)
            total += self._score_tokens(tokens[begin:end], first - begin)[0]
        return total

    def _score_tokens(self, tokens: list[int], given: int) -> tuple[float, bool]:
        """Return the logprob of all but the first `given` tokens, and whether each was the likeliest."""
        with self._budget.reserve(len(tokens)):
            [logprobs] = completions.score_prompts(self._server, [tokens])
        total, greedy = 0.0, True
        for position in range(given, len(tokens)):
            logprob = logprobs["token_logprobs"][position]
            total += logprob
            greedy &= logprob == max(logprobs["top_logprobs"][position].values())
        return total, greedy

    @cached_property
    def _start(self) -> list[int]:
        """Return the token that stands for an empty context."""
        file = Path(self._server.model_path, "tokenizer_config.json")
        if not file.is_file():
            raise HarnessError(f"this task needs the tokenizer's first token, and there is no {file}.")
        config = json.loads(file.read_bytes())
        token = config.get("bos_token") or config["eos_token"]
        if not isinstance(token, str):
            token = token["content"]
        return self._tokens(token)

    def _adds_bos(self, prompt: Prompt) -> bool:
        return self._add_bos_token and isinstance(prompt, str)  # a chat template adds its own

    def _tokens(self, prompt: Prompt, *, bos: bool = False) -> list[int]:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        return completions.tokenize(self._server, prompt | {"add_special_tokens": bos})

    def _choice(self, path: str, body: dict[str, Any]) -> Any:
        return completions.complete(self._server, path, body)["choices"][0]
