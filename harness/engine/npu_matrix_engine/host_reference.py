"""Computes a reference with transformers on the host's CPU: a request on stdin, the result in a file."""

from __future__ import annotations

import base64
import copy
import io
import json
import math
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers


def compute(request: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a reference. Exit with the reason if transformers cannot be believed."""
    path, trusted = request["model_path"], request["trust_remote_code"]
    # A checkpoint's own code was written for one release of transformers, and often fails in others.
    remote = trusted and not _is_built_in(path)
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=remote)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        path, config=config, trust_remote_code=trusted, padding_side="left"
    )

    auto_class = transformers.AutoModelForCausalLM
    if getattr(config, "vision_config", None) and not remote:
        auto_class = transformers.AutoModelForImageTextToText

    def load(dtype: str) -> Any:
        # Loaded anew for each dtype: casting a model would also round its rotary frequencies.
        model, report = auto_class.from_pretrained(
            path, torch_dtype=getattr(torch, dtype), trust_remote_code=remote, output_loading_info=True
        )
        if report["missing_keys"]:
            sys.exit(f"transformers would leave weights random: {sorted(report['missing_keys'])[:3]}")
        if config.model_type == "deepseek_v2" and not remote:
            _correct_deepseek_v2(model)
        return model.eval()

    model = load("float32")
    length = min(
        request["length"], getattr(config.get_text_config(), "max_position_embeddings", request["length"])
    )
    tokens = tokenizer(request["document"])["input_ids"][:length]
    positions = [position for position in request["positions"] if position < len(tokens)]
    exact = _score(model, tokens, positions)
    if not exact.isfinite().all():
        sys.exit("transformers gave logprobs that are not finite.")
    samples = _answer(model, tokenizer, request["openings"], request["sample_tokens"])
    asked, questions = request.get("images") or {}, []
    if asked:
        processor = transformers.AutoProcessor.from_pretrained(
            path, trust_remote_code=trusted, **asked["options"]
        )
        questions = [_image_inputs(processor, question, asked["options"]) for question in asked["questions"]]
    images = [_answer_about_images(model, inputs, asked) for inputs in questions]
    adapters = {}
    for name, folder in request.get("adapters", {}).items():
        if updates := _adapter_updates(model, Path(folder)):
            _merge(updates, 1)
            adapters[name] = dict(zip(positions, _score(model, tokens, positions).tolist()))
            _merge(updates, -1)
    updates = []  # they hold on to the weights
    del model

    noise = image_noise = 0.0
    if request["dtype"] != "float32":
        early = positions[: request["noise_tokens"]]
        model = load(request["dtype"])
        noise = _mean_difference(_score(model, tokens[: early[-1] + 1], early), exact[: len(early)])
        for inputs, answer in zip(questions, images):
            rounded = _score_after_images(model, inputs, asked["scored_tokens"])
            image_noise += _mean_difference(rounded, torch.tensor(answer["prompt_logprobs"])) / len(images)
    return {
        "format": request["format"],
        "source": f"transformers {transformers.__version__} in float32 on the host",
        "noise": noise,
        "tokens": tokens,
        "logprobs": dict(zip(positions, exact.tolist())),
        "samples": samples,
        "adapters": adapters,
        "images": images,
        "image_noise": image_noise,
    }


def _mean_difference(rounded: Any, exact: Any) -> float:
    return float((rounded - exact).abs().nan_to_num(nan=1.0, posinf=1.0).mean())  # float16 can overflow


def _is_built_in(path: str) -> bool:
    config = json.loads(Path(path, "config.json").read_bytes())
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    return known and all(hasattr(transformers, name) for name in config.get("architectures") or ())


def _correct_deepseek_v2(model: Any) -> None:
    """Make the built-in model compute what the checkpoint's config says, or exit."""
    config = model.config
    fixed = {"norm_topk_prob": False, "scoring_func": "softmax", "moe_layer_freq": 1}
    for name, value in fixed.items():
        if (getattr(config, name, None) or value) != value:
            sys.exit(f"transformers ignores {name} in a deepseek_v2 config, and would route tokens wrongly.")

    rope = config.rope_scaling or {}
    if rope.get("rope_type", rope.get("type")) != "yarn" or rope["factor"] <= 1:
        return
    # transformers 4.57 and 5.5 leave YaRN's scale out of the softmax, and 5.19 has it. So it is set, not
    # multiplied in.
    scale = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope["factor"])
    for layer in model.model.layers:
        layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5 * scale**2


