"""What a worker reports about itself. `npu_matrix_engine.probe` writes it, and checks read it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.errors import HarnessError


class _Reported(BaseModel):
    # A field that the probe gains reaches the record even before it is declared here.
    model_config = ConfigDict(extra="allow", frozen=True)


class ProcessGroup(_Reported):
    """A worker's place in its TP, PP or DP group."""

    rank: int
    size: int


class Experts(_Reported):
    """How many of one layer's experts a worker holds."""

    local: int
    total: int


class Limits(_Reported):
    """The sizes that the engine settled on. Checks fit their requests to them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    prefix_caching: bool
    capture_sizes: list[int]


class LinearLayers(_Reported):
    """The linear layers that share a dtype and a weight format."""

    name: str  # of the first one
    dtype: str
    format: int
    count: int


class AscendEvidence(_Reported):
    """What only a worker of vllm-ascend reports."""

    graph_mode: str
    replays: dict[str, int]  # by kind of graph
    ge_graphs: int
    nz_mode: int
    linear_layers: list[LinearLayers]


class Evidence(_Reported):
    """One worker's report."""

    pid: int
    tp: ProcessGroup
    pp: ProcessGroup
    dp: ProcessGroup
    dcp: ProcessGroup | None = None  # decode and prefill context parallelism
    pcp: ProcessGroup | None = None
    experts: Experts | None
    compiled_models: int
    dtype: str
    limits: Limits
    ascend: AscendEvidence | None = None
    dp_rank: int
    rank: int
    server: str = ""  # which one of a pair's

    @classmethod
    def parse(cls, report: Mapping[str, Any]) -> "Evidence":
        """Return the typed report. Raise a HarnessError that names the field, if one is wrong."""
        try:
            return cls.model_validate(report)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise HarnessError(
                f"Cannot read `{field}` in the report of {worker_name(report)}: {first['msg']}. "
                "The probe (npu_matrix_engine.probe) may need a change for this build of the engine."
            ) from None

    @property
    def name(self) -> str:
        return worker_name({"dp_rank": self.dp_rank, "rank": self.rank, "server": self.server})

    def as_dict(self) -> dict[str, Any]:
        """Return the report as the worker wrote it. Records and `server.evidence()` give this form."""
        return self.model_dump(exclude_unset=True)


def worker_name(result: Mapping[str, Any]) -> str:
    """Return the name, for messages, of the worker that gave one of `server.gather`'s results."""
    name = f"DP rank {result['dp_rank']}, worker {result['rank']}"
    return f"{result['server']}, {name}" if result.get("server") else name
