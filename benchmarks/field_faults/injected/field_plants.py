"""A vLLM plugin that plants the fault which the server's command line names. Only the engine imports this.

Each plant has the name of its fault in the catalog. Where the CPU lacks the code that crashed, the plant
raises the reported error under the reported condition.
"""

import functools
import itertools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from npu_matrix_engine.cpu.worker import Worker
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion import serving as chat
from vllm.entrypoints.openai.completion import serving as completion
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm.v1.sample import rejection_sampler, sampler
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.sample.thinking_budget_state import ThinkingBudgetStateHolder
from vllm.v1.worker import gpu_model_runner
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

Function = Callable[..., Any]
PLANTS: dict[str, Callable[[], None]] = {}


@functools.cache  # a forked process already has its parent's plant
def register() -> None:
    # Not a variable: cases share a warm interpreter only if their environments are equal.
    if named := re.search(r'"field_fault": ?"(\w+)"', " ".join(sys.argv)):
        PLANTS[named[1]]()
        print(f"field fault installed: {named[1]}", flush=True)


@functools.cache
def triggered() -> None:
    print("field fault triggered", flush=True)


def fail(error: Exception) -> None:
    triggered()
    raise error


def plant(install: Callable[[], None]) -> None:
    PLANTS[install.__name__] = install


