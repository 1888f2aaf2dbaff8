"""What a right sampler may pick, worked out from a request's options and the top logprobs of each step.

Those logprobs come from the very logits that the sampler read, so the model's noise plays no part here.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.checks.client import Completion
from harness.checks.traffic import Reply
from harness.services.completions import Json

_ROUNDING = 2e-3  # within which two scores may be equal, or a sum of probabilities may be off

# A right sampler fails one test of chance this rarely. A case makes under 100 of them in the `pr` tier.
FALSE_ALARM = 1e-8
_ODDS = (2, 4, 16, 256, 1e6)  # how many times too often a wrong sampler may pick a kind of token

Trial = tuple[float, bool]  # the most that an event's probability can be, and whether it happened


def happens_too_often(trials: Sequence[Trial]) -> bool:
    """Return whether luck cannot explain the events.

    The mean likelihood ratio over `_ODDS` is an e-value. By Ville's inequality it reaches 1 / `FALSE_ALARM`
    with at most that probability, even though each trial depends on the tokens before it.
    """
    logs = []
    for odds in _ODDS:
        log_ratio = 0.0
        for probability, happened in trials:
            log_ratio += happened * math.log(odds) - math.log1p(min(1, probability) * (odds - 1))
        logs.append(log_ratio)
    return max(logs) - math.log(len(_ODDS)) > -math.log(FALSE_ALARM)


@dataclass(frozen=True)
class Pick:
    """One token that the sampler picked."""

    options: Json
    answer: Completion
    position: int

    @property
    def token(self) -> int:
        return self.answer.tokens[self.position]

    @cached_property
    def logprobs(self) -> dict[int, float]:
        return dict(self.answer.top[self.position])

    @cached_property
    def likeliest(self) -> int:
        return max(self.logprobs, key=self.logprobs.__getitem__)

    @cached_property
    def seen(self) -> set[int]:
        """Return the tokens that the repetition penalty applies to. The other two ignore the prompt."""
        return {*self.answer.prompt, *self.answer.tokens[: self.position]}

    @cached_property
    def scores(self) -> dict[int, float]:
        """Return the logprobs after the mask, the bias and the two penalties that are subtracted."""
        options = self.options
        counts = Counter(self.answer.tokens[: self.position])
        allowed, bias = options.get("allowed_token_ids"), options.get("logit_bias", {})
        scores = {}
        for token, logprob in self.logprobs.items():
            if allowed is None or token in allowed:
                penalty = options.get("frequency_penalty", 0) * counts[token]
                penalty += options.get("presence_penalty", 0) * (token in counts)
                scores[token] = logprob + bias.get(token, 0) - penalty
        return scores

    @cached_property
    def rivals(self) -> list[int]:
        """Return the tokens that surely ranked above the one picked."""
        scores, repetition = self.scores, self.options["repetition_penalty"]
        rivals = [token for token, score in scores.items() if score > scores[self.token] + _ROUNDING]
        # That penalty scales logits, which logprobs do not give away. Only its direction is known.
        if repetition > 1 and self.token not in self.seen:
            return [token for token in rivals if token not in self.seen]
        if repetition < 1 and self.token in self.seen:
            return [token for token in rivals if token in self.seen]
        return rivals

    def broken_rule(self) -> str:
        """Return why the token may not be picked, or "" if it may."""
        options = self.options
        if self.logprobs.get(self.token) != self.answer.logprobs[self.position]:
            return "its logprob is not the one that `top_logprobs` has for it"
        if self.token not in self.scores:
            return "it is not among `allowed_token_ids`"
        if not self.rivals:
            return ""
        best = max(self.rivals, key=self.scores.__getitem__)
        lead = self.scores[best] - self.scores[self.token]
        if options["temperature"] == 0:
            return f"a greedy request must get the best token, and {best} is better by {lead:.3g}"
        if 0 < options["top_k"] <= len(self.rivals):
            return f"{len(self.rivals)} tokens or more are better, which `top_k` forbids"
        if options["min_p"] and (lead - _ROUNDING) / options["temperature"] > -math.log(options["min_p"]):
            return f"token {best} is better by {lead:.3g}, which `min_p` forbids"
        if options["top_p"] < 1 and (mass := self._least_mass(self.rivals)) > options["top_p"] + _ROUNDING:
            return f"better tokens hold {mass:.3g} of the probability, which `top_p` forbids"
        return ""

    def trials(self) -> Iterator[tuple[str, Trial]]:
        """Yield events with their probabilities, for a request with neither mask, bias nor penalty."""
        options, token, head = self.options, self.token, self._head
        is_unfiltered = not options["top_k"] and options["top_p"] == 1 and not options["min_p"]
        if is_unfiltered and options["temperature"] == 1:
            mass = sum(math.exp(self.logprobs[one]) for one in head)
            yield from _both_ways("one of the top tokens", mass, token in head)
            if self.position and (last := self.answer.tokens[self.position - 1]) not in head:
                yield "the token before it", (math.exp(self._floor), token == last)
        elif is_unfiltered and options["temperature"] < 1:
            yield "an unlikely token", (1 - self._least_mass(head) + _ROUNDING, token not in head)
        # Given that the pick is one of these, their odds are exact, whatever else was allowed.
        sure = self._surely_allowed()
        if len(sure) > 1 and token in sure:
            total = sum(map(self._weight, sure))
            yield from _both_ways("the likeliest token", self._weight(sure[0]) / total, token == sure[0])
            if len(sure) > 2:
                share = self._weight(sure[-1]) / total
                yield from _both_ways("the least likely token that is allowed", share, token == sure[-1])

    def most_probability(self) -> float:
        """Return an upper bound of the probability with which a right sampler picks this token."""
        if self.options["temperature"] == 1 and self.options["top_p"] == 1 and not self.options["top_k"]:
            return 1.0 if self.options["min_p"] else math.exp(self.logprobs[self.token])
        return self._weight(self.token) / sum(map(self._weight, {self.token, *self._surely_allowed()}))

    @cached_property
    def _floor(self) -> float:
        """Return a logprob that no unlisted token exceeds. Chat lists one token less than it is asked for."""
        ranked = sorted(self.logprobs.values(), reverse=True)
        return ranked[max(0, min(self.options["logprobs"] - 1, len(ranked)) - 1)]

    @cached_property
    def _head(self) -> list[int]:
        """Return the tokens that are listed whichever is picked, the likeliest first."""
        head = [token for token, logprob in self.logprobs.items() if logprob > self._floor]
        return sorted(head, key=lambda token: (-self.logprobs[token], token))

    def _weight(self, token: int) -> float:
        return self._weight_of(self.logprobs[token])

    def _weight_of(self, logprob: float) -> float:
        return math.exp((logprob - self.logprobs[self.likeliest]) / self.options["temperature"])

    def _least_mass(self, tokens: Sequence[int]) -> float:
        """Return a lower bound of the tokens' probability at a temperature of at most 1.

        It is a share of the whole vocabulary, as in vllm-ascend's own top-p. vLLM's takes top-k first.
        """
        unlisted = max(0.0, 1 - sum(map(math.exp, self.logprobs.values())))
        total = sum(map(self._weight, self.logprobs))
        total += unlisted / math.exp(self._floor) * self._weight_of(self._floor)
        return sum(map(self._weight, tokens)) / total

    def _surely_allowed(self) -> list[int]:
        options, head = self.options, self._head
        total = sum(map(self._weight, head[: options["top_k"] or None]))
        if options["temperature"] == 1 and not options["top_k"]:
            total = math.exp(-self.logprobs[self.likeliest])
        sure = []
        for token in head:
            ahead = [one for one in head if one != token and self._is_level_or_above(one, token)]
            if 0 < options["top_k"] <= len(ahead) or self._weight(token) < options["min_p"] * 1.01:
                break
            if sum(map(self._weight, ahead)) / total > options["top_p"] - _ROUNDING:
                break
            sure.append(token)
        return sure

    def _is_level_or_above(self, token: int, other: int) -> bool:
        return self.logprobs[token] > self.logprobs[other] - _ROUNDING


def picks_of(reply: Reply) -> list[Pick]:
    settings = reply.request.settings
    return [Pick(settings, answer, at) for answer in reply.answers for at in range(len(answer.tokens))]


def _both_ways(event: str, probability: float, happened: bool) -> Iterator[tuple[str, Trial]]:
    yield event, (probability + _ROUNDING, happened)
    yield f"another than {event}", (1 - probability + _ROUNDING, not happened)
