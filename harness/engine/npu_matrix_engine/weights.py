"""The worker methods behind the sleep check."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_matrix_engine import ascend

_SAMPLES_PER_DIMENSION = 8


class WeightMethods:
    """Mixed into vLLM's worker, which provides these attributes."""

    device: Any
    model_config: Any
    get_model: Any
    execute_dummy_batch: Any

    def npu_matrix_memory(self) -> dict[str, int]:
        """Bytes: `used` on the device, `offloaded` to the host, and the `weights`' size. Safe in sleep."""
        sizes = {one.data_ptr(): one.numel() * one.element_size() for one in self.get_model().parameters()}
        return {**ascend.memory(sizes), "weights": sum(sizes.values())}

    def npu_matrix_device_memory(self) -> dict[str, int]:
        """Bytes `used` on the device. Unlike `npu_matrix_memory`, it needs no sleep mode."""
        import torch

        free, total = torch.npu.mem_get_info()
        return {"used": total - free}

    def npu_matrix_dummy_steps(self) -> dict[str, int]:
        """Count the steps that this worker has run only to keep in step with other DP ranks."""
        if not hasattr(self, "_npu_matrix_dummy_steps"):
            self._npu_matrix_dummy_steps = 0
            run_step = self.execute_dummy_batch

            def counted(*args: Any, **kwargs: Any) -> Any:
                self._npu_matrix_dummy_steps += 1
                return run_step(*args, **kwargs)

            self.execute_dummy_batch = counted
        return {"steps": self._npu_matrix_dummy_steps}

    def npu_matrix_weights(self) -> dict[str, Any]:
        """A checksum of a sample of each tensor. Where sleep unmaps memory, wake the weights first."""
        model = self.get_model()
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return {"checksums": {name: _checksum(tensor) for name, tensor in tensors if tensor.numel()}}

    def npu_matrix_reload_weights(self, path: str) -> None:
        """For vllm-ascend releases whose worker cannot reload. Unquantized checkpoints only.

        Every tensor keeps its address, which captured graphs and the sleep allocator rely on.
        """
        model = self.get_model()
        with _experts_as_in_checkpoint(model, self.model_config.hf_text_config.hidden_size):
            model.load_weights(_checkpoint_tensors(Path(path)))
        for module in model.modules():
            if hasattr(getattr(module, "impl", None), "W_UV"):
                _derive_latent_weights(module, self.model_config.dtype)


def _checksum(tensor: Any) -> int:
    grid = tuple(slice(None, None, max(1, size // _SAMPLES_PER_DIMENSION)) for size in tensor.shape)
    return zlib.crc32(repr(tensor.detach()[grid].cpu().tolist()).encode())


def _checkpoint_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    from safetensors.torch import load_file

    for file in sorted(folder.glob("*.safetensors")):
        yield from load_file(file).items()


@contextmanager
def _experts_as_in_checkpoint(model: Any, hidden_size: int) -> Iterator[None]:
    """vllm-ascend keeps expert weights transposed (except under GE), in parameters that lost their loader.

    From 0.12 `wake_up` leaves them as transposed views, which have to be turned back as well.
    """
    turned = []
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        if "w13_weight" not in own:
            continue
        w13, w2 = own["w13_weight"], own["w2_weight"]
        # Either one may be square, and then its shape says nothing. They are never both square.
        is_transposed = w13.shape[2] != hidden_size or w2.shape[1] != hidden_size
        for weight in (w13, w2):
            weight.weight_loader = module.weight_loader
            if is_transposed:
                weight.data = weight.data.transpose(1, 2)
            if not weight.is_contiguous():
                turned.append(weight)
    yield
    for weight in turned:
        weight.data = weight.data.transpose(1, 2)


def _derive_latent_weights(attention: Any, dtype: Any) -> None:
    """MLA computes two matrices from kv_b_proj after loading. No checkpoint holds them."""
    before = {name: getattr(attention.impl, name) for name in ("W_UV", "W_UK_T")}
    attention.impl.process_weights_after_loading(dtype)
    for name, tensor in before.items():
        setattr(attention.impl, name, tensor.copy_(getattr(attention.impl, name)))
