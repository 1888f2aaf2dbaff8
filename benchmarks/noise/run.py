"""Judges simulated W8A8 servers as a run would: python -m benchmarks.noise.run [--seeds FIRST COUNT]

TP1 is the reference. TP2 must pass, and must fail once one rank misreads the layout of `down_proj`. The same
fault in a single layer shows the limit of what can be seen. A seed chooses the calibration text, the
document, the sampled answers and that layer. Exits 1 on a wrong verdict.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from harness.checks import text
from harness.checks.logprobs import QUANTIZED_NOISE_RANGE, LogprobComparator, clamp_noise
from harness.checks.reference import compare_document, measure_noise
from harness.checks.workloads import Workloads
from harness.engines.cpu.install import installed_python
from harness.engines.evidence import Limits
from harness.matrix.parallel import Parallel
from harness.models.download import fetch_weights
from harness.references.language import measure_surprise
from harness.services.server import Server

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS = 30
_CONTEXT = 262  # a document of 256 tokens


class SimulatedServer:
    """Puts the simulation behind the part of vLLM's API that the checks use."""

    name = "simulated"
    case = SimpleNamespace(parallel=Parallel())

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self._prompt_logprobs: dict[tuple[int, ...], list[float]] = {}

    def call(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def launch(self, document: list[int], ranks: int, misread: str = "") -> Workloads:
        """Return the workloads of a new server."""
        self.call("arrange", ranks, misread)
        self._prompt_logprobs.clear()
        workloads = Workloads(cast(Server, self), document)
        workloads.limits = Limits(
            max_model_len=_CONTEXT,
            max_num_seqs=16,
            max_num_batched_tokens=_CONTEXT,
            block_size=128,
            prefix_caching=False,
            capture_sizes=[],
        )
        return workloads

    def post(self, path: str, body: dict[str, Any], rank: int | None = None) -> Any:
        if path == "/tokenize":
            return {"tokens": self.call("tokenize", body["prompt"])}
        prompts = body["prompt"]
        if body.get("echo"):
            tokens: list[list[int]] = [[]] * len(prompts)
            logprobs = [[None, *self._force(prompt)] for prompt in prompts]
        else:
            tokens, logprobs = self.call("sample", prompts, body["max_tokens"])
        choices = []
        for index, prompt in enumerate(prompts):
            choice = {"index": index, "text": "", "prompt_token_ids": prompt, "token_ids": tokens[index]}
            choices.append({**choice, "logprobs": {"token_logprobs": logprobs[index]}})
        return {"choices": choices}

    def _force(self, prompt: tuple[int, ...]) -> list[float]:
        if prompt not in self._prompt_logprobs:
            [self._prompt_logprobs[prompt]] = self.call("prompt_logprobs", [prompt])
        return self._prompt_logprobs[prompt]


def run_seed(server: SimulatedServer, seed: int) -> tuple[bool, bool, bool]:
    """Print a row, and return whether TP2 passed, and whether each of the two faults was caught."""
    generator = random.Random(seed)
    sentences = text.document(20_000).split(". ")
    server.call("calibrate", ". ".join(generator.sample(sentences, 8)), seed)
    document = server.call("tokenize", ". ".join(generator.sample(sentences, 40)))
    layer = generator.randrange(_LAYERS)

    def score(workloads: Workloads) -> dict[int, float]:
        positions = range(1, len(workloads.document))
        return dict(zip(positions, workloads.score_document(positions), strict=True))

    reference = server.launch(document, 1)
    noise = measure_noise(reference)
    expected = score(reference)
    oracle = LogprobComparator(clamp_noise(QUANTIZED_NOISE_RANGE, noise), {})
    cells = [str(seed), f"{noise:.3f}"]
    passes = []
    for misread in ("", "down_proj", f"layers.{layer}.mlp.down_proj"):
        workloads = server.launch(document, 2, misread)
        diff, _ = compare_document(oracle, score(workloads), expected)
        passes.append(diff.within_noise)
        cells.append(f"{diff.mean:.3f} / {diff.tolerance:.3f}")
        if "layers" not in misread and (surprise := measure_surprise(workloads)):
            cells.append(f"{surprise.first:.2f}, {surprise.copy:.2f}")
    print(f"| {' | '.join(cells)} |", flush=True)
    return passes[0], not passes[1], not passes[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[100, 20], metavar=("FIRST", "COUNT"))
    first, count = parser.parse_args().seeds
    command = [installed_python(), Path(__file__).with_name("simulation.py"), fetch_weights(_MODEL, print)]
    print("Gaps are beside their tolerance. Bits are for each character of plain text, and of its copy.\n")
    print("| Seed | Noise | Healthy | Its bits | Faulty | Its bits | Faulty in one layer |")
    print("|---|---|---|---|---|---|---|")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        server = SimulatedServer(process)
        rows = [run_seed(server, seed) for seed in range(first, first + count)]
    passed, caught, caught_in_one_layer = map(sum, zip(*rows, strict=True))
    print(f"\nOf {count} seeds, healthy passed in {passed}, and the fault was caught in {caught}.")
    print(f"In one layer alone, it was caught in {caught_in_one_layer}.")
    return int(passed < count or caught < count)


if __name__ == "__main__":
    sys.exit(main())
