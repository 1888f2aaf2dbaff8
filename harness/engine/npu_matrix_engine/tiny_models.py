"""Writes the tiny checkpoints into the folder that it is given. It needs no download."""

from __future__ import annotations

import json
import re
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
_COMMON: dict[str, Any] = {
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

# Two kinds of attention in one model, with a context of several blocks.
_HYBRIDS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        **_QWEN,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 48,
        "query_pre_attn_scalar": 32,
    },
    "qwen3_next": {
        **_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 2,
        "head_dim": 128,  # a block must be as large as the recurrent state, so wide heads keep it short
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,  # the CPU kernel takes no smaller one
        "linear_value_head_dim": 128,
        "num_experts": 2,  # all are chosen, so that no rounding sends a token elsewhere
        "shared_expert_intermediate_size": 64,
    },
}

# What `qwen3_tools` answers when it is offered a tool, token by token. The first one ends the prompt.
_TOOL_REPLY = (
    *("<|tools|>", "<think>", "The user", " asks about", " the weather.", "</think>", "I will", " look."),
    *("<tool_call>", '\n{"name"', ': "get_', 'weather", ', '"arguments": {', '"city": "Os', 'lo", "da'),
    *('ys": 3', "}}\n", "</tool_call>", "</s>"),
)
_TOOLS_TEMPLATE = _CHAT_TEMPLATE + "{% if add_generation_prompt and tools %}<|tools|>{% endif %}"
_IMAGE_TEMPLATE = _CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% for part in message['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>' }}"
    "{% endfor %}",
)
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_ADAPTERS: list[dict[str, Any]] = [
    {"r": 8, "target_modules": _PROJECTIONS},
    {"r": 4, "target_modules": ["q_proj", "v_proj", "up_proj"]},  # only parts of the layers that vLLM fuses
    {"r": 8, "target_modules": _PROJECTIONS, "use_rslora": True, "lora_alpha": 6},
]

Weights = dict[str, Any]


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


def _config(kind: str, tokenizer: Any, sizes: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **_COMMON, **sizes)


def _random_model(config: Any, auto_class: Any = transformers.AutoModelForCausalLM) -> Any:
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start as ones, which would hide one that is never loaded
            parameter.data.uniform_(0.5, 1.5)
    return model