def _score(model: Any, tokens: list[int], positions: list[int]) -> Any:
    ids, at = torch.tensor(tokens), torch.tensor(positions)
    logits = model(ids[None], use_cache=False).logits[0, at - 1]
    return logits.float().log_softmax(-1).gather(1, ids[at, None])[:, 0]


def _answer(model: Any, tokenizer: Any, prompts: list[str], length: int) -> list[dict[str, Any]]:
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    batch = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    rows = model.generate(**batch, max_new_tokens=length, do_sample=False, pad_token_id=end)
    answers = rows[:, batch["input_ids"].shape[1] :].tolist()
    answers = [answer[: answer.index(end) + 1] if end in answer else answer for answer in answers]
    return [{"tokens": one, "text": tokenizer.decode(one, skip_special_tokens=True)} for one in answers]


def _adapter_updates(model: Any, folder: Path) -> list[tuple[Any, Any, Any]]:
    """Return each weight that a LoRA adapter changes, with two factors. Only plain LoRA gives any."""
    file = folder / "adapter_model.safetensors"
    if not file.exists():
        return []
    config = json.loads((folder / "adapter_config.json").read_bytes())
    if config.get("rank_pattern") or config.get("alpha_pattern"):
        return []
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    tensors, weights = safetensors.torch.load_file(file), dict(model.named_parameters())
    updates = []
    for key, first in tensors.items():
        name = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
        if ".lora_A." in key and name in weights:
            second = tensors[key.replace(".lora_A.", ".lora_B.")]
            updates.append((weights[name], scale * second.float(), first.float()))
    return updates if 2 * len(updates) == len(tensors) else []


def _merge(updates: list[tuple[Any, Any, Any]], sign: int) -> None:
    for weight, second, first in updates:
        weight.data.addmm_(second, first, alpha=sign)


def _image_inputs(processor: Any, question: dict[str, Any], options: dict[str, Any]) -> Any:
    from PIL import Image

    pictures = [Image.open(io.BytesIO(base64.b64decode(file))) for file in question["pictures"]]
    content = [*[{"type": "image"}] * len(pictures), {"type": "text", "text": question["text"]}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    # As in vLLM, a chat gets no special tokens but those of its template.
    return processor(text=prompt, images=pictures, add_special_tokens=False, return_tensors="pt", **options)


def _score_after_images(model: Any, inputs: Any, count: int) -> Any:
    ids = inputs["input_ids"][0]
    logits = model(**copy.copy(inputs).to(model.dtype), use_cache=False).logits[0, -count - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0]


def _answer_about_images(model: Any, inputs: Any, asked: dict[str, Any]) -> dict[str, Any]:
    prompt = inputs["input_ids"][0].tolist()
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": asked["answer_tokens"]}
    output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    tokens = output.sequences[0, len(prompt) :].tolist()
    return {
        "prompt": prompt,
        "prompt_logprobs": _score_after_images(model, inputs, asked["scored_tokens"]).tolist(),
        "tokens": tokens,
        "logprobs": [step[0].log_softmax(-1)[token].item() for step, token in zip(output.logits, tokens)],
    }


if __name__ == "__main__":
    with torch.inference_mode():
        Path(sys.argv[1]).write_text(json.dumps(compute(json.load(sys.stdin))), encoding="utf-8")
