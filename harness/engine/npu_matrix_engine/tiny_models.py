"""Writes the tiny checkpoints into the folder that it is given. It needs no download."""

from __future__ import annotations

import json
import shutil
import string
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

# The sizes are the smallest that the CPU kernels take after a split over two ranks.
_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # large enough that every layer moves the logprobs
    "tie_word_embeddings": False,
}
_QWEN = {"num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "qwen3": _QWEN,
    "qwen3_moe": {**_QWEN, **_EXPERTS, "num_experts": 8, "norm_topk_prob": True},
    "deepseek_v2": {
        **_EXPERTS,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,  # these two are in the real config, and the GE model reads them
        "scoring_func": "softmax",
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "greedy",
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 512,  # the MLA kernel is built for this and the next size only
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        # YaRN, as in the real model. With plain RoPE, vLLM's CPU kernel gives wrong answers.
        "rope_theta": 10000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 256,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 0.707,
            "mscale_all_dim": 0.707,
        },
    },
}
_ARCHITECTURES["deepseek_v3"] = {
    **_ARCHITECTURES["deepseek_v2"],
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}


def _tokenizer() -> Any:
    """ASCII characters and pairs of letters, so that whatever a random model says is printable."""
    letters = string.ascii_lowercase
    pairs = [(first, second) for first in letters + " " for second in letters]
    characters = string.ascii_letters + string.digits + string.punctuation + " \n"
    tokens = [*_SPECIAL_TOKENS, *characters, *map("".join, pairs)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    special = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=_CHAT_TEMPLATE, **special
    )


def _attention_input_ranges(model: Any) -> dict[str, float]:
    """Return the largest input of each attention projection, on random tokens."""
    ranges: dict[str, float] = {}
    for name, module in model.named_modules():
        if ".self_attn." in name and name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: ranges.update({name: inputs[0].abs().max().item()})
            )
    model(torch.randint(model.config.vocab_size, (4, 64)))
    return ranges


def _quantize(layer: str, weight: Any, input_range: float | None) -> dict[str, Any]:
    """Return a linear layer's tensors as ModelSlim saves them. With a range, its input scale is static."""
    scale = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    tensors = {
        "weight": torch.round(weight / scale).clamp(-127, 127).to(torch.int8),
        "weight_scale": scale,
        "weight_offset": torch.zeros_like(scale),
    }
    if input_range:
        input_scale = torch.tensor([input_range / 127]).bfloat16()
        tensors["input_scale"] = input_scale
        tensors["input_offset"] = torch.zeros(1, dtype=torch.int8)
        tensors["deq_scale"] = input_scale.float() * scale.float().flatten()
        tensors["quant_bias"] = torch.zeros(len(weight), dtype=torch.int32)
    return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}


def _save_as_w8a8(model: Any, plain: Path, folder: Path) -> None:
    """Quantize as vllm-ascend's own checkpoints do: static scales in attention, dynamic ones elsewhere."""
    ranges = _attention_input_ranges(model)
    tensors, schemes = {}, {}
    for name, weight in safetensors.torch.load_file(plain / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if layer.endswith("_proj"):
            own = _quantize(layer, weight, ranges.get(layer))
            scheme = "W8A8" if layer in ranges else "W8A8_DYNAMIC"
        else:
            own = {name: weight.bfloat16()}
            scheme = "FLOAT"
        tensors.update(own)
        schemes.update(dict.fromkeys(own, scheme))
    shutil.copytree(plain, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "quant_model_description.json").write_text(json.dumps(schemes, indent=1))


def main(folder: Path) -> None:
    tokenizer = _tokenizer()
    for name, sizes in _ARCHITECTURES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, vocab_size=len(tokenizer), **_COMMON, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as ones, which would hide one that is never loaded
                parameter.data.uniform_(0.5, 1.5)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        if name.startswith("qwen"):
            _save_as_w8a8(model, folder / name, folder / f"{name}_w8a8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