def _save(model: Any, tokenizer: Any, folder: Path) -> Weights:
    """Return the tensors under the names that they have in the checkpoint."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return dict(safetensors.torch.load_file(folder / "model.safetensors"))


def _write_weights(weights: Weights, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    copies = {name: tensor.clone() for name, tensor in weights.items()}  # none may share its memory
    safetensors.torch.save_file(copies, file, {"format": "pt"})


def _save_drafter(weights: Weights, target: Path, name: str, **changes: Any) -> None:
    """Write a checkpoint inside the target's folder, with the target's tokenizer and config."""
    shutil.copytree(target, target / name, ignore=shutil.ignore_patterns("adapter-*"))
    _write_weights(weights, target / name / "model.safetensors")
    config = json.loads((target / "config.json").read_text())
    (target / name / "config.json").write_text(json.dumps({**config, **changes}))


def _save_companions(weights: Weights, folder: Path) -> None:
    """Write a draft model, which is the model with some noise, and LoRA adapters as PEFT saves them."""
    noisy = {name: tensor + 0.004 * torch.randn_like(tensor) for name, tensor in weights.items()}
    _save_drafter(noisy, folder, "draft")
    layers = sorted(name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight"))
    for number, settings in enumerate(_ADAPTERS, start=1):
        tensors, rank = {}, settings["r"]
        for layer in layers:
            if not layer.endswith(tuple(settings["target_modules"])):
                continue
            outputs, inputs = weights[f"{layer}.weight"].shape
            tensors[f"base_model.model.{layer}.lora_A.weight"] = 0.05 * torch.randn(rank, inputs)
            tensors[f"base_model.model.{layer}.lora_B.weight"] = 0.05 * torch.randn(outputs, rank)
        adapter = folder / f"adapter-{number}"
        _write_weights(tensors, adapter / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "lora_alpha": 16, **settings}
        (adapter / "adapter_config.json").write_text(json.dumps(config))


def _quieten_last_layer(model: Any) -> None:
    """A head that is a copy of the first layer then guesses right often, but not always."""
    for name, parameter in model.model.layers[-1].named_parameters():
        if re.search("o_proj|down_proj", name):
            parameter.data *= 0.1


def _first_layer(weights: Weights) -> Weights:
    prefix = "model.layers.0."
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _head_input() -> Any:
    """Return a projection of the next token's embedding, with a little of the target's hidden state."""
    identity = torch.eye(_COMMON["hidden_size"])
    return torch.cat([identity, 0.005 * identity], 1)


def _save_with_eagle(tokenizer: Any, folder: Path) -> None:
    model = _random_model(_config("llama", tokenizer, _QWEN))
    _quieten_last_layer(model)
    model.model.norm.weight.data.fill_(1)  # an EAGLE head has no last norm
    weights = _save(model, tokenizer, folder)
    layer = _first_layer(weights)
    scale = layer.pop("input_layernorm.weight") / _COMMON["initializer_range"]  # nor has it a first one
    for projection in ("q_proj", "k_proj", "v_proj"):
        name = f"self_attn.{projection}.weight"
        layer[name] = layer[name] * scale
    head = {f"layers.0.{name}": tensor for name, tensor in layer.items()}
    _save_drafter({**head, "fc.weight": _head_input()}, folder, "eagle", num_hidden_layers=1)


def _save_with_mtp(tokenizer: Any, folder: Path) -> None:
    sizes = {**_ARCHITECTURES["deepseek_v3"], "first_k_dense_replace": 0, "num_nextn_predict_layers": 1}
    model = _random_model(_config("deepseek_v3", tokenizer, sizes))
    _quieten_last_layer(model)
    weights = _save(model, tokenizer, folder)
    size = torch.full([_COMMON["hidden_size"]], _COMMON["initializer_range"])  # of an embedding
    head = {
        **_first_layer(weights),
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
        "enorm.weight": size,
        "hnorm.weight": 10 * size,
        "eh_proj.weight": _head_input(),
        "shared_head.norm.weight": weights["model.norm.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    for name, tensor in head.items():
        weights[f"model.layers.{_COMMON['num_hidden_layers']}.{name}"] = tensor
    _write_weights(weights, folder / "model.safetensors")


def _save_tool_caller(folder: Path) -> None:
    """Wire each token of the reply to the next: its embedding outweighs all that the layers add."""
    tokenizer = _tokenizer()
    tokenizer.add_tokens(list(_TOOL_REPLY[:-1]))
    tokenizer.chat_template = _TOOLS_TEMPLATE
    model = _random_model(_config("qwen3", tokenizer, _QWEN))
    reply = tokenizer.convert_tokens_to_ids(list(_TOOL_REPLY))
    for token, following in zip(reply, reply[1:]):
        embedding = model.model.embed_tokens.weight.data[token]
        model.lm_head.weight.data[following] = embedding / model.model.norm.weight.data
        embedding *= 100
    _save_companions(_save(model, tokenizer, folder), folder)


def _save_vision_model(folder: Path) -> None:
    """Idefics3, since vLLM's Qwen-VL and LLaVA need torchvision. It cuts an image into tiles of 16 tokens."""
    tokenizer = _tokenizer()
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    tokenizer.pad_token = "<unk>"
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes), tokenizer, 16, chat_template=_IMAGE_TEMPLATE
    )
    layers = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=_config("llama", tokenizer, _QWEN),
        vision_config={"image_size": 32, "patch_size": 4, **layers},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = _random_model(config, transformers.AutoModelForImageTextToText)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data *= 0.02  # or they would outweigh the picture
    tokenizer.chat_template = _IMAGE_TEMPLATE
    _save(model, processor, folder)


def _save_hybrid(kind: str, tokenizer: Any, folder: Path) -> None:
    model = _random_model(_config(kind, tokenizer, _HYBRIDS[kind]))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 6  # so that the recurrent state lasts for many tokens
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            parameter.data -= 1  # these models add 1 to them
    _save(model, tokenizer, folder)


def main(folder: Path) -> None:
    tokenizer = _tokenizer()
    for name, sizes in _ARCHITECTURES.items():
        model = _random_model(_config(name, tokenizer, sizes))
        weights = _save(model, tokenizer, folder / name)
        if name.startswith("qwen"):
            _save_as_w8a8(model, folder / name, folder / f"{name}_w8a8")
        if name == "qwen3":
            _save_companions(weights, folder / name)
    for name in _HYBRIDS:
        _save_hybrid(name, tokenizer, folder / name)
    _save_with_eagle(tokenizer, folder / "llama")
    _save_with_mtp(tokenizer, folder / "deepseek_mtp")
    _save_tool_caller(folder / "qwen3_tools")
    _save_vision_model(folder / "idefics3")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
