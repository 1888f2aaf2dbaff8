"""The shapes of upstream's case files, as its own runners read them (vllm-ascend, tests/e2e)."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from harness.documents import OneOrMany, typed


class Upstream(BaseModel):
    """Keeps the keys that it does not know, so that they can be reported."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, written: Any) -> Any:
        return _without_nulls(written)

    def other(self) -> dict[str, Any]:
        """Return the unknown keys, except those that start with `_`, which only hold an anchor."""
        return {
            key: typed(value) for key, value in (self.model_extra or {}).items() if not key.startswith("_")
        }


def other_key_notes(*parts: Upstream, but: Collection[str] = ()) -> list[str]:
    return [
        f"{key} has no counterpart in a matrix" for part in parts for key in part.other() if key not in but
    ]


def _without_nulls(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    return {key: value for key, value in written.items() if value is not None}


class UpstreamBenchmark(Upstream):
    case_type: str
    dataset_conf: str = ""
    baseline: OneOrMany[float] = [1]  # a list: draft acceptance rates
    threshold: float | None = None  # for accuracy, points; for speed, a ratio
    dataset_path: str = ""
    dataset_path_local: str = ""
    num_prompts: int | None = Field(None, ge=0)
    max_out_len: int = Field(0, ge=0)
    batch_size: int | None = None
    request_rate: float = 0  # 0: no limit
    temperature: float = 0.6
    input_throughput_baseline: float = 1
    tpot_threshold: float | None = None

    @property
    def expected(self) -> float:
        return max(self.baseline, default=1)

    @property
    def dataset(self) -> str:
        return self.dataset_conf.rpartition("/")[2]


Benchmarks = Annotated[dict[str, UpstreamBenchmark], BeforeValidator(_without_nulls)]
# Upstream passes each value through str(), so a bare `false` reaches the engine as "False".
Variables = dict[str, Annotated[str, BeforeValidator(lambda value: str(typed(value)))]]


class SingleNodeCase(Upstream):
    name: str
    model: str = Field(min_length=1)
    envs: Variables = {}
    server_cmd: list[str] = []
    server_cmd_extra: list[str] = []
    service_mode: str = "openai"
    pd_server_cmds: list[list[str]] = []  # each starts with the model
    pd_server_envs: list[Variables] = []
    test_content: OneOrMany[str] = []
    benchmarks: Benchmarks = {}


class SingleNodeFile(Upstream):
    test_cases: list[SingleNodeCase] = Field(min_length=1)


class UpstreamDeployment(Upstream):
    envs: Variables = {}
    server_cmd: str


class Disaggregation(Upstream):
    enabled: bool = False
    prefiller_host_index: OneOrMany[int] = []
    decoder_host_index: OneOrMany[int] = []


class MultiNodeFile(Upstream):
    test_name: str = ""
    model: str = ""
    num_nodes: int | None = None
    npu_per_node: int | None = None
    dp_load_balancing: str = "internal"
    env_common: Variables = {}
    test_content: OneOrMany[str] = []
    benchmarks: Benchmarks = {}


class InternalDpFile(MultiNodeFile):
    deployment: list[UpstreamDeployment] = Field(min_length=1)
    disaggregated_prefill: Disaggregation = Field(default_factory=Disaggregation)


class Routing(Upstream):
    type: str
    groups: dict[str, OneOrMany[int]] = {}
    proxy_script: str = ""


class Template(Upstream):
    envs: Variables = {}
    server_cmd_template: list[str]


class ExternalDpFile(MultiNodeFile):
    model: str = Field(min_length=1)
    routing: Routing
    config: list[Variables]  # for each template, the values of its ${NAMES}
    templates: list[Template] = Field(min_length=1)


class UpstreamMetric(Upstream):
    name: str
    value: float


class LmEvalTask(Upstream):
    name: str
    metrics: OneOrMany[UpstreamMetric] = []


class LmEvalFile(Upstream):
    """Older files have no `serve` block: its keys stand at the top, and `model` is `model_type`."""

    model_name: str = Field(min_length=1)
    model_type: str = Field("vllm", validation_alias=AliasChoices("model_type", "model"))
    hardware: str = ""
    serve: Annotated[dict[str, Any], BeforeValidator(typed)] = {}
    envs: Variables = {}
    tasks: OneOrMany[LmEvalTask] = []
    num_fewshot: int | None = None
    apply_chat_template: bool = True
    fewshot_as_multiturn: bool = True
    limit: int | None = None
