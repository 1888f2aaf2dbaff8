"""Turns AISBench benchmarks into speed benchmarks and lm-eval tasks (see upstream's tools/aisbench.py)."""

import re
from dataclasses import dataclass
from typing import Any

from harness.accuracy.gate import Power
from harness.accuracy.lint import TYPICAL_FLIPS
from harness.importer.cases import ImportedCase
from harness.importer.formats import UpstreamBenchmark
from harness.matrix.tasks import DEFAULT_DROP

_IMAGES = re.compile(r"vqa|mmmu|mmstar|ocrbench", re.I)


def add_benchmarks(case: ImportedCase, benchmarks: dict[str, UpstreamBenchmark]) -> None:
    """Give the case what can be carried over, and a note on each gate that cannot."""
    for name, benchmark in benchmarks.items():
        notes: list[str] = []
        if _IMAGES.search(benchmark.dataset):
            case.images = True
        if benchmark.case_type == "performance":
            if speed := _speed_benchmark(name, benchmark, case.max_model_len, notes):
                case.benchmarks.append(speed)
        elif benchmark.case_type == "accuracy":
            task = _task(benchmark, case.max_model_len, notes)
            if task and task not in case.tasks:
                case.tasks.append(task)
        else:
            case.notes.append(f"a {benchmark.case_type} benchmark is not run")
        case.notes += [f"benchmark {name}: {note}" for note in notes]


# Upstream's prompts are in datasets with names such as GSM8K-in128k-bs512-prefix90-ds.
_LENGTH = re.compile(r"(?<![a-z])(?:in|input_)(\d{1,8})([km]?)(?![a-z0-9])", re.I)
_PREFIX_PERCENT = re.compile(r"prefix(100|\d\d?)(?!\d)", re.I)
_UNITS = {"": 1, "k": 1024, "m": 1024**2}
_PLACEHOLDER = 1  # what upstream's runner assumes, and what its files hold until someone measures


