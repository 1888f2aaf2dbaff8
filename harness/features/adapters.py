"""LoRA adapters: each is what its merged weights are, and touches only its own requests."""

import copy
import uuid
from functools import partial

from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, CompletionClient
from harness.checks.logprobs import LogprobComparator
from harness.checks.reference import compare_document
from harness.checks.workloads import ANSWER_TOKENS, Workloads
from harness.errors import require
from harness.features.requests import NO_EFFECT
from harness.matrix.features import Features, in_model_folder
from harness.references.data import Reference
from harness.services.threads import at_once

_BASE = "the base model"
_SCORED_TOKENS = 256
_ROUNDS = 3  # requests for each model in the mixed batch
_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def check_adapters(workloads: Workloads, oracle: LogprobComparator, reference: Reference | None) -> None:
    """Check each adapter against transformers, then in a batch with the others and the base model."""
    clients = {_BASE: workloads.client}
    for name in Features(workloads.server.case).adapters:
        clients[f"the adapter {name}"] = client = _client_of(workloads, name)
        _check_alone(workloads, oracle, client, reference)
    _check_mixed_batch(workloads, oracle, clients)
    _check_prefix_cache(workloads, oracle, clients)
    if workloads.server.case.env.get(_SWITCH, "").strip().lower() in ("1", "true"):
        _check_reloading(workloads, oracle)


def _client_of(workloads: Workloads, name: str) -> CompletionClient:
    """Return a client whose requests name this adapter as their model."""
    server = copy.copy(workloads.server)
    server.name = name
    return CompletionClient(server)


def _score(workloads: Workloads, client: CompletionClient) -> list[float]:
    passage = workloads.excerpt(0, _SCORED_TOKENS)
    return client.score(passage, range(1, len(passage)), workloads.ranks[0])


def _check_alone(
    workloads: Workloads, oracle: LogprobComparator, client: CompletionClient, reference: Reference | None
) -> None:
    name, scores = client.server.name, _score(workloads, client)
    effect = oracle.diff(scores, _score(workloads, workloads.client))
    oracle.measured[f"the effect of {name}"] = effect.record()
    require(
        effect.mean > NO_EFFECT, f"The adapter {name} gives the base model's logprobs, so it is not applied."
    )
    if effect.within_noise:
        oracle.not_judged.append(f"the adapter {name} (its effect is smaller than the noise)")
    if not (reference and name in reference.adapters):
        oracle.not_judged.append(f"the adapter {name} against merged weights")
        return
    diff, _ = compare_document(oracle, dict(enumerate(scores, start=1)), reference.adapters[name])
    advice = "If the base model is right, suspect which layers get the adapter, its scale and its sharding."
    oracle.require_close(diff, f"the adapter {name}", "transformers with the adapter merged in", advice)


def _check_mixed_batch(
    workloads: Workloads, oracle: LogprobComparator, clients: dict[str, CompletionClient]
) -> None:
    """Requests end in turn, so rows move. With more adapters than `max-loras`, slots change hands too."""
    owners, calls = [], []
    longest = min(workloads.limits.max_num_batched_tokens + 8, len(workloads.document) // 2, 512)
    for rank in workloads.ranks:
        for number, name in enumerate(list(clients) * _ROUNDS):
            prompt = workloads.excerpt(number, (5, longest, 23)[number // len(clients)])
            owners.append(name)
            calls.append(partial(clients[name].generate, [prompt], 6 + 3 * (number % 5), rank))
    answers = at_once(calls)
    advice = "Alone it is right, so suspect which adapter each row gets, reused slots, and the prefix cache."
    for name, client in clients.items():
        own = [answer for owner, [answer] in zip(owners, answers, strict=True) if owner == name]
        _require_consistent(oracle, client, own, f"{name} in a mixed batch", advice)


def _check_prefix_cache(
    workloads: Workloads, oracle: LogprobComparator, clients: dict[str, CompletionClient]
) -> None:
    length = min(3 * workloads.limits.block_size, MAX_PROMPT_LOGPROBS - 2 * ANSWER_TOKENS) + 2
    prompt = workloads.excerpt(7, length)
    advice = "Each model got the same prompt in turn. Suspect a prefix cache that does not tell them apart."
    for name, client in clients.items():
        answers = client.generate([prompt], ANSWER_TOKENS, workloads.ranks[0])
        _require_consistent(oracle, client, answers, f"{name} on a cached prompt", advice)


def _require_consistent(
    oracle: LogprobComparator, client: CompletionClient, answers: list[Completion], subject: str, advice: str
) -> None:
    for answer in answers:  # one by one, since a batch could repeat its error
        client.prefetch_logprobs([answer.sequence], answer.rank)
    oracle.require_consistent(client, answers, subject, advice)


def _check_reloading(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Load each adapter in turn under one name, as a training loop does."""
    server, name = workloads.server, f"reloaded-{uuid.uuid4().hex[:8]}"
    advice = "It was loaded while the server ran. Suspect weights kept from the name's earlier adapter."
    for original, source in Features(server.case).adapters.items():
        path = in_model_folder(source, str(server.model_path))
        server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        scores = _score(workloads, _client_of(workloads, name))
        server.post("/v1/unload_lora_adapter", {"lora_name": name})
        diff = oracle.diff(scores, _score(workloads, _client_of(workloads, original)))
        oracle.require_close(diff, f"a copy of the adapter {original}", "those of the adapter", advice)
