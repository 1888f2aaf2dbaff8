"""An in-process server for what the CPU engine cannot show: old vLLM, long contexts and device memory."""

import itertools
import json
import threading
import zlib
from types import SimpleNamespace

from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.matrix.parallel import Parallel
from tests.evidence import LIMITS, evidence

MIB = 2**20


class ToyServer:
    """Its tokens are characters. ``error(step)`` is added to a logprob."""

    name = "toy"

    def __init__(self, *, dp=1, pin=True, sleep=0, error=lambda step: 0, **limits):
        self.case = toy_case()
        self.case.parallel, self.case.cards, self.case.sleep = Parallel(dp=dp), dp, sleep
        self.engine = SimpleNamespace(honours_rank_pin=pin, wake_refusal="NZ is on")
        self.engine.platform = SimpleNamespace(sleep_frees_memory=True)
        self.engine.precision = lambda case: case.dtype
        self.workers = [evidence(limits=LIMITS | limits)]
        self.error = error
        self.garble = lambda body, choices: None  # may change a reply before it is sent
        self.balancer = itertools.cycle(range(dp))
        self.served = [0] * dp
        self.requests = []
        self.blocks, self.hits = set(), 0
        self.dropped_blocks = 0  # from the end of each cache hit, as with EAGLE and MTP
        self.says = None  # the one token of every answer
        self.asleep = set()
        self.memory = {"weights": 1000 * MIB, "kv_cache": 9000 * MIB}  # what a sleep frees
        self.leak, self.leaked, self.offloads = 0, 0, sleep == 1
        self._lock = threading.Lock()

    def judged_by(self, check, *more):
        oracle = LogprobComparator(1e-4, {})
        check(Workloads(self), oracle, *more)
        return oracle.measured

    def get(self, path):
        if path == "/is_sleeping":
            return {"is_sleeping": bool(self.asleep)}
        line = 'vllm:request_success_total{{engine="{}",finished_reason="length"}} {}.0\n'
        hits = f'vllm:prefix_cache_hits_total{{engine="0"}} {self.hits}.0\n'
        return hits + "".join(line.format(*pair) for pair in enumerate(self.served))

    def post(self, path, body=None, *, rank=None):
        if path == "/tokenize":
            return {"tokens": list(body["prompt"].encode())}
        if path.startswith("/sleep"):
            self.asleep, self.leaked = set(self.memory), self.leaked + self.leak
        elif path.startswith("/wake_up"):
            self.asleep.discard(path.partition("=")[2])
        elif path == "/v1/chat/completions":
            choice = self._choice(0, body["messages"][0]["content"], body, rank)
            content = [{"logprob": logprob} for logprob in choice["logprobs"]["token_logprobs"]]
            choice |= {"message": {"content": choice["text"]}, "logprobs": {"content": content}}
            return {"choices": [choice], "prompt_token_ids": choice["prompt_token_ids"]}
        else:
            with self._lock:
                self.requests.append(body)
                reply = {"choices": [self._choice(*pair, body, rank) for pair in enumerate(body["prompt"])]}
            self.garble(body, reply["choices"])
            return f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n" if body.get("stream") else reply
        return None

    def gather(self, method):
        used = (
            1000 * MIB
            + self.leaked
            + sum(size for tag, size in self.memory.items() if tag not in self.asleep)
        )
        memory = {"used": used, "weights": 1000 * MIB, "offloaded": 1000 * MIB * self.offloads}
        return [{"dp_rank": 0, "rank": 0, "checksums": {}, **memory}]

    def _choice(self, index, prompt, body, rank):
        rank = next(self.balancer) if rank is None else rank
        self.served[rank] += 1
        tokens = list(prompt.encode() if isinstance(prompt, str) else prompt)
        start = len(tokens)
        size = self.workers[0].limits.block_size
        blocks = {tuple(tokens[:end]) for end in range(size, start, size)}
        self.hits += size * max(0, len(blocks & self.blocks) - self.dropped_blocks)
        self.blocks |= blocks
        for _ in range(body["max_tokens"]):
            tokens += body.get("allowed_token_ids") or [self.says or 97 + _hash(tokens) % 26]
        assert len(tokens) <= self.workers[0].limits.max_model_len
        logprobs = [
            -_hash(tokens[max(0, at - 4) : at + 1]) / 2**30
            + self.error(SimpleNamespace(rank=rank, position=at, decode=at > start, body=body, index=index))
            for at in range(0 if body.get("echo") else start, len(tokens))
        ]
        ids = {"prompt_token_ids": tokens[:start], "token_ids": tokens[start:]}
        return {
            "index": index,
            "text": bytes(tokens[start:]).decode(),
            "logprobs": {"token_logprobs": logprobs},
            **ids,
        }


def _hash(tokens):
    return zlib.crc32(json.dumps(tokens).encode())


def toy_case(dtype="float32", quantization=None, **serve):
    model = SimpleNamespace(quantization=quantization, noise_ceiling=None, tasks=[], source="toy")
    facts = {"id": "toy-tp1", "model_name": "toy", "launcher": "serve", "cards": 1, "sleep": 0, "env": {}}
    return SimpleNamespace(
        model=model, dtype=dtype, serve=serve, additional_config={}, parallel=Parallel(), **facts
    )
