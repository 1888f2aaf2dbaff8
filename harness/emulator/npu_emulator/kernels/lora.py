"""vllm-ascend's LoRA kernels. As in its csrc/kernels, a row whose slot is negative is left alone."""

from torch import Tensor

from npu_emulator.kernels.registry import extension_kernel


def _products(x: Tensor, weight: Tensor, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the rows of each slot that is in use, with their product by its weight."""
    products = []
    for slot in slots[slots >= 0].unique().tolist():
        rows = (slots == slot).nonzero()[:, 0]
        products.append((rows, x[rows].float() @ weight[slot].flatten(0, -2).float().T))
    return products


@extension_kernel
def bgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    for rows, product in _products(x, weight, indices[: len(x)]):
        y[rows] = (scale * product).to(y.dtype)


@extension_kernel
def bgmv_expand(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, offset: int, size: int) -> Tensor:
    columns = y[:, offset : offset + size]
    for rows, product in _products(x, weight, indices[: len(x)]):
        columns[rows] = (columns[rows] + product).to(y.dtype)
    return y


@extension_kernel
def sgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor, y: Tensor, scale: float) -> None:
    bgmv_shrink(x, weight, indices.repeat_interleave(lengths), y, scale)


@extension_kernel
def sgmv_expand(
    x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor, y: Tensor, offset: int, size: int
) -> Tensor:
    return bgmv_expand(x, weight, indices.repeat_interleave(lengths), y, offset, size)
