"""vLLM's CPU worker, with working PP, sleep and reloading."""

from __future__ import annotations

from typing import Any

import torch
from vllm._custom_ops import cpu_prepack_moe_weight
from vllm.config import CompilationMode, ParallelConfig
from vllm.v1.worker.cpu_worker import CPUWorker

from npu_matrix_engine.cpu import kernels, sampling


class Worker(CPUWorker):
    """A sleep loses what it would lose on an accelerator, by zeroing it. It frees no memory."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kernels.install()
        super().__init__(*args, **kwargs)
        self._kept: list[tuple[Any, Any]] = []  # each tensor that waking restores, and its copy
        if self.compilation_config.mode == CompilationMode.NONE:
            torch.compiler.set_stance("force_eager")  # or the sampler's helpers are traced even so
        self.keep_tokens_whole()

    def keep_tokens_whole(self) -> None:
        """Under DP x TP + EP, vLLM's DeepSeek splits tokens over the TP ranks, and tells from the count
        whether it has. With one token it cannot, and silently takes a rank's padding for the token.
        """
        if self.model_config.hf_text_config.model_type.startswith("deepseek"):
            ParallelConfig.use_sequence_parallel_moe = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        sampling.install(self.model_runner)
        if self.parallel_config.pipeline_parallel_size > 1:
            # Stock vLLM makes the buffers between stages while warming up, which eager mode skips.
            self.model_runner.intermediate_tensors = self.get_model().make_empty_intermediate_tensors(
                batch_size=self.model_runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )

    def sleep(self, level: int = 1) -> None:
        weights = [parameter.data for parameter in self.get_model().parameters()]
        self._kept = [(weight, weight.clone()) for weight in weights] if level == 1 else []
        for tensor in (*weights, *self.model_runner.kv_caches):
            tensor.zero_()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            while self._kept:
                weight, copy = self._kept.pop()
                weight.copy_(copy)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self.repack_experts()

    def repack_experts(self) -> None:
        """The kernel reads experts in a packed layout, which stock vLLM makes on the first load only."""
        for layer in self.get_model().modules():
            if hasattr(layer, "w13_weight"):
                isa = layer.quant_method.moe_kernel.fused_experts.isa
                for weight in (layer.w13_weight.data, layer.w2_weight.data):
                    weight.copy_(cpu_prepack_moe_weight(weight, isa))
