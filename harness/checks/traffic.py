"""Requests that each have their own options, sent together, streamed or whole."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from harness.checks.client import Completion, CompletionClient, Rank, Tokens, join_pieces
from harness.errors import require
from harness.services.completions import CHAT, COMPLETIONS, Json, raise_if_aborted
from harness.services.errors import EngineFailed, RequestFailed
from harness.services.threads import at_once

# vLLM fills in what a request leaves out from the model's generation_config.json.
_NEUTRAL = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
_AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@dataclass(frozen=True)
class ValidRequest:
    """A valid request. It is greedy and ignores EOS, unless its options say otherwise."""

    name: str  # for messages
    prompt: Tokens | str  # a text is sent as a chat message
    options: Json = field(default_factory=dict)  # as /v1/completions spells them
    rank: Rank = None

    @property
    def path(self) -> str:
        return CHAT if isinstance(self.prompt, str) else COMPLETIONS

    @property
    def settings(self) -> Json:
        return _NEUTRAL | self.options

    def body(self, model: str) -> Json:
        body = {"model": model, **self.settings, **_AS_IDS}
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        if self.path == COMPLETIONS:
            return body | {"prompt": self.prompt}
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return body | {"messages": [{"role": "user", "content": self.prompt}]}

    def __str__(self) -> str:
        shown = ", ".join(f"{option}={value!r}" for option, value in self.options.items())
        return f"'{self.name}' ({shown})"


@dataclass(frozen=True)
class Reply:
    """A request with its `n` answers."""

    request: ValidRequest
    answers: list[Completion]


def answers_of(replies: Sequence[Reply]) -> list[Completion]:
    return [answer for reply in replies for answer in reply.answers]


def send_all(client: CompletionClient, requests: Sequence[ValidRequest]) -> list[Reply]:
    """Send the requests at once. Fail if one is refused, or if a reply contradicts itself."""
    return at_once([partial(_send, client, request) for request in requests])


class Streams:
    """Requests that stream in the background, so that a check can act while they run."""

    def __init__(
        self, client: CompletionClient, requests: Sequence[ValidRequest], may_abort: bool = False
    ) -> None:
        self._changed = threading.Condition()
        self._received = [0] * len(requests)
        self._ended = 0
        pool = ThreadPoolExecutor(len(requests))
        self._futures = [
            pool.submit(self._stream, client, index, request, may_abort)
            for index, request in enumerate(requests)
        ]
        pool.shutdown(wait=False)

    @property
    def received(self) -> int:
        return sum(self._received)

    def wait_for_tokens(self, count: int) -> None:
        """Return once each stream has that many tokens, or one has ended. The server's watchdog limits it."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or min(self._received) >= count)

    def replies(self) -> list[Reply]:
        return [future.result() for future in self._futures]

    def _stream(self, client: CompletionClient, index: int, request: ValidRequest, may_abort: bool) -> Reply:
        def count(tokens: int) -> None:
            with self._changed:
                self._received[index] += tokens
                self._changed.notify_all()

        try:
            return _send(client, request, count, may_abort)
        finally:
            with self._changed:
                self._ended += 1
                self._changed.notify_all()


def _send(
    client: CompletionClient,
    request: ValidRequest,
    on_tokens: Callable[[int], object] = lambda count: None,
    may_abort: bool = False,
) -> Reply:
    pieces: dict[int, list[Json]] = {}
    usage: Json = {}
    prompt = None
    with _failing_if_refused(request):
        for chunk in _chunks(client, request):
            usage = chunk.get("usage") or usage
            prompt = prompt or chunk.get("prompt_token_ids")
            for choice in chunk["choices"]:
                piece = _from_chat(choice, prompt) if request.path == CHAT else choice
                pieces.setdefault(piece["index"], []).append(piece)
                on_tokens(len(piece["token_ids"] or ()))
    wanted = list(range(request.options.get("n", 1)))
    require(sorted(pieces) == wanted, f"Request {request} got the choices {sorted(pieces)}, not {wanted}.")
    answers = []
    for index in wanted:
        if not may_abort:
            raise_if_aborted(request.path, pieces[index])
        reasons = [piece["finish_reason"] for piece in pieces[index]]
        require(
            reasons[-1] and not any(reasons[:-1]),
            f"Only the last piece of an answer may have a finish_reason, and must. {request} got {reasons}.",
        )
        answers.append(join_pieces(pieces[index], request.rank, "logprobs" in request.options))
    reply = Reply(request, answers)
    _require_right_counts(reply, usage)
    return reply


def _chunks(client: CompletionClient, request: ValidRequest) -> Iterator[Json]:
    body = request.body(client.server.name)
    if body.get("stream"):
        yield from client.chunks(request.path, body, request.rank)
    else:
        yield client.server.post(request.path, body, rank=request.rank)


@contextmanager
def _failing_if_refused(request: ValidRequest) -> Iterator[None]:
    try:
        yield
    except EngineFailed:
        raise
    except RequestFailed as refusal:
        raise AssertionError(f"The valid request {request} was refused: {refusal}") from None


def _from_chat(choice: Json, prompt: object) -> Json:
    """Return a chat choice in the form of a completion's."""
    message = choice.get("message") or choice.get("delta") or {}
    steps = (choice.get("logprobs") or {}).get("content") or []
    top = [{one["token"]: one["logprob"] for one in (*step["top_logprobs"], step)} for step in steps]
    return {
        "finish_reason": None,
        "token_ids": None,
        **choice,
        "prompt_token_ids": prompt,
        "text": message.get("content") or "",
        "logprobs": {"token_logprobs": [step["logprob"] for step in steps], "top_logprobs": top},
    }


def _require_right_counts(reply: Reply, usage: Json) -> None:
    request, prompt = reply.request, reply.answers[0].prompt
    require(
        isinstance(request.prompt, str) or all(answer.prompt == request.prompt for answer in reply.answers),
        f"Request {request} was answered for other prompt tokens than it sent.",
    )
    counted = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
    sent = (len(prompt), sum(len(answer.tokens) for answer in reply.answers))
    require(counted == sent, f"`usage` of {request} counts {counted} prompt and answer tokens, not {sent}.")
