"""Checks that each request of a mixed batch is sampled by its own options, and that each option works."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from harness.checks.client import Completion
from harness.checks.logprobs import LogprobComparator
from harness.checks.sampler import FALSE_ALARM, Pick, Trial, happens_too_often, picks_of
from harness.checks.traffic import Reply, ValidRequest, answers_of, send_all
from harness.checks.workloads import SINGLE_PROMPT, Workloads
from harness.errors import Findings, require
from harness.services.completions import Json, score_prompts

_TOP = 8  # logprobs of each step
_MOST_TOP = 20  # vLLM's default limit
_LENGTH = 8
_LONGER_LENGTH = 32
_PROMPT = 5
_BAD_WORDS = ("a", "a!")  # of one token, and of two different ones
_SEED_STEP = 1000  # vLLM gives the choices of a request the seeds that follow its own

_RESHAPING = {
    "logit_bias",
    "allowed_token_ids",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
}
_FLIPS_PER_NOISE = 3  # how often noise may change a seeded token, as a multiple of the noise
_FEWEST_CHANCES = 3  # before a repetition penalty that changed nothing is blamed

_RANDOM: dict[str, Json] = {
    "temperature 1": {"temperature": 1, "n": 3},
    "a low temperature": {"temperature": 0.25, "n": 4},
    "top-k": {"temperature": 2, "top_k": 2, "n": 6},
    "top-p": {"temperature": 1, "top_p": 0.1, "n": 2},
    "top-p after temperature": {"temperature": 0.3, "top_p": 0.5, "n": 2},
    "top-k and top-p": {"temperature": 0.8, "top_k": 5, "top_p": 0.9},
    "min-p": {"temperature": 0.7, "min_p": 0.5, "n": 2},
    "top-k past the vocabulary": {"temperature": 1, "top_k": 10**6, "seed": -1},
}
# Each of these may only give the likeliest token.
_AS_GREEDY: dict[str, Json] = {
    "greedy": {},
    "greedy with filters": {"top_k": 50, "top_p": 0.9, "seed": 1},
    "top-k of 1": {"temperature": 1.5, "top_k": 1},
    "a tiny top-p": {"temperature": 1, "top_p": 1e-6},
}
# A negative penalty favours earlier tokens, so it shows even on a model that never repeats itself.
_PENALTIES: dict[str, Json] = {
    "presence_penalty": {"presence_penalty": 2},
    "frequency_penalty": {"frequency_penalty": 1.5},
    "a negative presence_penalty": {"presence_penalty": -1},
    "a negative frequency_penalty": {"frequency_penalty": -2},
    "repetition_penalty": {"repetition_penalty": 1000},
    "a repetition_penalty below 1": {"repetition_penalty": 0.001},
}


def check_sampling(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check one batch that mixes all sampling options, and then batches in which all requests are alike."""
    client, requests = workloads.client, mixed_requests(workloads, _LENGTH)
    seeded = ValidRequest("a seed", workloads.excerpt(0, _PROMPT), rank=workloads.ranks[-1])
    options: Json = {"temperature": 1, "seed": 7, "n": 6, "max_tokens": 3, "logprobs": 1}
    twin = replace(seeded, options=options)
    replies = send_all(client, [twin, *requests, twin])
    first, *mixed, second = replies
    require_allowed_tokens(replies)
    # The sampler skips work that no request of a step needs, so these take other paths.
    alike = []
    for request in requests:
        if request.name in ("top-k", "top-p after temperature"):
            options = request.options | {"max_tokens": 2, "n": 8, "seed": request.options["seed"] + 100}
            alike += send_all(client, [replace(request, options=options)])
    if not workloads.server.engine.mixes_token_masks:
        oracle.measured["allowed_token_ids"] = "not in the mixed batch: this release mixes up their masks"
        options = {**twin.options, "allowed_token_ids": list(workloads.words)}
        alike += send_all(client, [replace(twin, name="allowed_token_ids", options=options)])
    require_allowed_tokens(alike)

    require_fair_draws(workloads, [first, *mixed, *alike])
    _require_same_tokens(workloads, oracle, first, second)
    _require_effects(workloads, oracle, [*mixed, *alike])
    advice = "They were sampled with mixed options. Suspect logprobs taken after penalties or temperature."
    oracle.require_consistent(client, [reply.answers[-1] for reply in mixed], "sampled answers", advice)


