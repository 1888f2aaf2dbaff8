"""A speed benchmark as a layer of settings names it."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field, StringConstraints

from harness.documents import OneOrMany, Schema, fold

_REQUESTS_PER_SLOT = 4


class Benchmark(Schema):
    """Requests of fixed lengths, as in the random dataset of `vllm bench serve`."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
    input: int = Field(gt=0, le=10_000_000, description="Prompt tokens of each request, after the prefix.")
    output: int = Field(gt=0, le=1_000_000, description="Tokens that each request generates.")
    concurrency: int = Field(gt=0, le=4096, description="The most requests in flight.")
    requests: int | None = Field(None, gt=0, le=100_000, description="Default: 4 times the concurrency.")
    prefix: int = Field(0, ge=0, le=10_000_000, description="More prompt tokens, which all requests share.")
    rate: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Requests a second. Default: no limit."
    )
    published: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Output tokens a second, measured by others. It gates until a baseline is recorded.",
    )

    @property
    def request_count(self) -> int:
        return self.requests or _REQUESTS_PER_SLOT * self.concurrency

    def same_work(self, other: "Benchmark") -> bool:
        """Return whether the other benchmark sends the same requests."""
        fields = {"input", "output", "concurrency", "prefix", "rate"}
        same_count = self.request_count == other.request_count
        return same_count and self.model_dump(include=fields) == other.model_dump(include=fields)


def _distinct(benchmarks: list[Benchmark]) -> list[Benchmark]:
    names = set()
    for benchmark in benchmarks:
        if fold(benchmark.name) in names:
            raise ValueError(f"two are named '{benchmark.name}'. Rename one of them.")
        names.add(fold(benchmark.name))
    return benchmarks


Benchmarks = Annotated[OneOrMany[Benchmark], AfterValidator(_distinct)]


def merge_benchmarks(layers: Iterable[list[Benchmark] | None]) -> list[Benchmark]:
    """Return those of all layers. A later one replaces one of its name, and an empty list removes all."""
    merged: dict[str, Benchmark] = {}
    for benchmarks in layers:
        if benchmarks == []:
            merged.clear()
        for benchmark in benchmarks or []:
            merged[fold(benchmark.name)] = benchmark
    return list(merged.values())