def _speed_benchmark(
    name: str, benchmark: UpstreamBenchmark, max_model_len: int | None, notes: list[str]
) -> dict[str, Any] | None:
    is_measured = max(benchmark.expected, benchmark.input_throughput_baseline) > _PLACEHOLDER
    if not is_measured and "warm" in name.lower():  # a speed check warms the server itself
        return None
    dataset = (benchmark.dataset_path_local or benchmark.dataset_path).rstrip("/").rpartition("/")[2]
    length = _LENGTH.search(dataset)
    if not length or not benchmark.max_out_len:
        notes.append(f"the length of the prompts in '{dataset}' is unknown. Add it under `benchmarks:`")
        return None
    tokens = int(length[1]) * _UNITS[length[2].lower()]
    if length[2] and max_model_len:  # 1M is a round figure for prompts that just fit
        tokens = min(tokens, max_model_len - benchmark.max_out_len)
    percent = _PREFIX_PERCENT.search(dataset)
    prefix = min(tokens * int(percent[1]) // 100, tokens - 1) if percent else 0
    written = {
        "name": name,
        "input": tokens - prefix,
        "prefix": prefix,
        "output": benchmark.max_out_len,
        "concurrency": benchmark.batch_size or 1,
        "requests": benchmark.num_prompts,
        "rate": benchmark.request_rate,
        "published": _published_throughput(benchmark, tokens, notes),
    }
    return {key: value for key, value in written.items() if value}


def _published_throughput(benchmark: UpstreamBenchmark, tokens: int, notes: list[str]) -> float | None:
    if benchmark.tpot_threshold:
        notes.append(f"its limit of {benchmark.tpot_threshold:g} ms for each output token is no gate")
    if benchmark.expected > _PLACEHOLDER:
        if (benchmark.threshold or 0) <= 1:
            return benchmark.expected
        notes.append(f"it asks for {benchmark.threshold:g} times its baseline, so neither is believed")
    elif benchmark.input_throughput_baseline > _PLACEHOLDER:
        # With fixed lengths, input and output throughput differ by a constant factor.
        return float(f"{benchmark.input_throughput_baseline * benchmark.max_out_len / tokens:.5g}")
    else:
        notes.append("its baseline is a placeholder, so record one")
    return None


@dataclass(frozen=True)
class _Equivalent:
    """The lm-eval 0.4.13 task on the same questions as an AISBench dataset."""

    task: str
    items: int
    instruction: str = ""  # asks a chat model for the form of answer that the task's filters look for
    prompt_tokens: int = 1024  # room to leave in the context
    generates: bool = True
    needs: str = ""
    stands_in: bool = False  # lm-eval lacks the dataset, and this task asks questions of the same kind


_BOXED = "Reason step by step, and put your final answer within \\boxed{}."
_LETTER = "Reason step by step, and end with 'The answer is (X).', where X is the letter."

# By the start of the file name in `dataset_conf`.
_EQUIVALENTS = {
    "aime2024": _Equivalent("aime24", 30, _BOXED),
    "aime2025": _Equivalent("aime25", 30, _BOXED),
    "aime2026": _Equivalent("aime25", 30, _BOXED, stands_in=True),
    "ceval": _Equivalent("ceval-valid", 1346, generates=False),
    "gpqa": _Equivalent(
        "gpqa_diamond_cot_zeroshot", 198, _LETTER, 3072, needs="HF_TOKEN, since its dataset is gated"
    ),
    "gsm8k": _Equivalent("gsm8k", 1319, "Reason step by step, and end with '#### ' and the number.", 1536),
    "ifeval": _Equivalent("ifeval", 541, needs="`pip install 'lm-eval[ifeval]'`"),
    "math500": _Equivalent("minerva_math500", 500, _BOXED, 2048, needs="`pip install 'lm-eval[math]'`"),
    "mmlu_pro": _Equivalent("mmlu_pro", 12032, prompt_tokens=4096),
    "mmlu": _Equivalent("mmlu", 14042, generates=False),
    "superglue_boolq": _Equivalent("boolq", 3270, generates=False),
    "textvqa": _Equivalent("chartqa", 2500, prompt_tokens=4096, stands_in=True),
}
_SHOTS = re.compile(r"(\d+)_shot")
_SAMPLING = ("top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty", "reasoning_effort", "seed")
_SAMPLED_FLIPS = 0.1  # assumed: the share of items on which two sampled runs disagree
_MOST_ANSWERS = 800  # repeats stop here, since each answer can be thousands of tokens long


def _task(benchmark: UpstreamBenchmark, max_model_len: int | None, notes: list[str]) -> dict[str, Any] | None:
    dataset = benchmark.dataset.lower()
    same = next((each for start, each in _EQUIVALENTS.items() if dataset.startswith(start)), None)
    if same is None:
        notes.append(f"lm-eval has no equivalent of {benchmark.dataset}")
        return None
    task: dict[str, Any] = {"name": same.task}
    if shots := _SHOTS.search(dataset):
        task["num_fewshot"] = int(shots[1])
    items = min(same.items, benchmark.num_prompts or same.items)
    if items < same.items:
        task["limit"] = items
    if same.generates:
        task |= _chat_settings(benchmark, same, max_model_len)
    points = 1 if benchmark.threshold is None else benchmark.threshold
    can_fail = benchmark.expected > max(points, _PLACEHOLDER)
    drop = max(DEFAULT_DROP, points / 100) if can_fail else DEFAULT_DROP
    task |= repeats_and_drop(items, drop, sampled=same.generates and benchmark.temperature > 0)
    if same.stands_in:
        notes.append(f"lm-eval has no {dataset.partition('_')[0]}, so {same.task} stands in")
    if can_fail:
        notes.append(
            f"its score of {benchmark.expected:g} is of AISBench's prompts. "
            f"Record {same.task}, and compare before you accept"
        )
    else:
        task["required"] = False
        notes.append(f"its baseline is a placeholder, so {same.task} runs once it is recorded")
    if same.needs:
        notes.append(f"{same.task} needs {same.needs}")
    return task


def _chat_settings(
    benchmark: UpstreamBenchmark, same: _Equivalent, max_model_len: int | None
) -> dict[str, Any]:
    """Return upstream's way of asking: through the chat template, which adds the BOS token."""
    options: dict[str, Any] = {}
    if tokens := benchmark.max_out_len:
        if max_model_len:
            tokens = min(tokens, max(max_model_len - same.prompt_tokens, max_model_len // 2))
        options["max_gen_toks"] = tokens
    if benchmark.temperature > 0:
        options |= {"do_sample": True, "temperature": benchmark.temperature}
    other = benchmark.other()
    options |= {name: other[name] for name in _SAMPLING if other.get(name)}
    settings = {
        "apply_chat_template": True,
        "chat_template_kwargs": {"thinking": True} if other.get("thinking") else None,
        "system_instruction": same.instruction,
        # A model may think without being asked to. For one that does not, this changes no answer.
        "think_end_token": "</think>",
        "gen_kwargs": options,
        "concurrency": min(benchmark.batch_size or 0, 1024),
    }
    return {key: value for key, value in settings.items() if value}


def repeats_and_drop(items: int, drop: float, *, sampled: bool) -> dict[str, Any]:
    """Return the `repeats` with which the gate sees this drop, or else the least `drop` that it does see."""
    repeats = 1
    power = Power(items, _SAMPLED_FLIPS if sampled else TYPICAL_FLIPS)
    while sampled and not power.sees(drop) and 2 * repeats * items <= _MOST_ANSWERS:
        repeats *= 2
        power = Power(items, _SAMPLED_FLIPS / repeats, repeats=repeats)
    if not power.sees(drop):
        drop = min(power.smallest_drop() or 1, 0.99)
    settings: dict[str, Any] = {}
    if repeats > 1:
        settings["repeats"] = repeats
    if drop != DEFAULT_DROP:
        settings["drop"] = drop
    return settings