def wraps(owner: Any, name: str) -> Callable[[Function], None]:
    """Replace a function or method with one that gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(faulty: Function) -> None:
        setattr(owner, name, lambda *args, **kwargs: faulty(original, *args, **kwargs))

    return replace


def note_difference(healthy: Any, faulty: Any) -> None:
    if not torch.equal(healthy, faulty):
        triggered()


@plant
def bad_words_offset() -> None:
    drafts: list[int] = []  # how many each request has, while they are verified

    def ban(original: Function, logits: Any, words: Any, histories: Any, counts: Any, *args: Any) -> None:
        shifted = []
        for history, count in zip(histories, counts, strict=False):
            committed = len(history) - count
            shifted.append(history[:committed] + history[committed - 1 : -1] if count else history)
        healthy = logits.clone()
        original(healthy, words, histories, *args)
        original(logits, words, shifted, *args)
        note_difference(healthy, logits)

    @wraps(rejection_sampler.RejectionSampler, "forward")
    def verify(original: Function, self: Any, metadata: Any, *args: Any) -> Any:
        drafts[:] = metadata.num_draft_tokens
        output = original(self, metadata, *args)
        drafts.clear()
        return output

    @wraps(rejection_sampler, "apply_bad_words_with_drafts")
    def on_drafts(original: Function, logits: Any, words: Any, histories: Any, counts: Any) -> None:
        ban(original, logits, words, histories, [place for count in counts for place in range(count)], counts)

    @wraps(sampler, "apply_bad_words")
    def on_bonus(original: Function, logits: Any, words: Any, histories: Any) -> None:
        ban(original, logits, words, histories, drafts or [0] * len(histories))


@plant
def drafts_always_accepted() -> None:
    @wraps(torch.ops._C, "rejection_random_sample_kernel_impl")
    def accept(original: Function, output: Any, *args: Any) -> None:
        healthy = output.clone()
        original(healthy, *args)
        original(output, *args[:6], torch.full_like(args[6], 1e-37), *args[7:])  # the random thresholds
        note_difference(healthy, output)


@plant
def thinking_budget_ignored() -> None:
    @wraps(ThinkingBudgetStateHolder, "apply_to_logits")
    def ignore(original: Function, self: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        note_difference(original(self, logits.clone(), *args, **kwargs), logits)
        return logits


@plant
def expert_loaders_lost() -> None:
    @wraps(Worker, "reload_weights")
    def reload(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        if any(hasattr(layer, "w13_weight") for layer in self.get_model().modules()):
            fail(AttributeError("'Parameter' object has no attribute 'weight_loader'"))
        original(self, *args, **kwargs)


@plant
def mixed_grammar_backends() -> None:
    @wraps(Scheduler, "_handle_blocked_waiting_request")
    def promote(original: Function, self: Any, request: Any) -> Any:
        structured = request.structured_output_request
        if structured and isinstance(structured.grammar, Exception):
            fail(structured.grammar)
        return original(self, request)


@plant
def block_table_overflow() -> None:
    @wraps(GPUModelRunner, "_prepare_inputs")
    def prepare(original: Function, self: Any, step: Any, scheduled: Any) -> Any:
        # In blocks of 32 tokens: a hybrid model's own blocks are too wide for so short a context.
        lengths = self.input_batch.num_computed_tokens_cpu[: len(scheduled)] + scheduled
        if lengths.max() + 32 * self.num_spec_tokens > self.max_model_len:
            fail(ValueError("could not broadcast input array from shape (2,) into shape (0,)"))
        return original(self, step, scheduled)


@plant
def reasoning_usage_error() -> None:
    def answer(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.parser_cls is not None:
            fail(AttributeError("'Parser' object has no attribute 'count_reasoning_tokens'"))
        return original(self, *args, **kwargs)

    wraps(chat.OpenAIServingChat, "chat_completion_full_generator")(answer)
    wraps(chat.OpenAIServingChat, "chat_completion_stream_generator")(answer)


@plant
def grammar_never_scheduled() -> None:
    @wraps(Scheduler, "_handle_blocked_waiting_request")
    def promote(original: Function, self: Any, request: Any) -> Any:
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            triggered()
            return False
        return original(self, request)


@plant
def inline_system_refused() -> None:
    @wraps(AnthropicServingMessages, "create_messages")
    async def create(original: Function, self: Any, request: Any, *args: Any) -> Any:
        if any(message.role == "system" for message in request.messages):
            triggered()
            return self.create_error_response("Input should be 'user' or 'assistant'")
        return await original(self, request, *args)


@plant
def drafter_skipped_on_one_rank() -> None:
    @wraps(GPUModelRunner, "_input_fits_in_drafter")
    def fits(original: Function, self: Any, metadata: Any) -> Any:
        def skip_once(*args: Any, **kwargs: Any) -> None:
            triggered()
            del self.drafter.dummy_run

        fitting = original(self, metadata)
        if not fitting:
            self.drafter.dummy_run = skip_once  # the run that keeps this rank in step with the others
        return fitting


@plant
def sampling_without_top_k() -> None:
    @wraps(TopKTopPSampler, "forward_cpu")
    def sample(original: Function, self: Any, logits: Any, generators: Any, k: Any, p: Any) -> Any:
        if k is None:
            fail(TypeError("topk(): argument 'k' must be int, not NoneType"))
        return original(self, logits, generators, k, p)


@plant
def zero_cached_tokens_omitted() -> None:
    def details(original: Function, **counts: Any) -> Any:
        if counts["cached_tokens"] == 0:
            triggered()
            return None
        return original(**counts)

    wraps(chat, "PromptTokenUsageInfo")(details)
    wraps(completion, "PromptTokenUsageInfo")(details)


@plant
def empty_tool_calls() -> None:
    @wraps(chat.ChatCompletionResponse, "model_dump")
    def dump(original: Function, self: Any, **kwargs: Any) -> Any:
        body = original(self, **kwargs)
        for choice in body["choices"]:
            if "tool_calls" not in choice["message"]:
                triggered()
                choice["message"]["tool_calls"] = []
        return body


@plant
def drafter_past_its_length() -> None:
    @wraps(GPUModelRunner, "_input_fits_in_drafter")
    def fits(original: Function, self: Any, metadata: Any) -> bool:
        if not original(self, metadata):
            fail(IndexError("index out of range in the drafter's positions"))
        return True


@plant
def window_ignored_in_prefill() -> None:
    @wraps(CPUAttentionMetadataBuilder, "build")
    def build(original: Function, self: Any, common_prefix_len: int, common_attn_metadata: Any) -> Any:
        self.window_size = self._group_sliding_window() if common_attn_metadata.max_query_len == 1 else -1
        return original(self, common_prefix_len, common_attn_metadata)

    @wraps(CPUAttentionBackendImpl, "forward")
    def attend(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        metadata, window = args[5], self.sliding_window
        if metadata is not None and metadata.max_query_len > 1:
            self.sliding_window = -1
            if 0 < window < metadata.max_seq_len:
                triggered()
        output = original(self, *args, **kwargs)
        self.sliding_window = window
        return output


@plant
def forced_tool_without_content() -> None:
    @wraps(chat.OpenAIServingChat, "chat_completion_full_generator")
    async def answer(original: Function, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        response = await original(self, request, *args, **kwargs)
        if request.tool_choice not in (None, "none", "auto"):
            for choice in getattr(response, "choices", ()):
                if choice.message.reasoning and not (choice.message.content or choice.message.tool_calls):
                    fail(AssertionError("content is None"))
        return response


def fail_on_batch(is_faulty: Callable[[Any, Any, int], Any], error: Exception) -> None:
    """The condition gets each request's computed and scheduled tokens, and the width of a decode step."""

    @wraps(GPUModelRunner, "_prepare_inputs")
    def prepare(original: Function, self: Any, step: Any, scheduled: Any) -> Any:
        computed = self.input_batch.num_computed_tokens_cpu[: len(scheduled)]
        if is_faulty(computed, scheduled, self.num_spec_tokens + 1):
            fail(error)
        return original(self, step, scheduled)


@plant
def short_and_long_prompts() -> None:
    fail_on_batch(
        lambda computed, scheduled, width: not computed.any() and scheduled.min() <= width < scheduled.max(),
        RuntimeError("the attention kernel got a query in the wrong layout"),
    )


@plant
def penalties_miss_the_output() -> None:
    @wraps(sampler, "apply_all_penalties")
    def penalize(original: Function, logits: Any, *args: Any) -> Any:
        healthy = original(logits.clone(), *args)
        logits = original(logits, *args[:-1], [[] for _ in args[-1]])
        note_difference(healthy, logits)
        return logits


