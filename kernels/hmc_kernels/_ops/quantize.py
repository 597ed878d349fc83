"""The operators that turn values into MXFP8, and packed codes into values."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._ops.checks import check_packed, checked_ends
from hmc_kernels._ops.operator import Operator
from hmc_kernels._packed import (
    COLUMNWISE,
    FP4,
    ROWWISE,
    Packed,
    empty_mxfp8,
    grouped_scale_rows,
    values_shape,
)


def quantize(
    x: Tensor,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    ends: Tensor | None = None,
    element: torch.dtype = torch.float8_e4m3fn,
    ceil: bool = True,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """x [..., M, K] -> a `Packed` or None for each direction.

    `ends` are those of a matrix's groups of rows.
    """
    return _directions(
        _quantize(x.detach(), ends, rowwise, columnwise, element, ceil, backend), rowwise, columnwise
    )


def _directions(
    tensors: list[Tensor], rowwise: bool, columnwise: bool
) -> tuple[Packed | None, Packed | None]:
    return (
        Packed(tensors[0], tensors[1], ROWWISE) if rowwise else None,
        Packed(tensors[-2], tensors[-1], COLUMNWISE) if columnwise else None,
    )


def _allocate(
    x: Tensor, ends: Tensor | None, rowwise: bool, columnwise: bool, element: torch.dtype, *_: Any
) -> list[Tensor]:
    tensors = empty_mxfp8(x, x.shape, ROWWISE, element) if rowwise else []
    if not columnwise:
        return tensors
    if ends is None:
        return tensors + empty_mxfp8(x, x.shape, COLUMNWISE, element)
    scales = x.new_zeros((grouped_scale_rows(x.shape[0], ends.shape[0]), x.shape[1]), dtype=torch.uint8)
    return [*tensors, x.new_empty(x.shape, dtype=element), scales]


def _run_quantize(
    x: Tensor,
    ends: Tensor | None,
    rowwise: bool,
    columnwise: bool,
    element: torch.dtype,
    ceil: bool,
    backend: str,
) -> list[Tensor]:
    ends = checked_ends(ends, x.shape[-2])
    tensors = _allocate(x, ends, rowwise, columnwise, element)
    select(backend, x).quantize(x, ends, ceil, *_directions(tensors, rowwise, columnwise))
    return tensors


def dequantize(
    packed: Packed, dtype: torch.dtype, *, ends: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Each code times its scale in float32, rounded to `dtype`."""
    codes, scales, block = packed.codes.detach(), packed.scales.detach(), list(packed.block)
    # Codes that lie column by column are decoded as they lie.
    turned = ends is None and codes.dtype not in FP4 and codes.stride(-1) != 1 and codes.stride(-2) == 1
    if turned:
        codes, scales, block = codes.mT, scales.mT, block[::-1]
    values = _dequantize(codes, scales, block, ends, dtype, backend)
    return values.mT if turned != packed.transposed else values


def _empty_values(
    codes: Tensor, scales: Tensor, block: list[int], ends: Tensor | None, dtype: torch.dtype, _: str
) -> Tensor:
    return codes.new_empty(values_shape(codes), dtype=dtype)


def _run_dequantize(
    codes: Tensor, scales: Tensor, block: list[int], ends: Tensor | None, dtype: torch.dtype, backend: str
) -> Tensor:
    packed = Packed(codes, scales, (block[0], block[1]))
    check_packed("the tensor", packed, codes, ends)
    ends = checked_ends(ends, codes.shape[-2])
    out = _empty_values(codes, scales, block, ends, dtype, backend)
    select(backend, out).dequantize(packed, ends, out)
    return out


_quantize = Operator(
    "mxfp8_quantize",
    "Tensor x, Tensor? ends, bool rowwise, bool columnwise, ScalarType element, bool ceil, str backend",
    None,
    "Tensor[]",
    _run_quantize,
    _allocate,
)
_dequantize = Operator(
    "dequantize",
    "Tensor codes, Tensor scales, int[] block, Tensor? ends, ScalarType dtype, str backend",
    None,
    "Tensor",
    _run_dequantize,
    _empty_values,
)
