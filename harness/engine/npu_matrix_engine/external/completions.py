"""OpenAI's completions, in terms of the offline `LLM`. It does not stream."""

from __future__ import annotations

from typing import Any, Callable

from transformers import AutoTokenizer
from vllm import SamplingParams

from npu_matrix_engine.external.calls import Failure, Generation

_SAMPLING = (
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
    *("n", "seed", "temperature", "top_p", "top_k", "min_p", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)


class Completions:
    def __init__(self, llm: Any, name: str, generate: Callable[[Generation], Any]) -> None:
        config = llm.llm_engine.vllm_config
        self._name = name
        self._generate = generate
        # Not the engine's, which it reconfigures as it goes, and which some releases cannot copy.
        self._tokenizer = AutoTokenizer.from_pretrained(
            config.model_config.tokenizer, trust_remote_code=config.model_config.trust_remote_code
        )
        self._defaults = config.model_config.get_diff_sampling_param()  # as `vllm serve` applies them
        self._context = config.model_config.max_model_len
        self._dp_size = config.parallel_config.data_parallel_size

    def tokenize(self, body: dict[str, Any]) -> list[int]:
        is_chat = "messages" in body
        text = self._render(body) if is_chat else body["prompt"]
        return list(
            self._tokenizer.encode(text, add_special_tokens=body.get("add_special_tokens", not is_chat))
        )

    def detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def complete(self, body: dict[str, Any], dp_rank: int) -> dict[str, Any]:
        """Whatever the engine would refuse is refused here: there it would fail the whole batch."""
        if body["model"] != self._name:
            raise Failure(404, f"The model `{body['model']}` does not exist.")
        if body.get("stream") or dp_rank not in range(self._dp_size):
            raise Failure(400, f"The external launcher does not stream, and has {self._dp_size} DP ranks.")
        prompts, sampling = self._prompts(body), self._sampling(body)
        if not all(0 < len(prompt) <= self._context - sampling.max_tokens for prompt in prompts):
            raise Failure(400, f"A prompt is empty, or with its answer exceeds {self._context} tokens.")
        salt = {"cache_salt": body["cache_salt"]} if "cache_salt" in body else {}
        inputs = [{"prompt_token_ids": prompt, **salt} for prompt in prompts]
        outputs = self._generate(Generation(inputs, sampling, dp_rank))
        choices: list[dict[str, Any]] = []
        for output in outputs:
            for answer in output.outputs:
                choices.append(self._choice(len(choices), output, answer, body))
        usage = {
            "prompt_tokens": sum(len(output.prompt_token_ids) for output in outputs),
            "completion_tokens": sum(len(choice["token_ids"]) for choice in choices),
        }
        return {"choices": choices, "usage": usage}

    def _render(self, body: dict[str, Any]) -> Any:
        options = {"add_generation_prompt": True, **body.get("chat_template_kwargs", {})}
        options.update(
            {name: body[name] for name in ("add_generation_prompt", "continue_final_message") if name in body}
        )
        return self._tokenizer.apply_chat_template(body["messages"], tokenize=False, **options)

    def _prompts(self, body: dict[str, Any]) -> list[list[int]]:
        if "messages" in body:
            return [self.tokenize(body)]
        given = body["prompt"]
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        return [self.tokenize({**body, "prompt": one}) if isinstance(one, str) else one for one in prompts]

    def _sampling(self, body: dict[str, Any]) -> Any:
        given = {name: body[name] for name in _SAMPLING if body.get(name) is not None}
        if body.get("logit_bias"):
            given["logit_bias"] = {int(token): bias for token, bias in body["logit_bias"].items()}
        logprobs = None if "messages" in body else body.get("logprobs")
        return SamplingParams(
            **{**self._defaults, "max_tokens": 16, **given},
            logprobs=logprobs,
            prompt_logprobs=logprobs if body.get("echo") else None,
        )

    def _choice(self, index: int, output: Any, answer: Any, body: dict[str, Any]) -> dict[str, Any]:
        choice = {
            "index": index,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
            "token_ids": list(answer.token_ids),
            "prompt_token_ids": output.prompt_token_ids,
        }
        if "messages" in body:
            return {**choice, "message": {"role": "assistant", "content": answer.text}}
        text, steps = answer.text, list(zip(answer.token_ids, answer.logprobs or ()))
        if body.get("echo"):
            text = self.detokenize(output.prompt_token_ids) + text
            steps = [*zip(output.prompt_token_ids, output.prompt_logprobs or ()), *steps]
        # The first token of a prompt has no logprob.
        logprobs = {
            "token_logprobs": [top[token].logprob if top else None for token, top in steps],
            "top_logprobs": [
                {f"token_id:{id}": one.logprob for id, one in top.items()} if top else None
                for _, top in steps
            ],
        }
        return {**choice, "text": text, "logprobs": logprobs}
