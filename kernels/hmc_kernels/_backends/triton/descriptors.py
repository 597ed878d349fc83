"""Tiles that the GPU's copy engine (TMA) fetches, on sm_90 and later, while the threads only multiply."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hmc_kernels._core.quantized import Weight


def _descriptor(tensor: Tensor, *block: int) -> Any:
    """None unless its last axis is dense, and all else is aligned to 16 bytes."""
    *strides, last = tensor.stride()
    offsets = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides))
    if last != 1 or not tensor.numel() or 0 in strides or any(offset % 16 for offset in offsets):
        return None
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))


def of_rows(left: Weight, rows: int, depth: int) -> Any:
    return _descriptor(left, rows, depth) if isinstance(left, Tensor) else None


def of_stack(right: Tensor, depth: int, columns: int, gap: int | None) -> Any:
    """For [G, K, N]. One that lies as [G, N, K] has four axes, and a `gap` parts its columns in two."""
    stack = right if right.ndim == 3 else right[None]
    if stack.stride(1) != 1:
        return None if gap else _descriptor(stack, 1, depth, columns)
    parts = 2 if gap else 1
    return _descriptor(stack.mT.unflatten(1, (parts, -1)), 1, parts, columns // parts, depth)


@triton.jit
def read_stack(stack, group, at, first, TILES: tl.constexpr):
    """[depth, columns], and 0 outside the matrix."""
    if len(stack.block_shape) == 3:
        return stack.load([group.to(tl.int32), at, first]).reshape(TILES.depth, TILES.columns)
    else:
        return stack.load([group.to(tl.int32), 0, first, at]).reshape(TILES.columns, TILES.depth).T
