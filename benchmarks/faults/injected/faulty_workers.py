"""The CPU worker with one fault each, modelled on reported bugs. Only the engine imports this."""

import time
from typing import Any

from npu_matrix_engine.cpu.worker import Worker
from vllm.model_executor.layers.linear import RowParallelLinear


def _retile(weight: Any) -> None:
    """Into 16 x 16 tiles, as Ascend's NZ format stores a matrix, while the kernel still reads rows."""
    rows, columns = weight.shape
    tiles = weight.data.view(rows // 16, 16, columns // 16, 16).permute(2, 0, 1, 3)
    weight.data.copy_(tiles.reshape(rows, columns))


class Healthy(Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # The last list, since an image encoder has one too.
        *_, layers = (one for name, one in self.get_model().named_modules() if name.endswith(".layers"))
        self.inject(layers[len(layers) // 2])

    def inject(self, layer: Any) -> None:
        """Is given the model's middle layer."""


class WrongLayout(Healthy):
    def inject(self, layer: Any) -> None:
        _retile(layer.mlp.down_proj.weight)


class PartlyWrongLayout(Healthy):
    """Costs a few points of accuracy. The benchmark of the accuracy gate uses it."""

    def inject(self, layer: Any) -> None:
        _retile(layer.mlp.down_proj.weight[:256])


class SwappedRows(Healthy):
    def inject(self, layer: Any) -> None:
        weight = layer.mlp.down_proj.weight.data
        weight[:32] = weight[:32].roll(16, 0)


class WrongLayoutOnOneTpRank(Healthy):
    def inject(self, layer: Any) -> None:
        if self.rank == 1:
            _retile(layer.mlp.down_proj.weight)


class OneBadDpRank(Healthy):
    def inject(self, layer: Any) -> None:
        if self.parallel_config.data_parallel_index == 1:
            _retile(layer.self_attn.o_proj.weight)


class SwappedExperts(Healthy):
    def inject(self, layer: Any) -> None:
        for name, weight in layer.named_parameters():
            if self.rank == 1 and name.endswith(("w13_weight", "w2_weight")):
                weight.data[:2] = weight.data[:2].flip(0)


class ShortRotaryCache(Healthy):
    def inject(self, layer: Any) -> None:
        cache = layer.self_attn.rotary_emb.cos_sin_cache
        cache[400:] = cache[399]


class SilentlyEager(Healthy):
    def inject(self, layer: Any) -> None:
        self.get_model().model.do_not_compile = True


class SilentlyWithoutEp(Healthy):
    def __init__(self, vllm_config: Any, **kwargs: Any) -> None:
        vllm_config.parallel_config.enable_expert_parallel = False
        super().__init__(vllm_config, **kwargs)


class WrongInSomeSteps(Healthy):
    """One layer's attention output is a tenth too small, in the steps that `strikes` picks."""

    scale = 1.0

    def inject(self, layer: Any) -> None:
        layer.self_attn.register_forward_hook(lambda module, inputs, output: output * self.scale)

    def execute_model(self, step: Any) -> Any:
        self.scale = 0.9 if self.strikes(step) else 1.0
        return super().execute_model(step)

    def strikes(self, step: Any) -> bool:
        raise NotImplementedError


class WrongInDecode(WrongInSomeSteps):
    def strikes(self, step: Any) -> bool:
        return bool(step.total_num_scheduled_tokens == len(step.num_scheduled_tokens))


class WrongUnderLoad(WrongInSomeSteps):
    def strikes(self, step: Any) -> bool:
        return len(step.num_scheduled_tokens) > 8


class WrongAtOneBatchSize(WrongInSomeSteps):
    def strikes(self, step: Any) -> bool:
        return bool(step.total_num_scheduled_tokens == len(step.num_scheduled_tokens) == 3)


class WrongOnCacheHit(WrongInSomeSteps):
    def strikes(self, step: Any) -> bool:
        return any(request.num_computed_tokens for request in step.scheduled_new_reqs)


class WrongInOneTokenChunk(WrongInSomeSteps):
    def strikes(self, step: Any) -> bool:
        running = step.scheduled_cached_reqs
        return any(
            outputs == 0 and step.num_scheduled_tokens[request] == 1
            for request, outputs in zip(running.req_ids, running.num_output_tokens, strict=True)
        )


class HangsUnderLoad(Healthy):
    def execute_model(self, step: Any) -> Any:
        if len(step.num_scheduled_tokens) > 8:
            time.sleep(3600)
        return super().execute_model(step)


class SleepsNot(Healthy):
    def sleep(self, level: int = 1) -> None:
        pass


class SleepsAtLevelOne(Healthy):
    def sleep(self, level: int = 1) -> None:
        super().sleep(1)


class SkipsReload(Healthy):
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        pass


class LosesBuffer(Healthy):
    def sleep(self, level: int = 1) -> None:
        super().sleep(level)
        self.get_model().model.layers[0].self_attn.rotary_emb.cos_sin_cache.zero_()


class KeepsOldCopy(Healthy):
    """The kernel reads a transposed copy of each row-parallel matrix, which a reload does not reach."""

    def inject(self, layer: Any) -> None:
        for projection in self.get_model().modules():
            if not isinstance(projection, RowParallelLinear):
                continue
            copy = projection.weight.data.t().contiguous()
            projection.forward = lambda x, copy=copy: (x @ copy, None)


class StockReload(Healthy):
    """Injects nothing: it takes away our fix of a bug in vLLM's CPU target."""

    def repack_experts(self) -> None:
        pass


class StockTokenSplit(Healthy):
    """Likewise."""

    def keep_tokens_whole(self) -> None:
        pass