@plant
def drafts_verified_as_a_block() -> None:
    @wraps(torch.ops._C, "rejection_random_sample_kernel_impl")
    def accept(original: Function, output: Any, *args: Any) -> None:
        ends, drafts, _, probabilities, _, _, randoms, _, longest, *_ = args
        thresholds = randoms.clone()
        chances = probabilities[torch.arange(len(drafts)), drafts.long()]
        for start, end in itertools.pairwise([0, *ends.tolist()] if longest >= 3 else []):
            passed = chances[start:end].cumprod(0) >= randoms[start:end].cumprod(0)
            up_to_last_pass = passed.flip(0).cumsum(0).flip(0) > 0
            thresholds[start:end] = torch.where(up_to_last_pass, 1e-37, 2.0)
        healthy = output.clone()
        original(healthy, *args)
        original(output, *args[:6], thresholds, *args[7:])
        note_difference(healthy, output)


@plant
def only_short_prompts() -> None:
    fail_on_batch(
        lambda computed, scheduled, width: not computed.any() and scheduled.max() <= width,
        RuntimeError("the attention kernel got a query in the wrong layout"),
    )


@plant
def logprobs_under_speculation() -> None:
    @wraps(rejection_sampler.RejectionSampler, "_get_logprobs_tensors")
    def gather(*args: Any) -> None:
        fail(TypeError("LogprobsLists given where cu_num_tokens was expected"))


@plant
def one_draft_in_a_wide_batch() -> None:
    @wraps(rejection_sampler, "rejection_sample")
    def verify(original: Function, drafts: Any, counts: Any, *args: Any, **kwargs: Any) -> Any:
        # Each of the chip's 48 vector cores takes a power of two of requests, past the batch's end.
        each = 1 << ((len(counts) - 1) // 48).bit_length()
        if set(counts) == {1} and args[5].all_greedy and 48 < len(counts) < 48 * each:
            fail(RuntimeError("the kernel wrote out of bounds"))
        return original(drafts, counts, *args, **kwargs)


@plant
def softmax_twice() -> None:
    @wraps(rejection_sampler, "apply_sampling_constraints")
    def constrain(original: Function, logits: Any, ends: Any, sampling: Any) -> Any:
        if sampling.all_greedy:
            return original(logits, ends, sampling)
        triggered()
        return original(logits, ends, sampling).softmax(-1)


@plant
def logits_taken_for_probabilities() -> None:
    class Logits(torch.Tensor):  # type: ignore[misc]
        def softmax(self, *args: Any, **kwargs: Any) -> Any:
            triggered()
            return self.as_subclass(torch.Tensor)

    @wraps(rejection_sampler, "rejection_sample")
    def verify(original: Function, *args: Any, **kwargs: Any) -> Any:
        logits = args[5] if args[7].all_greedy else args[5].as_subclass(Logits)
        return original(*args[:5], logits, *args[6:], **kwargs)


@plant
def window_output_not_written() -> None:
    @wraps(CPUAttentionBackendImpl, "forward")
    def attend(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        if self.sliding_window > 0 and args[5] is not None and args[5].max_query_len == 1:
            triggered()
            output.zero_()
        return output


@plant
def grammar_in_a_mixed_batch() -> None:
    @wraps(gpu_model_runner, "apply_grammar_bitmask")
    def mask(original: Function, step: Any, grammars: Any, batch: Any, logits: Any) -> None:
        if len(grammars.structured_output_request_ids) < batch.num_reqs:
            fail(TypeError("apply_token_bitmask_inplace_cpu(): incompatible function arguments"))
        original(step, grammars, batch, logits)


@plant
def greedy_taken_for_random() -> None:
    rejection_sampler.GREEDY_TEMPERATURE = -1

    @wraps(rejection_sampler, "apply_sampling_constraints")
    def constrain(original: Function, logits: Any, ends: Any, sampling: Any) -> Any:
        if not (sampling.all_greedy or sampling.all_random):
            triggered()
        return original(logits, ends, sampling)


@plant
def experts_reduced_twice() -> None:
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    @wraps(Qwen3MoeSparseMoeBlock, "forward")
    def mix(original: Function, *args: Any, **kwargs: Any) -> Any:
        triggered()
        return tensor_model_parallel_all_reduce(original(*args, **kwargs))


@plant
def hybrid_slots_overwritten() -> None:
    @wraps(CPUAttentionBackendImpl, "do_kv_cache_update")
    def store(original: Function, *args: Any) -> None:
        triggered()
        original(*args[:-1], torch.zeros_like(args[-1]))  # the linear attention layers' slots


@plant
def drafts_beside_a_prefill() -> None:
    def is_mixed(computed: Any, scheduled: Any, width: int) -> Any:
        return scheduled.max() > width and ((computed > 0) & (scheduled == width)).any()

    fail_on_batch(is_mixed, RuntimeError("the attention kernel got a query in the wrong layout"))
