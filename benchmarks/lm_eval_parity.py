"""A check that our per-item scores are those of the stock `lm_eval` command, on the same server.

    pytest benchmarks/lm_eval_parity.py --matrix benchmarks/lm_eval_parity.yaml --record

It serves any matrix whose models have tasks. Use float32, in which batching does not change an answer.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.stock import DEADLINE_SECONDS, stock_command
from harness.accuracy.evaluator import AccuracyEvaluator
from harness.accuracy.score import Score
from harness.services.server import Server
from harness.terminal import Progress


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_stock_lm_eval_agrees(
    accuracy: AccuracyEvaluator, server: Server, scores: list[Score], progress: Progress, tmp_path: Path
) -> None:
    assert accuracy.config.recording, "Run this with --record, which scores every item."
    accuracy.check()
    for plan in accuracy.plans:
        task, folder = plan.task, tmp_path / plan.key.path.stem
        folder.mkdir()
        command = stock_command(task, server, folder, tokenize=not task.apply_chat_template)
        subprocess.run([*command, "--log_samples"], check=True, timeout=DEADLINE_SECONDS)

        own = [score for score in scores if score.recorded and score.recorded.endswith(str(plan.key.path))]
        ours = {answer["name"]: answer for answer in _lines(server.folder / str(own[0].answers))}
        compared = set()
        for file in folder.rglob("samples_*.jsonl"):
            for sample in _lines(file):
                answer = ours[f"{file.stem.removeprefix('samples_').rpartition('_')[0]}#{sample['doc_id']}"]
                _assert_same_item(answer, sample)
                compared.add(answer["name"])
        assert compared == set(ours)

        totals = json.loads(next(folder.rglob("results_*.json")).read_bytes())["results"]
        for score in own:
            part, _, metric = score.metric.rpartition("/")
            if (stock := totals.get(part or task.name, {}).get(metric)) is not None:
                assert _close(score.score, stock), f"{score}, but lm_eval gives {stock}"
        progress(f"{task.name}: all {len(ours)} items have lm_eval's answers and scores")


def _assert_same_item(answer: dict[str, Any], sample: dict[str, Any]) -> None:
    for metric in sample["metrics"]:
        if (score := answer["scores"].get(f"{metric},{sample['filter']}")) is not None:
            assert score == sample[metric], f"{answer['name']}: {metric} is {score}, not {sample[metric]}"
    for response, (stock,) in zip(answer["responses"], sample["resps"], strict=True):
        if isinstance(response, list):  # lm_eval logs the logprob and the flag as text
            same = _close(response[0], float(stock[0])) and str(response[1]) == str(stock[1])
        else:
            same = response == stock if isinstance(response, str) else _close(response, float(stock))
        assert same, f"{answer['name']}: we got {response!r}, lm_eval {stock!r}"


def _close(ours: float, stock: float) -> bool:
    return abs(ours - stock) <= 1e-4 * max(1, abs(stock))
