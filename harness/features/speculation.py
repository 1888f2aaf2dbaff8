"""Speculative decoding. A broken drafter leaves the answers right, so only the counters show it."""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from weakref import WeakKeyDictionary

from harness.accuracy.baselines import output_affecting_options
from harness.checks import text
from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, Tokens, join_pieces
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.features.requests import PLAIN_SAMPLING
from harness.matrix.features import Features
from harness.references import recorded
from harness.references.acceptance import Acceptance, AcceptanceBaseline
from harness.references.choice import Choice
from harness.services import completions
from harness.services.completions import Json
from harness.services.threads import at_once

_DRAFTS = "vllm:spec_decode_num_drafts_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"

_SHORT, _LONG = "short prompts", "long prompts"
_SHORT_PROMPTS = 16
_LONG_PROMPTS = 6
_LENGTH = 32  # of an answer
_MOST_SPARED = 32  # tokens of context left free, since a drafter stops where its drafts would not fit

_TOP_K = 4
_SAMPLED_LENGTH = 48
_SIGMAS = 5  # a healthy sampler goes beyond it once in a million runs
_SAMPLER_ROUNDING = 0.02  # of a probability

_MANY_DRAFTS = 60
_CHANCE = 0.02  # that a wrong guess is accepted, at most
# Any other key of the speculative config may make drafts shorter than `num_speculative_tokens`.
_FIXED_LENGTH_KEYS = {
    "method",
    "model",
    "num_speculative_tokens",
    "draft_tensor_parallel_size",
    "enforce_eager",
}

# These draft only where the text repeats itself.
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")

_at_start: WeakKeyDictionary[Workloads, Acceptance] = WeakKeyDictionary()


def check_speculation(workloads: Workloads, oracle: LogprobComparator, choice: Choice) -> None:
    """Check that drafts are accepted, as often in a batch as alone, and as often as in the baseline."""
    long_prompts, salt = _long_prompts(workloads), uuid.uuid4().hex
    measured = {
        _SHORT: _measure(workloads, [_short_prompts(workloads)]),
        _LONG: _measure(workloads, [[prompt] for prompt in long_prompts]),
    }
    _at_start[workloads] = measured[_SHORT]
    for name, acceptance in measured.items():
        oracle.measured[name] = {"drafts": acceptance.drafts, "accepted by position": acceptance.accepted}
    _require_accepted(workloads, oracle, measured)

    together = _measure(workloads, [long_prompts], salt)
    advice = "Suspect the drafter's inputs in a batch that mixes prompt chunks with drafts."
    _require_no_drop(workloads, together, measured[_LONG], "in a batch than for each prompt alone", advice)
    if workloads.limits.prefix_caching:
        cached = _measure(workloads, [long_prompts], salt)
        advice = "Suspect the drafter's own KV cache for the blocks that were hit."
        _require_no_drop(workloads, cached, together, "after a prefix cache hit than before", advice)
    _gate(workloads, oracle, choice, measured)


