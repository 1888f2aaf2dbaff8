"""Faults in speculation, adapters, images and hybrid attention: one for each kind that a check aims at."""

from typing import Any

from faulty_workers import Healthy
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.core import kv_cache_utils
from vllm.v1.sample import rejection_sampler

_FILLER = 3  # a token that is no likelier than any other


class _SpoilsDrafts(Healthy):
    def inject(self, layer: Any) -> None:
        drafter = self.model_runner.drafter
        propose = drafter.propose

        def propose_and_spoil(*args: Any, **kwargs: Any) -> Any:
            drafts = propose(*args, **kwargs)
            self.spoil(drafts)
            return drafts

        drafter.propose = propose_and_spoil

    def spoil(self, drafts: Any) -> None:
        """Is given a row of drafts for each request."""


class WrongDraftsInBatch(_SpoilsDrafts):
    def spoil(self, drafts: Any) -> None:
        drafts[1:] = _FILLER


class WrongLaterDrafts(_SpoilsDrafts):
    def spoil(self, drafts: Any) -> None:
        drafts[:, 1:] = _FILLER


class DrafterWearsOut(_SpoilsDrafts):
    """A sampled batch leaves it broken for good."""

    is_broken = False

    def spoil(self, drafts: Any) -> None:
        batch = self.model_runner.input_batch
        self.is_broken |= batch.num_reqs > 1 and not batch.all_greedy
        if self.is_broken:
            drafts[:] = _FILLER


class AcceptsSampledDrafts(Healthy):
    def inject(self, layer: Any) -> None:
        draw = rejection_sampler.generate_uniform_probs
        rejection_sampler.generate_uniform_probs = lambda *args: 0.01 * draw(*args)


# With one card, the scheduler is in the worker's process.


class CacheIgnoresAdapter(Healthy):
    def inject(self, layer: Any) -> None:
        kv_cache_utils._gen_lora_extra_hash_keys = lambda request: []


class CacheIgnoresPixels(Healthy):
    def inject(self, layer: Any) -> None:
        kv_cache_utils._gen_mm_extra_hash_keys = lambda request, start, end, index: ([], index)


class WrongImageAfterChunk(Healthy):
    """The part of an image that follows the end of a prefill chunk is read one token late."""

    def inject(self, layer: Any) -> None:
        runner = self.model_runner
        gather = runner._gather_mm_embeddings

        def gather_shifted(step: Any) -> Any:
            embeddings, places = gather(step)
            resumed = [runner.requests[one] for one in step.scheduled_cached_reqs.req_ids]
            if embeddings and any(one.mm_features and not one.output_token_ids for one in resumed):
                embeddings[0] = embeddings[0].roll(1, 0)
            return embeddings, places

        runner._gather_mm_embeddings = gather_shifted


class ForgetsStateOnCacheHit(Healthy):
    """A request that starts from cached blocks starts with an empty recurrent state."""

    has_hit = False

    def inject(self, layer: Any) -> None:
        build = GDNAttentionMetadataBuilder.build

        def build_without_state(*args: Any, **kwargs: Any) -> Any:
            metadata = build(*args, **kwargs)
            if self.has_hit and metadata.has_initial_state is not None:
                metadata.has_initial_state[:] = False
            return metadata

        GDNAttentionMetadataBuilder.build = build_without_state

    def execute_model(self, step: Any) -> Any:
        self.has_hit = any(request.num_computed_tokens for request in step.scheduled_new_reqs)
        return super().execute_model(step)