def check_sampling_without_logprobs(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check greedy requests beside random ones, when none asks for logprobs, as in most real traffic."""
    client, rank = workloads.client, workloads.ranks[-1]
    greedy, others = [], []
    for number, (name, options) in enumerate([*_AS_GREEDY.items()] * 2):
        prompt = workloads.excerpt(0, _PROMPT + number)
        greedy.append(ValidRequest(name, prompt, {**options, "max_tokens": 3 + number % 2}, rank))
    for options in ({"top_k": 20, "n": 2}, {"top_p": 0.9}):
        options = {"temperature": 1, "max_tokens": 5, **options}
        others.append(ValidRequest("random", workloads.excerpt(0, _PROMPT), options, rank))
    banned = _requests_with_bad_words(workloads)
    replies = send_all(client, [*greedy, *others, *banned])
    for reply in replies[len(greedy) + len(others) :]:
        _require_no_bad_word(reply)
    replies = replies[: len(greedy)]
    if "prompt_logprobs" in workloads.server.capabilities:
        _require_likeliest(workloads, oracle, replies)
    else:
        _require_as_in_greedy_batch(workloads, replies)


def mixed_requests(workloads: Workloads, length: int, first_seed: int = 0) -> list[ValidRequest]:
    """Return a request for each option. They end at different steps, so their rows move in the batch."""
    words, rank = list(workloads.words), workloads.ranks[-1]
    most_top = most_top_logprobs(workloads)
    kinds = {**_AS_GREEDY, **_RANDOM, **_PENALTIES}
    kinds["logit_bias"] = {"logit_bias": {words[0]: 100, words[1]: -100}}
    kinds["a small logit_bias"] = {"logit_bias": dict.fromkeys(workloads.excerpt(1, 24), 1.0)}
    if workloads.server.engine.mixes_token_masks:
        kinds["allowed_token_ids"] = {"temperature": 1, "allowed_token_ids": words}
        kinds["other allowed_token_ids"] = {"allowed_token_ids": words[:2]}
    kinds["no top logprobs"] = {"logprobs": 0}
    requests = []
    for number, (name, own) in enumerate(kinds.items()):
        if "speculation" in workloads.server.capabilities and own.keys() & {"min_p", "logit_bias"}:
            continue  # vLLM refuses them
        options = {"max_tokens": length - number % 3, "logprobs": _TOP, **own}
        prompt = workloads.excerpt(0, _PROMPT + number)
        if name in _PENALTIES:
            options |= {"max_tokens": length, "logprobs": _MOST_TOP}
            prompt = repetitive_prompt(workloads)
        if min(own.get("presence_penalty", 0), own.get("frequency_penalty", 0)) < 0:
            # It favours repeats, so it shows only where the model would soon leave the pattern.
            prompt = workloads.excerpt(0, 1) + tuple(words[:3]) * 2
        if name in _RANDOM and name != "temperature 1":
            options.setdefault("seed", first_seed + _SEED_STEP * number)
        options["logprobs"] = min(options["logprobs"], most_top)
        requests.append(ValidRequest(name, prompt, options, rank))
    if workloads.has_chat:  # that route has its own code to pass options on
        options = {
            "temperature": 2,
            "top_k": 2,
            "n": 2,
            "max_tokens": length,
            "logprobs": min(_TOP, most_top),
        }
        requests.append(ValidRequest("chat", SINGLE_PROMPT, options, rank))
    return requests


def require_allowed_tokens(replies: Sequence[Reply], circumstance: str = "in a mixed batch") -> None:
    """Raise a finding for each request that got a token that its options forbid."""
    findings = []
    for reply in replies:
        if problem := next(_problems(reply), None):
            findings.append(f"Request {reply.request} was sampled wrongly {circumstance}: {problem}.")
    if findings:
        raise Findings(findings)


def require_fair_draws(workloads: Workloads, replies: Sequence[Reply]) -> None:
    """Fail if random requests favour some tokens more than luck explains, or if their choices are copies."""
    trials: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for reply in replies:
        request = reply.request
        if not _is_drawn_freely(workloads, request):
            continue
        picks = picks_of(reply)
        for pick in picks:
            for event, trial in pick.trials():
                trials[f"with {request.name}", event].append(trial)
                trials["of all kinds", event].append(trial)
        for one, other in combinations(reply.answers, 2):
            if one.tokens == other.tokens:
                luck = math.prod(pick.most_probability() for pick in picks if pick.answer is one)
                require(
                    luck > FALSE_ALARM / 100,
                    f"Two choices of {request} are the same tokens, which has a chance of {luck:.1g}. "
                    "Suspect random numbers or a seed that they share.",
                )
    for (kind, event), own in trials.items():
        count, expected = sum(happened for _, happened in own), sum(chance for chance, _ in own)
        require(
            not happens_too_often(own),
            f"Random requests {kind} got {event} in {count} of {len(own)} steps, where the logprobs "
            f"predict {expected:.1f}. Suspect the temperature, a filter that cuts too much, or the random "
            "numbers.",
        )


def most_top_logprobs(workloads: Workloads) -> int:
    limit = int(workloads.server.case.serve.get("max-logprobs") or _MOST_TOP)
    return _MOST_TOP if limit < 0 else min(limit, _MOST_TOP)


def repetitive_prompt(workloads: Workloads) -> tuple[int, ...]:
    """Return a prompt after which a model keeps to few tokens, so that a penalty has some to act on."""
    return workloads.excerpt(0, 1) + tuple(workloads.words)[:2] * 8


def _requests_with_bad_words(workloads: Workloads) -> list[ValidRequest]:
    """Return chats with a bias for the very tokens of a word that they ban. Older completions take no ban."""
    if not workloads.has_chat or "speculation" in workloads.server.capabilities:
        return []
    requests = []
    for word in _BAD_WORDS:
        tokens = workloads.client.tokenize_piece(word)
        options: Json = {"bad_words": [word], "logit_bias": dict.fromkeys(tokens, 100)}
        options |= {"temperature": 2, "max_tokens": 4 * len(tokens)}
        requests.append(ValidRequest("bad_words", SINGLE_PROMPT, options, workloads.ranks[-1]))
    return requests


def _require_no_bad_word(reply: Reply) -> None:
    word = tuple(reply.request.options["logit_bias"])
    for answer in reply.answers:
        runs = [answer.tokens[start : start + len(word)] for start in range(len(answer.tokens))]
        require(
            word not in runs, f"Request {reply.request} got {answer.tokens}, which has the banned {word}."
        )


def _problems(reply: Reply) -> Iterator[str]:
    options = reply.request.settings
    for answer in reply.answers:
        if len(answer.tokens) != options["max_tokens"]:
            yield f"it got {len(answer.tokens)} tokens"
        sizes = {len(top) for top in answer.top}
        if not sizes <= {options["logprobs"], options["logprobs"] + 1} or len(answer.top) < len(
            answer.tokens
        ):
            yield f"its steps list {sorted(sizes)} top logprobs"
    for pick in picks_of(reply):
        if rule := pick.broken_rule():
            yield f"token {pick.position + 1} is {pick.token}, but {rule}"
        for token, bias in options.get("logit_bias", {}).items():
            if bias == 100 and pick.token != token:
                yield f"token {pick.position + 1} is {pick.token}, but `logit_bias` forces {token}"


def _is_drawn_freely(workloads: Workloads, request: ValidRequest) -> bool:
    """Return whether the request's tokens are independent draws from the model's own distribution."""
    options = request.options
    if not options.get("temperature") or options.keys() & _RESHAPING:
        return False
    if options.get("seed", -1) != -1:
        return True
    # Engines begin with the same random numbers, so unseeded choices on two of them may be copies.
    return (workloads.pinned or len(workloads.ranks) == 1) and not workloads.server.case.roles


def _require_same_tokens(workloads: Workloads, oracle: LogprobComparator, one: Reply, other: Reply) -> None:
    """Fail if two requests with one seed part more often than the model's noise explains."""
    trials: list[Trial] = []
    # Drafts use up random numbers, and how many are made depends on the batch.
    steps = 1 if "speculation" in workloads.server.capabilities else None
    for first, second in zip(one.answers, other.answers, strict=True):
        for token, twin in zip(first.tokens[:steps], second.tokens, strict=False):
            trials.append((_FLIPS_PER_NOISE * oracle.noise, token != twin))
            if token != twin:
                break
    parted = sum(happened for _, happened in trials)
    oracle.measured["choices that parted from their twin with the same seed"] = parted
    require(
        not happens_too_often(trials),
        f"{one.request} was sent twice, and {parted} of its {len(one.answers)} choices differ. "
        "Suspect that the seed is ignored, or that its generator serves another row of the batch.",
    )


def _require_effects(workloads: Workloads, oracle: LogprobComparator, replies: Sequence[Reply]) -> None:
    """Show that each penalty changed a token. Where the model gave it no chance, ask for longer answers."""
    changed = _count_changes(replies)
    longer = []
    for reply in replies:
        request = reply.request
        if request.name in _PENALTIES and not any(changed[option] for option in _PENALTIES[request.name]):
            options = request.options | {"max_tokens": _LONGER_LENGTH}
            longer.append(replace(request, prompt=workloads.excerpt(0, _LONGER_LENGTH), options=options))
    retried = send_all(workloads.client, longer)
    require_allowed_tokens(retried)
    changed.update(_count_changes(retried))
    oracle.measured["tokens changed by"] = dict(changed)
    for option, count in changed.items():
        if not count:
            oracle.not_judged.append(f"{option} (the model gave it nothing to change)")


def _count_changes(replies: Sequence[Reply]) -> Counter[str]:
    """Count, for each option, the greedy tokens that are not the likeliest."""
    changed: Counter[str] = Counter()
    for reply in replies:
        request, picks = reply.request, picks_of(reply)
        count = sum(pick.token != pick.likeliest for pick in picks)
        for option in sorted(request.options.keys() & _RESHAPING):
            changed[option] += count
        # For the other options, `Pick` knows the very token that must come.
        chances = sum(map(_repetition_penalty_must_act, picks))
        require(
            count or chances < _FEWEST_CHANCES,
            f"Request {request} got the likeliest token at every step, though the penalty was against it "
            f"in {chances} steps. Suspect that it is not applied, or not to the prompt's tokens.",
        )
    return changed


def _repetition_penalty_must_act(pick: Pick) -> bool:
    penalty = pick.options["repetition_penalty"]
    if penalty > 1:
        return pick.likeliest in pick.seen
    # Only a token that is listed has a logit near the best, which the penalty then lifts above it.
    return penalty < 1 and pick.likeliest not in pick.seen and not pick.seen.isdisjoint(pick.logprobs)


def _require_likeliest(workloads: Workloads, oracle: LogprobComparator, replies: Sequence[Reply]) -> None:
    answers = answers_of(replies)
    scores = score_prompts(workloads.server, [answer.sequence for answer in answers], answers[0].rank)
    picked, best = [], []
    for answer, score in zip(answers, scores, strict=True):
        for position in range(len(answer.prompt), len(answer.sequence)):
            picked.append(score["token_logprobs"][position])
            best.append(max(score["top_logprobs"][position].values()))
    advice = "They ran beside random requests, and none asked for logprobs. Suspect the sampler."
    oracle.require_close(oracle.diff(picked, best), "greedy tokens", "those of the likeliest tokens", advice)


def _require_as_in_greedy_batch(workloads: Workloads, replies: Sequence[Reply]) -> None:
    """Compare first tokens alone, and only most of them, since noise may flip a near tie."""
    answers: list[Completion] = answers_of(replies)
    requests = [replace(reply.request, options={"max_tokens": 1}) for reply in replies]
    alone = answers_of(send_all(workloads.client, requests))
    differing = sum(one.tokens[0] != other.tokens[0] for one, other in zip(answers, alone, strict=True))
    require(
        differing <= len(answers) // 2,
        f"{differing} of {len(answers)} greedy requests begin with another token beside random requests "
        "than in a greedy batch. Suspect the sampler.",
    )
