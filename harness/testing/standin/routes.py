"""vLLM's HTTP routes over a made-up model. The fake server and the stand-in both answer with them."""

import itertools
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import model

Json = dict[str, Any]

DEFAULT_LIMITS = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 128, "block_size": 16}
_COUNTERS = ("request_success", "generation_tokens", "prefix_cache_hits", "num_preemptions")


@dataclass(frozen=True)
class Step:
    """One token whose logprob the server is computing."""

    body: Json  # the request
    index: int  # of the prompt in the request
    rank: int  # the DP rank that serves it
    tokens: Sequence[int]  # the prompt and the answer
    position: int
    decode: bool  # False for the prompt and for the first token of the answer


class FakeRoutes:
    """Answers as vLLM does. A token is a character, and a logprob is a hash of the weights and the text."""

    def __init__(self, dp: int, limits: Json) -> None:
        self.reported_limits = {**DEFAULT_LIMITS, "prefix_caching": False, "capture_sizes": [], **limits}
        self.requests: list[Json] = []
        self.logprob_error: Callable[[Step], float] = lambda step: 0
        self.edit_reply: Callable[[Json, list[Json]], object] = lambda body, choices: None
        self.balancer: Iterator[int] = itertools.cycle(range(dp))
        self.dropped_blocks = 0  # from the end of each cache hit, as with EAGLE and MTP
        self.weights_hash = 0
        self.gauges = {"kv_cache_usage_perc": 0.0, "num_requests_running": 0.0}
        self._chance = random.Random(0)
        self._dp = dp
        self._counts: Counter[tuple[str, int]] = Counter()
        self._cached_blocks: set[tuple[int, ...]] = set()
        self._lock = threading.Lock()

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [ord(character) for character in text]

    def answer(self, prompt: str, length: int) -> str:
        """Return the text that follows a prompt: ``length`` letters."""
        tokens = list(map(ord, prompt))
        for _ in range(length):
            tokens.append(model.likeliest(tokens))
        return _text(tokens[len(prompt) :])

    def logprob(self, step: Step) -> float:
        return model.logprob_of(step.tokens[step.position], step.tokens[: step.position], self.weights_hash)

    def metrics(self) -> str:
        lines = []
        for name, rank in itertools.product(_COUNTERS, range(self._dp)):
            labels = f'engine="{rank}"' + ',finished_reason="length"' * (name == "request_success")
            lines.append(f"vllm:{name}_total{{{labels}}} {self._counts[name, rank]}.0\n")
        for name, value in self.gauges.items():
            lines.append(f'vllm:{name}{{engine="0"}} {value}\n')
        return "".join(lines)

    def route(self, path: str, body: Json, rank: int | None) -> Json | str | None:
        """Return the reply to a request, or None if there is no such route."""
        prompt = body.get("prompt") or "".join(message["content"] for message in body.get("messages", ()))
        if path in ("/health", "/reset_prefix_cache"):
            return ""
        if path == "/reset_prefix_cache?reset_running_requests=true":
            self._counts["num_preemptions", 0] += 1
            return ""
        if path == "/metrics":
            return self.metrics()
        if path == "/tokenize":
            return {"tokens": self.tokenize(prompt, body.get("add_special_tokens", True))}
        if path == "/detokenize":
            return {"prompt": _text(body["tokens"])}
        if path not in ("/v1/completions", "/v1/chat/completions"):
            return None
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            prompt = [prompt]
        for one in prompt:
            if refusal := model.refusal(body, () if isinstance(one, str) else one):
                raise ValueError(refusal)
        copies = [one for one in prompt for _ in range(body.get("n", 1))]
        choices = [self._complete(index, one, body, rank) for index, one in enumerate(copies)]
        usage = {
            "prompt_tokens": sum(len(choice["prompt_token_ids"]) for choice in choices[:: body.get("n", 1)]),
            "completion_tokens": sum(len(choice["token_ids"]) for choice in choices),
        }
        reply = {"choices": choices, "usage": usage}
        if path == "/v1/chat/completions":
            for choice in choices:
                choice |= {"message": {"content": choice["text"]}, "logprobs": _chat_logprobs(choice)}
            reply["prompt_token_ids"] = choices[0]["prompt_token_ids"]
        self.requests.append(body)
        self.edit_reply(body, choices)
        return reply

    def _complete(self, index: int, prompt: str | Sequence[int], body: Json, rank: int | None) -> Json:
        if isinstance(prompt, str):
            prompt = self.tokenize(prompt, body.get("add_special_tokens", True))
        length = body.get("max_tokens", 16)
        if len(prompt) + length > self.reported_limits["max_model_len"]:
            raise ValueError(f"{len(prompt)} + {length} tokens exceed the maximum context length.")
        samples = body.get("return_tokens_as_token_ids")
        if samples:
            seed = body.get("seed", -1)
            chance = self._chance if seed == -1 else random.Random(seed + index)
            generated = model.generate(prompt, body, self.weights_hash, chance)
        else:
            forced = body.get("allowed_token_ids") or list(map(int, body.get("logit_bias", ())))
            answer = list(forced or map(ord, self.answer(_text(prompt), length)))
            text = _text([*prompt, *answer] if body.get("echo") else answer)
            generated = {"token_ids": answer, "text": text, "finish_reason": "length"}
        with self._lock:
            if rank is None:
                rank = next(self.balancer)
            self._counts["request_success", rank] += 1
            self._counts["generation_tokens", rank] += len(generated["token_ids"])
            self._counts["prefix_cache_hits", rank] += self._use_cache(prompt, rank, body.get("cache_salt"))

        tokens = [*prompt, *generated["token_ids"]]
        logprobs, top = [], []
        for position in range(0 if body.get("echo") else len(prompt), len(tokens)):
            step = Step(body, index, rank, tokens, position, decode=position > len(prompt))
            logprobs.append(self.logprob(step) + self.logprob_error(step))
            top.append(self._top_logprobs(step, logprobs[-1]))
        scores = {"token_logprobs": logprobs, "top_logprobs": top}
        return {"index": index, "prompt_token_ids": list(prompt), "logprobs": scores, **generated}

    def _top_logprobs(self, step: Step, own: float) -> dict[str, float]:
        count = step.body.get("top_logprobs", step.body.get("logprobs")) or 0
        context = step.tokens[: step.position]
        top = model.logprobs_of(model.likeliest_few(context, count), context, self.weights_hash)
        top[step.tokens[step.position]] = own
        return {f"token_id:{token}": logprob for token, logprob in top.items()}

    def _use_cache(self, prompt: Sequence[int], rank: int, salt: str | None) -> int:
        """Cache the prompt's blocks, and return how many of its tokens were cached before."""
        size: int = self.reported_limits["block_size"]
        blocks = {(rank, hash((salt, *prompt[:end]))) for end in range(size, len(prompt), size)}
        matched = len(blocks & self._cached_blocks)
        self._cached_blocks |= blocks
        return size * max(0, matched - self.dropped_blocks)


def worker_report(dp_rank: int, rank: int, sizes: Json, dtype: str, experts: int, limits: Json) -> Json:
    """Return what a healthy worker says of itself. ``sizes`` has "dp", "tp", "pp" and "ep"."""
    split = None
    if experts:
        shards = sizes["dp"] * sizes["tp"] if sizes["ep"] else 1
        split = {"local": experts // shards, "total": experts}
    pp_rank, tp_rank = divmod(rank, sizes["tp"])
    return {
        "tp": {"rank": tp_rank, "size": sizes["tp"]},
        "pp": {"rank": pp_rank, "size": sizes["pp"]},
        "dp": {"rank": dp_rank, "size": sizes["dp"]},
        "experts": split,
        "compiled_models": 0,
        "dtype": dtype,
        "limits": limits,
    }


def _chat_logprobs(choice: Json) -> Json:
    content = []
    for token, top in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=False):
        listed = [{"token": name, "logprob": logprob} for name, logprob in top.items()]
        name = f"token_id:{token}"
        content.append({"token": name, "logprob": top[name], "top_logprobs": listed})
    return {"content": content}


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
