"""The strides that every backend agrees on, and how an operator's outputs get them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._core.quantized import FORMATS, MXFP8, QuantizedWeight, scales_shape


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def has_experts_innermost(factor: Tensor) -> bool:
    """PEFT stores `lora_b` so."""
    return factor.stride(0) == 1 and factor.stride(2) != 1


def as_rows(x: Tensor) -> Tensor:
    """[..., N] as a matrix. It is a view of a contiguous tensor."""
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 1 else x[None]


def as_stack(x: Tensor) -> Tensor:
    """[..., M, N] with at most one leading axis. It is a view of a contiguous tensor."""
    return x.flatten(0, -3) if x.ndim > 3 else x


class Allocator:
    """Makes uninitialised outputs on the device of `like`."""

    def __call__(
        self,
        like: Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        order: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Shape and dtype are `like`'s by default. `order` lists the axes from the outermost in memory."""
        shape = like.shape if shape is None else shape
        if order is None:
            return like.new_empty(shape, dtype=dtype)
        return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)

    def wide(self, like: Tensor, *shape: int) -> Tensor:
        """In the dtype of sums."""
        return self(like, shape, torch.float64 if like.dtype == torch.float64 else torch.float32)

    def heads(self, like: Tensor, width: int | None = None) -> Tensor:
        """[batch, head, position, width], with a position's heads side by side, as projections have."""
        return self(like, like.shape if width is None else (*like.shape[:3], width), order=(0, 2, 1, 3))

    def gradients(self, call: object, needs: Collection[str]) -> dict[str, Any]:
        """`grad_<name>` for each tensor of the call that is among `needs`.

        A stack's has its strides, so that autograd can keep it without a copy.
        """
        return {
            f"grad_{name}": self(x, order=(0, 2, 1) if x.ndim == 3 and is_transposed(x) else None)
            for name, x in vars(call).items()
            if name in needs
        }

    def factor_gradient(self, factor: Tensor) -> Tensor:
        return self(factor, order=(2, 1, 0) if has_experts_innermost(factor) else None)

    def quantized(
        self,
        like: Tensor,
        shape: Sequence[int],
        block: tuple[int, int],
        format: str = MXFP8,
        groups: int | None = None,
    ) -> QuantizedWeight:
        spec = FORMATS[format]
        qdata = self(like, (*shape[:-1], shape[-1] // spec.per_byte), spec.qdata_dtypes[0])
        scale = self(like, scales_shape(shape, block, groups), spec.scale_dtypes[0])
        return QuantizedWeight(qdata, scale, format, block)


EMPTY = Allocator()
