"""A trained model with simulated W8A8, run by the engine's interpreter: one JSON request to a line.

Weights have a scale for each row. Attention's inputs have one static scale from a calibration, and the
MLP's have a scale for each token. Every layer's output is rounded to bfloat16.
"""

import json
import sys
from typing import Any

import torch
import transformers

_ROW_PARALLEL = ("o_proj", "down_proj")


def round_to_int8(values: Any) -> Any:
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (values / scale).round() * scale


class Linear(torch.nn.Module):  # type: ignore[misc]
    """Computes in float32, since bfloat16 is slow on most CPUs and an NPU accumulates exactly."""

    def __init__(self, name: str, weight: Any) -> None:
        super().__init__()
        self.name = name
        self.weight = weight.float() if name == "lm_head" else round_to_int8(weight.float())
        self.limits: tuple[float, float] | None = None  # None while it is calibrated
        self.ranks = 1
        self.misread = False

    def forward(self, inputs: Any) -> Any:
        inputs = inputs.float()
        if self.name == "lm_head" or self.limits is None:
            self.limits = (inputs.min().item(), inputs.max().item())
            return (inputs @ self.weight.T).bfloat16()
        ranks = self.ranks if self.name.endswith(_ROW_PARALLEL) else 1
        shards = list(self.weight.chunk(ranks, 1))
        if self.misread:  # the last rank stores 16 x 16 tiles, as NZ does, and its kernel reads rows
            rows, columns = shards[-1].shape
            tiles = shards[-1].reshape(rows // 16, 16, columns // 16, 16).permute(2, 0, 1, 3)
            shards[-1] = tiles.reshape(rows, columns)
        total = 0
        for part, shard in zip(inputs.chunk(ranks, -1), shards, strict=True):
            total = total + (self.quantize(part, *self.limits) @ shard.T).bfloat16()
        return total

    def quantize(self, inputs: Any, low: float, high: float) -> Any:
        if "mlp" in self.name:
            return round_to_int8(inputs)
        scale = (high - low) / 255
        return (inputs.clamp(low, high) / scale).round() * scale


class Simulation:
    def __init__(self, path: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).eval()
        self.layers = []
        for name, module in list(self.model.named_modules()):
            if isinstance(module, torch.nn.Linear):
                self.layers.append(Linear(name, module.weight))
                self.model.set_submodule(name, self.layers[-1])

    def tokenize(self, text: str) -> Any:
        return self.tokenizer(text)["input_ids"]

    def calibrate(self, text: str, seed: int) -> None:
        torch.manual_seed(seed)
        for layer in self.layers:
            layer.limits = None
        self.model(torch.tensor([self.tokenize(text)]), logits_to_keep=1)

    def arrange(self, ranks: int, misread: str) -> None:
        for layer in self.layers:
            layer.ranks = ranks
            layer.misread = bool(misread) and layer.name.endswith(misread)

    def prompt_logprobs(self, sequences: list[list[int]]) -> list[list[float]]:
        """Return each token's logprob. Sequences run one by one, so a batch adds no noise here."""
        scores = []
        for sequence in sequences:
            ids = torch.tensor(sequence)
            logprobs = self.model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
            scores.append(logprobs.gather(1, ids[1:, None])[:, 0].tolist())
        return scores

    def sample(self, prompts: list[list[int]], length: int) -> Any:
        """Return the tokens and logprobs of answers that are decoded in one batch, with a KV cache."""
        padded = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        ids, mask, cache = padded["input_ids"], padded["attention_mask"], None
        tokens, logprobs = [], []
        for _ in range(length):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            step = self.model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1)
            scores = step.logits[:, -1].float().log_softmax(-1)
            ids, cache = torch.multinomial(scores.exp(), 1), step.past_key_values
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
            tokens.append(ids)
            logprobs.append(scores.gather(1, ids))
        return torch.cat(tokens, 1).tolist(), torch.cat(logprobs, 1).tolist()


if __name__ == "__main__":
    with torch.inference_mode():
        simulation = Simulation(sys.argv[1])
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(simulation, method)(*arguments)), flush=True)
