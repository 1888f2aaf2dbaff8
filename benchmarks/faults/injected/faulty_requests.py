"""Faults in how requests are sampled, scheduled and served. Each follows a public report, named beside it."""

import copy
import time
from typing import Any

from faulty_workers import Healthy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm.v1.worker import gpu_model_runner

_SHORTLIST = 64
_EXPERT_WEIGHTS = ("w13_weight", "w2_weight")
_REBALANCE_STEP = 650  # vllm-ascend collects loads for 600 steps, and plans for 50


class GreedyGetsShortlistIndex(Healthy):
    """vllm-ascend#16396: beside random requests, a greedy one gets an index into a shortlist for a token."""

    def inject(self, layer: Any) -> None:
        sampler = self.model_runner.sampler
        sample = sampler.sample

        def sample_wrongly(logits: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
            shortlist = logits.topk(_SHORTLIST, sorted=False).values
            tokens, logprobs = sample(logits, metadata, *args, **kwargs)
            if not (metadata.all_greedy or metadata.all_random):
                is_greedy = metadata.temperature == 0
                tokens[is_greedy] = shortlist.argmax(-1)[is_greedy].to(tokens.dtype)
            return tokens, logprobs

        sampler.sample = sample_wrongly


class KeepsAbortedBlocks(Scheduler):
    """vllm-ascend#16662, reported with a KV pool: an aborted request never frees its blocks."""

    def _free_request_blocks(self, request: Any) -> None:
        if request.status != RequestStatus.FINISHED_ABORTED:
            super()._free_request_blocks(request)


class ForgetsOutputOnResume(Healthy):
    """vllm-ascend#822: a preempted request is computed again without the tokens that it had generated."""

    def inject(self, layer: Any) -> None:
        runner = self.model_runner
        update_states = runner._update_states

        def update_and_forget(step: Any) -> Any:
            updated = update_states(step)
            batch = runner.input_batch
            for request in step.scheduled_cached_reqs.resumed_req_ids:
                row = batch.req_id_to_index[request]
                first, last = batch.num_prompt_tokens[row], batch.num_tokens_no_spec[row] - 1
                batch.token_ids_cpu[row, first:last] = 0
            return updated

        runner._update_states = update_and_forget


class AdapterSkipsLayers(Healthy):
    """vllm-ascend#11555: under TP, an adapter reaches only the attention's first projection."""

    def inject(self, layer: Any) -> None:
        for name, module in self.get_model().named_modules():
            if name.endswith(("o_proj", "gate_up_proj", "down_proj")):
                module.set_lora = lambda *args, **kwargs: None


class MasksInSchedulerOrder(Healthy):
    """vllm#19493, by its symptom: a request that moved in the batch gets a neighbour's grammar mask."""

    def inject(self, layer: Any) -> None:
        apply_masks = gpu_model_runner.apply_grammar_bitmask

        def apply_unsorted(step: Any, masks: Any, batch: Any, logits: Any) -> None:
            masks = copy.copy(masks)
            owners = masks.structured_output_request_ids
            masks.structured_output_request_ids = [one for one in batch.req_ids if one in owners]
            apply_masks(step, masks, batch, logits)

        gpu_model_runner.apply_grammar_bitmask = apply_unsorted


class MovesExpertsWithoutMap(Healthy):
    """vllm-ascend#9151, by its symptom: a rebalance moves one layer's experts, and not its routing table."""

    steps = 0

    def inject(self, layer: Any) -> None:
        self.experts = [weight for name, weight in layer.named_parameters() if name.endswith(_EXPERT_WEIGHTS)]

    def execute_model(self, step: Any) -> Any:
        if step.total_num_scheduled_tokens:
            self.steps += 1
            if self.steps == _REBALANCE_STEP:
                for weight in self.experts:
                    weight.data.copy_(weight.data.roll(1, 0))
        return super().execute_model(step)


class LastStageWaitsOnChunk(Healthy):
    """vllm-ascend#8468: under PP, a step that ends no prompt waits for a token that is never sent."""

    def execute_model(self, step: Any) -> Any:
        sizes = step.num_scheduled_tokens
        unfinished = 0
        for request in step.scheduled_new_reqs:
            unfinished += request.num_computed_tokens + sizes[request.req_id] < len(request.prompt_token_ids)
        if self.rank == 1 and sizes and unfinished == len(sizes):
            time.sleep(3600)
        return super().execute_model(step)
