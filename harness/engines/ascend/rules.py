"""What one release, on one chip, cannot run as it is labelled."""

from dataclasses import dataclass
from typing import Any

from harness.engines.ascend.connector import connector_takes_layout
from harness.engines.ascend.release import CUDAGRAPH_MODES, Release, release_data
from harness.engines.ascend.verify import converts
from harness.engines.rules import Exclusion, Kind, Rule
from harness.matrix.case import effective_dtype
from harness.matrix.models import Model
from harness.matrix.parallel import TRANSFER, Parallel

# The driver holds some of a card, and a KV cache needs room beside the weights.
MOST_FOR_WEIGHTS = 0.85

NO_PROMPT_LOGPROBS = (
    "vllm-ascend {release} crashes on a request for prompt logprobs, which the checks need; "
    "0.13.0rc1 fixes that"
)

_DTYPE = ("serve", "dtype")
_ALLGATHER_EP = ("env", "VLLM_ENABLE_FUSED_EXPERTS_ALLGATHER_EP")


def _unsupported(reason: str) -> Exclusion:
    return Exclusion(Kind.UNSUPPORTED, reason)


@dataclass(frozen=True)
class AscendRules:
    """The planner's rules for one release, chip and host."""

    release: Release
    soc: str
    memory_mb: int
    has_ray: bool

    def all(self) -> list[Rule]:
        return [
            Rule((), self._prompt_logprobs),
            Rule(("model", "graph", "sleep", _DTYPE), self._chip),
            Rule(("model", "graph"), self._graph),
            Rule(("graph", "parallel"), self._ge_stages),
            Rule(("model", "graph", "parallel", _ALLGATHER_EP), self._ge_experts),
            Rule(("model", "sleep"), self._quantization),
            Rule(("model", "parallel"), self._memory),
            Rule((("serve", "distributed-executor-backend"),), self._executor),
            Rule(("model", "nz", _DTYPE), self._nz),
            Rule(("sleep", "nz"), self._waking),
            Rule(("parallel", ("serve", TRANSFER)), self._connector, "case"),
        ]

    def _prompt_logprobs(self) -> Exclusion | None:
        if self.release.has("prompt_logprobs"):
            return None
        return _unsupported(NO_PROMPT_LOGPROBS.format(release=self.release))

    def _chip(self, model: Model, graph: str | None, sleep: int, dtype: str | None) -> Exclusion | None:
        release = self.release
        if self.soc == "a5" and not release.has("a5"):
            return _unsupported(f"vllm-ascend {release} does not know the A5 chip")
        if self.soc != "310p":
            return None
        if effective_dtype(model, dtype) == "bfloat16":
            return _unsupported("310P has no bfloat16: set `dtype: float16` under `serve`")
        if model.mla:
            return _unsupported("310P has no MLA attention")
        if model.quantization and not (model.quantization.startswith("w8a8") and release.has("310p_w8a8")):
            return _unsupported(f"vllm-ascend {release} has no {model.quantization.upper()} on 310P")
        if graph not in (None, "eager") and not (graph == "acl_decode" and release.has("310p_acl_decode")):
            return _unsupported(f"vllm-ascend {release} has no graph {graph} on 310P")
        if sleep:
            return _unsupported("310P keeps its weights in NZ, which waking does not support")
        return None

    def _graph(self, model: Model, graph: str | None) -> Exclusion | None:
        if graph and graph not in self.release.graphs:
            missing = "GE (torchair) graphs" if graph == "ge" else f"{CUDAGRAPH_MODES[graph]} graphs"
            return _unsupported(
                f"vllm-ascend {self.release} has no {missing}, and silently runs another mode"
            )
        if graph == "acl_full" and model.mla:
            return _unsupported("with an MLA model, FULL graphs silently become FULL_DECODE_ONLY")
        if graph == "ge" and model.model_type and model.model_type not in release_data().ge_model_types:
            return _unsupported(f"GE has no implementation of {model.model_type} models")
        return None

    def _ge_stages(self, graph: str | None, parallel: Parallel) -> Exclusion | None:
        # Its runner looks up layer 0's attention metadata, which only the first stage has.
        if graph == "ge" and parallel.pp > 1:
            return _unsupported("GE fails past the first pipeline stage")
        return None

    def _ge_experts(
        self, model: Model, graph: str | None, parallel: Parallel, allgather: str | None
    ) -> Exclusion | None:
        # See _get_fused_moe_state in vllm_ascend/ascend_forward_context.py. From 16 cards it takes MC2.
        if graph != "ge" or not parallel.ep:
            return None
        # The variable applies to models with 256 experts, and only W8A8 experts have an allgather kernel.
        asks_allgather = allgather not in (None, "0") and model.experts in (None, 256)
        if asks_allgather and model.quantization == "w8a8":
            return None
        if asks_allgather:
            return _unsupported(
                "only W8A8 experts use allgather; others use all-to-all, which GE cannot compile"
            )
        if parallel.dp * parallel.tp < 16:
            return _unsupported("EP on fewer than 16 cards uses all-to-all, which GE cannot compile")
        return None

    def _quantization(self, model: Model, sleep: int) -> Exclusion | None:
        if model.quantization == "w4a8" and model.experts == 0 and not self.release.has("w4a8_dense"):
            return _unsupported(f"vllm-ascend {self.release} has no W4A8 for dense models")
        if model.quantization and sleep == 2 and not self.release.has("reload_weights"):
            return _unsupported(
                f"vllm-ascend {self.release} cannot reload quantized weights after level 2 sleep"
            )
        return None

    def _memory(self, model: Model, parallel: Parallel) -> Exclusion | None:
        # Experts are spread over DP ranks too, with or without EP. A dense model is copied to each.
        sharing = parallel.cards_per_rank if model.experts == 0 else parallel.cards
        card_gib = self.memory_mb / 1024
        if model.weights_gib and model.weights_gib / sharing > MOST_FOR_WEIGHTS * card_gib:
            return _unsupported(
                f"{model.weights_gib:g} GiB of weights do not fit on {sharing} x {card_gib:.0f} GiB of memory"
            )
        return None

    def _executor(self, executor: str | None) -> Exclusion | None:
        if executor == "ray" and not self.has_ray:
            return _unsupported("Ray is not installed in the engine's environment")
        return None

    def _nz(self, model: Model, nz: int | None, dtype: str | None) -> Exclusion | None:
        if nz is None:
            return None
        if nz == 2 and not self.release.has("nz_mode_2"):
            return _unsupported(f"vllm-ascend {self.release} has no NZ mode 2, and silently runs mode 1")
        dtype = effective_dtype(model, dtype)
        if nz == 0:
            forced = converts(dtype, 0, self.release, self.soc)
            return _unsupported("310P converts weights to NZ whatever the mode") if forced else None
        dtypes = (dtype, "int8") if model.quantization else (dtype,)
        converted = [converts(each, nz, self.release, self.soc) for each in dtypes]
        converted_below = [converts(each, nz - 1, self.release, self.soc) for each in dtypes]
        if converted == converted_below:
            reason = f"NZ {nz} converts the same {'/'.join(dtypes)} weights as NZ {nz - 1}"
            return Exclusion(Kind.DUPLICATE, reason, {"nz": nz - 1})
        return None

    def _connector(self, parallel: Parallel, config: dict[str, Any] | None) -> Exclusion | None:
        return connector_takes_layout(parallel, config) if parallel.roles else None

    def _waking(self, sleep: int, nz: int | None) -> Exclusion | None:
        reason = "waking with NZ on is refused; one case for each model and NZ mode checks that"
        return Exclusion(Kind.EXPECTED_ERROR, reason) if sleep and nz else None
