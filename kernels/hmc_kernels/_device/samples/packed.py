"""Samples of quantization, and of products with packed operands."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._device.draw import Draw
from hmc_kernels._device.samples.common import GROUPS, RowClass, Sample, Sampler
from hmc_kernels._device.size_classes import MANY_ROWS
from hmc_kernels._packed import Packed

#: Sizes that stand for all multiples of a number. Codes and scales have aligned rows from different ones on.
_ALIGNED = {2048: 2048, 512: 512, 32: 96, 16: 112, 1: 110}


def _aligned_alike(size: int, most: int = 2048) -> int:
    return next(small for unit, small in _ALIGNED.items() if unit <= most and size % unit == 0)


def _ends(like: Tensor | None, rows: int) -> Tensor | None:
    """An empty group, and groups that end inside a block."""
    return None if like is None else torch.tensor((rows // 3 | 1, rows // 3 | 1, rows), dtype=like.dtype)


def _shape(x: Tensor | Packed, *_: Any) -> tuple[int, int]:
    """A quantizer's binary depends only on what divides its sizes."""
    return _aligned_alike(x.shape[-2], 32), _aligned_alike(x.shape[-1])


def _quantize(x: Tensor, ends: Any, ceil: bool, by_row: Any, by_column: Any) -> Sample:
    draw, shape = Draw(), _shape(x)
    ends = _ends(ends, shape[0])
    outputs = (draw.like(by_row, *shape), draw.like(by_column, *shape, ends=ends))
    return Sample((draw.like(x, *shape), ends, ceil, *outputs))


def _dequantize(packed: Packed, ends: Any, out: Tensor) -> Sample:
    draw, shape = Draw(), _shape(packed)
    ends = _ends(ends, shape[0])
    return Sample((draw.like(packed, *shape, ends=ends), ends, draw.like(out, *shape)))


def _packed_linear_sizes(x: Tensor, weight: Packed, *_: Any) -> tuple[int, ...]:
    """For many rows the weight is only dequantized."""
    rows = RowClass.of(x.shape[:-1].numel())
    return rows.fewest(), *(map(_aligned_alike, weight.shape) if rows.tile == MANY_ROWS else weight.shape)


def _packed_linear(x: Tensor, weight: Packed, bias: Any) -> Sample:
    draw, (rows, outputs, inputs) = Draw(), _packed_linear_sizes(x, weight)
    weight = draw.like(weight, outputs, inputs, size=inputs**-0.5)
    return Sample((draw.like(x, rows, inputs), weight, draw.like(bias, outputs)))


def _matmul_sizes(left: Packed, right: Packed, ends: Any, *_: Any) -> tuple[Any, ...]:
    return RowClass.of(left.shape[0], None if ends is None else len(ends), quantized=True), *right.shape[-2:]


def _mxfp8_matmul(left: Packed, right: Packed, ends: Any, bias: Any, out: Tensor) -> Sample:
    draw, groups = Draw(), () if ends is None else (GROUPS,)
    row_class, depth, width = _matmul_sizes(left, right, ends)
    rows = row_class.fewest(*groups)
    operands = (draw.like(left, rows, depth), draw.like(right, *groups, depth, width), _ends(ends, rows))
    return Sample((*operands, draw.like(bias, *groups, width), draw.like(out, rows, width)))


def _outer_sizes(left: Packed, right: Packed, *_: Any) -> tuple[int, ...]:
    return _aligned_alike(left.shape[0], 32), left.shape[1], right.shape[1]


def _mxfp8_outer(left: Packed, right: Packed, ends: Any, out: Tensor) -> Sample:
    draw, groups, (rows, height, width) = Draw(), () if ends is None else (GROUPS,), _outer_sizes(left, right)
    ends = _ends(ends, rows)
    operands = (draw.like(left, rows, height, ends=ends), draw.like(right, rows, width, ends=ends))
    return Sample((*operands, ends, draw.like(out, *groups, height, width)))


def _linear_sizes(x: Tensor, weight: Tensor, *_: Any) -> tuple[int, ...]:
    return RowClass.of(len(x), quantized=True).fewest(), *weight.shape


def _mxfp8_linear(x: Tensor, weight: Tensor, bias: Any, kept: Any, y: Tensor) -> Sample:
    draw, (rows, outputs, inputs) = Draw(), _linear_sizes(x, weight)
    operands = (draw.like(x, rows, inputs), draw.like(weight, outputs, inputs), draw.like(bias, outputs))
    return Sample((*operands, draw.like(kept, rows, inputs), draw.like(y, rows, outputs)))


def _mxfp8_linear_backward(grad: Tensor, kept: Any, weight: Tensor, grad_x: Any, grad_weight: Any) -> Sample:
    draw, (rows, outputs, inputs) = Draw(), _linear_sizes(grad, weight)
    rest = (kept, rows), (weight, outputs), (grad_x, rows), (grad_weight, outputs)
    return Sample((draw.like(grad, rows, outputs), *(draw.like(like, size, inputs) for like, size in rest)))


SAMPLERS = {
    "quantize": Sampler(_quantize, _shape),
    "dequantize": Sampler(_dequantize, _shape),
    "packed_linear": Sampler(_packed_linear, _packed_linear_sizes),
    "mxfp8_matmul": Sampler(_mxfp8_matmul, _matmul_sizes),
    "mxfp8_outer": Sampler(_mxfp8_outer, _outer_sizes),
    "mxfp8_linear": Sampler(_mxfp8_linear, _linear_sizes),
    "mxfp8_linear_backward": Sampler(
        _mxfp8_linear_backward, lambda grad, kept, weight, *_: _linear_sizes(grad, weight)
    ),
}
