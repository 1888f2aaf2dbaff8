"""Images: the server sees in them what transformers sees, whatever it has cached or batched."""

import uuid
from dataclasses import replace
from functools import partial

from harness.checks.logprobs import LogprobComparator, clamp_noise, noise_range
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.features.requests import NO_EFFECT, PLAIN_SAMPLING, beside
from harness.matrix.features import Features
from harness.references.acceptance import common_start
from harness.references.data import ImageAnswer, Reference
from harness.references.images import ANSWER_TOKENS, SCORED_TOKENS, Question, questions
from harness.services import completions
from harness.services.completions import CHAT, Json
from harness.services.metrics import Metrics

_HITS = "vllm:mm_cache_hits_total"


def check_images(workloads: Workloads, oracle: LogprobComparator, reference: Reference | None) -> None:
    """Check images in a batch beside text, then each again from the caches, and all against transformers."""
    server = workloads.server
    asked = questions(Features(server.case).images)
    expected = reference.images if reference else []
    image_noise = clamp_noise(
        noise_range(server.case), reference.image_noise if reference and expected else None
    )
    oracle = replace(oracle, noise=max(oracle.noise, image_noise))

    # The text comes first, so that a chunk of the prefill is likely to end inside an image.
    prompts = [workloads.excerpt(9, min(workloads.limits.max_num_batched_tokens * 3 // 4, 256))]
    plain = partial(workloads.client.generate, prompts, 2 * ANSWER_TOKENS, workloads.ranks[0])
    batch = [partial(_ask, workloads, question, scored=True) for question in asked]
    texts, batched = beside(plain, batch)
    oracle.require_consistent(workloads.client, texts, "text beside images", "Suspect where embeddings go.")

    effect = oracle.diff(batched[0].prompt_logprobs, batched[1].prompt_logprobs)
    oracle.measured["the effect of another image"] = effect.record()
    require(
        effect.mean > NO_EFFECT,
        "Two different images gave the same logprobs. The model does not see them, or a cache mixes them up.",
    )
    if expected:
        advice = "If text alone is right, suspect the processor, the encoder, positions and chunk borders."
        for question, answer, truth in zip(asked, batched, expected, strict=True):
            _require_same(oracle, answer, truth, question.name, "transformers", advice)
    else:
        oracle.not_judged.append("images against transformers")

    before = workloads.client.metrics()
    advice = "Suspect the image caches, a prefix cache that ignores the pixels, or images in a batch."
    for question, first in zip(asked, batched, strict=True):
        again = _ask(workloads, question, scored=False)
        _require_same(oracle, again, first, f"{question.name}, sent again", "the first time", advice)
    _require_hit(workloads, oracle, before)

    # The image is cached by now and the prefix is not, so the encoder's output has to be found or made again.
    again = _ask(workloads, asked[0], scored=True, salt=uuid.uuid4().hex)
    _require_same(oracle, again, batched[0], "a cached image in a new prompt", "the first time", advice)


def _ask(workloads: Workloads, question: Question, *, scored: bool, salt: str | None = None) -> ImageAnswer:
    """A request that scores its prompt reads no prefix cache."""
    content: list[Json] = []
    for picture in question.pictures:
        content.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}})
    content.append({"type": "text", "text": question.text})
    body: Json = {"messages": [{"role": "user", "content": content}], **PLAIN_SAMPLING, "cache_salt": salt}
    body |= {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    if scored:
        body["prompt_logprobs"] = 0
    reply = completions.complete(workloads.server, CHAT, body, workloads.ranks[0])
    choice, prompt = reply["choices"][0], reply["prompt_token_ids"]
    scores = []
    if scored:
        for token, row in zip(
            prompt[-SCORED_TOKENS:], reply["prompt_logprobs"][-SCORED_TOKENS:], strict=True
        ):
            scores.append(row[str(token)]["logprob"])
    logprobs = [step["logprob"] for step in choice["logprobs"]["content"]]
    return ImageAnswer(prompt=prompt, prompt_logprobs=scores, tokens=choice["token_ids"], logprobs=logprobs)


def _require_same(
    oracle: LogprobComparator,
    seen: ImageAnswer,
    expected: ImageAnswer,
    subject: str,
    against: str,
    advice: str,
) -> None:
    require(
        seen.prompt == expected.prompt,
        f"With {subject}, the prompt's {len(seen.prompt)} tokens are not the {len(expected.prompt)} of "
        f"{against}: they part at token {common_start(seen.prompt, expected.prompt)}. Suspect the processor.",
    )
    if seen.prompt_logprobs:
        diff = oracle.diff(seen.prompt_logprobs, expected.prompt_logprobs)
        oracle.require_close(diff, f"the text after {subject}", against, advice)
    # Where two greedy answers part, both tokens were the likeliest, so their logprobs still agree.
    shared = min(common_start(seen.tokens, expected.tokens) + 1, len(seen.tokens), len(expected.tokens))
    diff = oracle.diff(seen.logprobs[:shared], expected.logprobs[:shared])
    oracle.require_close(diff, f"the answer to {subject}", against, advice)


def _require_hit(workloads: Workloads, oracle: LogprobComparator, before: Metrics) -> None:
    case = workloads.server.case
    if case.serve.get("mm-processor-cache-gb") == 0:
        return
    if not before.by_rank(_HITS):
        oracle.not_judged.append(f"hits of the image cache (this vLLM has no {_HITS})")
        return
    hits = oracle.measured["cached images"] = workloads.client.metrics().since(before, _HITS)
    require(hits, f"The image cache is on, yet images that were sent twice did not move {_HITS}.")