def check_speculation_lasts(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that the drafter is as good as it was when `check_speculation` ran on this server."""
    now = _measure(workloads, [_short_prompts(workloads)])
    oracle.measured[_SHORT] = {"drafts": now.drafts, "accepted by position": now.accepted}
    if workloads not in _at_start:
        oracle.not_judged.append("acceptance against the start of the run")
        return
    advice = "Suspect the drafter's weights, and state that the requests since then have left in it."
    _require_no_drop(workloads, now, _at_start[workloads], "at the end than at the start", advice)


def check_verification(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that with drafts, greedy tokens are still the likeliest and sampled ones keep their odds."""
    prompts, rank = _short_prompts(workloads), workloads.ranks[0]
    common = {**PLAIN_SAMPLING, "ignore_eos": True, "return_token_ids": True}
    common |= {"logprobs": 2 * _TOP_K, "return_tokens_as_token_ids": True}
    greedy_options = {**common, "max_tokens": _LENGTH}
    sampling = {**common, "max_tokens": _SAMPLED_LENGTH, "temperature": 1, "top_k": _TOP_K}

    def send(batch: Sequence[Tokens], options: Json) -> list[Completion]:
        choices = completions.complete_batch(workloads.server, batch, options, rank)
        return [join_pieces([choice], rank) for choice in choices]

    before = workloads.client.metrics()
    # A batch that is all greedy takes another path through the rejection sampler than a mixed one.
    greedy = send(prompts[:4], greedy_options)
    beside, sampled = at_once([partial(send, prompts[4:8], greedy_options), partial(send, prompts, sampling)])
    if not workloads.client.metrics().since(before, _DRAFTS):
        oracle.not_judged.append("logprobs of drafted tokens (asking for them turned drafting off)")

    for answer in greedy + beside:
        for position, (logprob, top) in enumerate(_steps(answer)):
            require(
                top[0] - logprob <= oracle.noise,
                f"Token {position} of a greedy answer has the logprob {logprob:.3f}, and the likeliest has "
                f"{top[0]:.3f}. Suspect the rejection sampler: it accepted a wrong draft.",
            )
    answers = greedy + beside + sampled[:4]
    advice = "Suspect the step that verifies drafts, and what rejected drafts leave in the caches."
    oracle.require_consistent(workloads.client, answers, "speculated answers", advice)
    _require_fair(oracle, sampled)


def _require_fair(oracle: LogprobComparator, sampled: Sequence[Completion]) -> None:
    """Count how often the likeliest token was drawn. Drafts propose it, so a bias shows there."""
    drawn, expected, variance, tokens = 0, 0.0, 0.0, 0
    for answer in sampled:
        for logprob, top in _steps(answer):
            allowed = [one for one in top if one >= top[_TOP_K - 1]]  # with ties, there are more than k
            require(
                logprob >= allowed[-1] - oracle.noise,
                f"With top_k={_TOP_K}, a token with the logprob {logprob:.3f} was drawn, below those of the "
                f"top {_TOP_K} ({allowed[-1]:.3f}). Suspect the rejection sampler's top-k.",
            )
            chance = allowed.count(top[0]) / sum(math.exp(one - top[0]) for one in allowed)
            drawn += logprob >= top[0]
            expected += chance
            variance += chance * (1 - chance)
            tokens += 1
    tolerance = _SIGMAS * math.sqrt(variance) + _SAMPLER_ROUNDING * tokens
    oracle.measured["likeliest token drawn"] = {"times": drawn, "expected": round(expected), "of": tokens}
    require(
        abs(drawn - expected) <= tolerance,
        f"Of {tokens} sampled tokens, {drawn} were the likeliest. Their logprobs predict {expected:.0f} "
        f"(tolerance {tolerance:.0f}). Suspect the rejection sampler: drafts must not change the odds.",
    )


def _steps(answer: Completion) -> list[tuple[float, list[float]]]:
    """Return each token's logprob, with those of the likeliest tokens in falling order."""
    tops = [sorted(top.values(), reverse=True) for top in answer.top]
    return list(zip(answer.logprobs, tops, strict=True))


def _short_prompts(workloads: Workloads) -> list[Tokens]:
    return [workloads.client.tokenize(opening) for opening in text.openings(_SHORT_PROMPTS)]


def _long_prompts(workloads: Workloads) -> list[Tokens]:
    longest = min(len(workloads.document), 2 * MAX_PROMPT_LOGPROBS) - _LENGTH - _MOST_SPARED
    lengths = [max(1, longest * share // _LONG_PROMPTS) for share in range(1, _LONG_PROMPTS + 1)]
    return [workloads.excerpt(start, length) for start, length in enumerate(lengths)]


def _measure(workloads: Workloads, batches: Sequence[Sequence[Tokens]], salt: str = "") -> Acceptance:
    """Send the batches in turn, and count. They ask for no logprobs, which can turn drafting off."""
    server = workloads.server
    options: Json = {**PLAIN_SAMPLING, "max_tokens": _LENGTH, "ignore_eos": True, "return_token_ids": True}
    options["cache_salt"] = salt or uuid.uuid4().hex
    answers = []
    before = workloads.client.metrics()
    for batch in batches:
        for choice in completions.complete_batch(server, batch, options, workloads.ranks[0]):
            count = len(choice["token_ids"])
            require(count == _LENGTH, f"Asked for {_LENGTH} tokens, and with drafts the server sent {count}.")
            answers.append(choice["token_ids"])
    after = workloads.client.metrics()
    accepted: list[int] = []
    while after.by_rank(_ACCEPTED, label := f'position="{len(accepted)}"'):
        accepted.append(after.since(before, _ACCEPTED, label))
    return Acceptance(drafts=after.since(before, _DRAFTS), accepted=accepted, answers=answers)


def _require_accepted(
    workloads: Workloads, oracle: LogprobComparator, measured: dict[str, Acceptance]
) -> None:
    case = workloads.server.case
    config = Features(case).speculation
    groups = {name: [acceptance] for name, acceptance in measured.items()}
    if config.get("method", config.get("model")) in _LOOKUP_METHODS:
        groups = {"any prompt": list(measured.values())}
    altered = output_affecting_options(case).keys() & {"dummy weights", "hf-overrides"}
    for name, group in groups.items():
        drafts = sum(one.drafts for one in group)
        require(drafts, f"The case has `speculative-config`, but by /metrics no draft was made for {name}.")
        accepted = sum(sum(one.accepted) for one in group)
        if altered and not accepted:
            oracle.not_judged.append(f"acceptance on {name} (the drafter was not trained for this model)")
            continue
        require(
            accepted,
            f"None of {drafts} drafts for {name} was accepted. Suspect the drafter's weights and inputs.",
        )


def _is_exact(workloads: Workloads) -> bool:
    server = workloads.server
    return server.engine.precision(server.case) == "float32"


def _require_no_drop(
    workloads: Workloads, now: Acceptance, before: Acceptance, when: str, advice: str
) -> None:
    drops = list(now.drops(before, _is_exact(workloads)))
    require(not drops, f"Fewer drafts are accepted {when}: {'; '.join(drops)}. {advice}")


def _gate(
    workloads: Workloads, oracle: LogprobComparator, choice: Choice, measured: dict[str, Acceptance]
) -> None:
    server, file = workloads.server, choice.acceptance
    new = AcceptanceBaseline(format=1, source=server.case.id, exact=_is_exact(workloads), workloads=measured)
    if file and file.accepted:
        drops = list(new.drops(AcceptanceBaseline.load(file.accepted)))
        require(
            not drops,
            f"Fewer drafts are accepted than in the baseline ({file.accepted}): {'; '.join(drops)}. If only "
            "later positions fell, suspect the positions, slots and hidden states of the drafter's steps.",
        )
        return
    _require_every_position(workloads, list(measured.values()))
    if file and file.recording:
        recorded.offer_acceptance(new, file, server.folder)
    else:
        oracle.not_judged.append("acceptance of drafts: no baseline")


def _require_every_position(workloads: Workloads, measured: Sequence[Acceptance]) -> None:
    """A drafter's later guesses are worse than its first, but not as bad as chance."""
    if not Features(workloads.server.case).speculation.keys() <= _FIXED_LENGTH_KEYS:
        return
    accepted = [sum(counts) for counts in zip(*(one.accepted for one in measured), strict=True)]
    for position, (earlier, count) in enumerate(pairwise(accepted), start=2):
        require(
            earlier < _MANY_DRAFTS or count > _CHANCE * earlier,
            f"{earlier} drafts were accepted up to position {position - 1}, and only {count} at position "
            f"{position}. Suspect the positions, slots and hidden states of the drafter's later steps.",
        )
