"""A matrix or a stack of them, plain or quantized, as one argument of a kernel, and its tiles."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._core.kernel import operands
from hmc_kernels._core.quantized import BLOCK, QuantizedWeight, Weight

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Coding:
    """
    Attributes:
        element, scale: As the format has them.
        height, width: Of the block that shares a scale.
        step: A kernel loads one scale for this many columns.
        transposed: The operand is the transpose of the matrix that is described.
        converts: The GPU has an instruction that widens E4M3.
    """

    element: str
    scale: str
    height: int
    width: int
    step: int
    transposed: bool
    converts: bool


class Matrix(NamedTuple):
    """A single matrix has a `stack_stride` of 0. Quantized data are bytes, and `coding` is a constant.

    An absent operand has no `data`: before 3.7, Triton cannot compare a tuple that holds None with None.
    """

    data: Any = None
    stack_stride: int | None = None
    row_stride: int | None = None
    column_stride: int | None = None
    scale: Tensor | None = None
    scale_stack_stride: int | None = None
    scale_row_stride: int | None = None
    scale_column_stride: int | None = None
    coding: Any = None


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    stack, row, column = tensor.stride() if tensor.ndim == 3 else (0, *tensor.stride())
    return stack, row, column


def unsupported_weight(call: object) -> str | None:
    for _, weight in operands(call):
        if not isinstance(weight, QuantizedWeight):
            continue
        if weight.spec.is_integer or weight.spec.scale not in ("e8m0", "float32"):
            return f"its kernels do not decode {weight.format}"
        if weight.takes_int8 and getattr(call, "int8_activations", False):
            return "its kernels do not multiply in integers"
    return None


def describe(operand: Weight | None, gap: int | None = None) -> Any:
    """A quantized operand is described so that its blocks run along the rows. `gap` is as `span` takes it."""
    if operand is None:
        return Matrix()
    if isinstance(operand, Tensor):
        return Matrix(operand, *_strides(operand))
    operand = operand.flipped() if operand.block[1] == 1 else operand
    qdata, scale, (height, width) = operand.qdata, operand.scale, operand.block
    found, spec = launch.properties(qdata.device), operand.spec
    step = math.gcd(width, BLOCK, 0 if operand.transposed else gap or 0)
    converts = found.capability >= 89 and not found.interpreted
    coding = Coding(spec.element, spec.scale, height, width, step, operand.transposed, converts)
    constant = coding if found.interpreted else tl.constexpr(coding)  # the interpreter would not unwrap it
    scale = scale.view(torch.uint8) if spec.scale == "e8m0" else scale
    return Matrix(qdata.view(torch.uint8), *_strides(qdata), scale, *_strides(scale), constant)


@triton.jit
def span(first, limit, gap, SIZE: tl.constexpr, STEP: tl.constexpr):
    """SIZE places from `first` on, counted in STEPs, and which of them are below `limit`.

    With a `gap`, the second half repeats the first that much further on, as up rows follow gate rows.
    """
    lane = tl.arange(0, SIZE // STEP)
    if STEP > 1:
        first, limit = first // STEP, (limit + (STEP - 1)) // STEP
    if gap is None:
        index = first + lane
        return index.to(tl.int64), index < limit
    else:
        index = first + lane % (SIZE // STEP // 2)
        return (index + lane // (SIZE // STEP // 2) * (gap // STEP)).to(tl.int64), index < limit


@triton.jit
def read_quantized(matrix, group, start, rows, row_mask, first, limit, gap, SIZE: tl.constexpr):
    """The bytes and the scales of a tile. Columns count from the group's `start`, if blocks restart there."""
    codes, scales = matrix.data, matrix.scale
    codes, scales = codes + group * matrix.stack_stride, scales + group * matrix.scale_stack_stride
    if start is not None:
        codes += start * matrix.column_stride
        scales += (start // 32 + group) * matrix.scale_column_stride
    columns, mask = span(first, limit, gap, SIZE, 2 if matrix.coding.element == "e2m1" else 1)
    codes += rows[:, None] * matrix.row_stride
    codes = tl.load(codes + columns[None, :] * matrix.column_stride, row_mask[:, None] & mask[None, :], 0)
    columns, mask = span(first, limit, gap, SIZE, matrix.coding.step)
    scales += (rows // matrix.coding.height)[:, None] * matrix.scale_row_stride
    scales += (columns // (matrix.coding.width // matrix.coding.step))[None, :] * matrix.scale_column_stride
    return codes, tl.load(scales, row_mask[:, None] & mask[None, :], 0)


@triton.jit
def _as_half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def decode(codes, scales, CODING: tl.constexpr):
    """In float32. A code's fields are moved to those of a float16, which gets subnormal codes right too."""
    wide = codes.to(tl.uint16)
    if CODING.element == "e5m2":
        values = _as_half(wide << 8)
    elif CODING.element == "e2m1":
        low, high = (wide & 7) << 9 | (wide & 8) << 12, (wide & 0x70) << 5 | (wide & 0x80) << 8
        values = _as_half(tl.join(low, high).reshape(codes.shape[0], 2 * codes.shape[1])) * 16384.0
    elif CODING.converts:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = wide & 0x7F
        values = _as_half(tl.where(size == 0x7F, 0x7E00, size << 7) | (wide & 0x80) << 8) * 256.0
    if CODING.scale == "e8m0":  # byte 0 is a subnormal and byte 255 is NaN: both take the top fraction bit
        byte = scales.to(tl.int32)
        scales = (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    blocks = values.to(tl.float32).reshape(scales.shape[0], scales.shape[1], CODING.step)
    return (blocks * scales[:, :, None]).reshape(values.shape)


@triton.jit
def scaled_dot(left, left_scales, LEFT: tl.constexpr, right, right_scales, RIGHT: tl.constexpr, total):
    """`total` plus the product of two tiles of `read_quantized`, the right one transposed."""
    if numbers.INTERPRETED:  # it has no dot_scaled
        return tl.dot(decode(left, left_scales, LEFT), decode(right, right_scales, RIGHT).T, total)
    else:
        ONE: tl.constexpr = LEFT.element
        OTHER: tl.constexpr = RIGHT.element
        return tl.dot_scaled(left, left_scales, ONE, right.T, right_scales, OTHER, total)


@triton.jit
def read(matrix, group, start, rows, row_mask, first, limit, gap, SIZE: tl.constexpr, dtype: tl.constexpr):
    """A tile of matrix `group` in `dtype`: int64 `rows` by the columns of a `span`, and 0 outside them."""
    if matrix.scale is None:
        columns, mask = span(first, limit, gap, SIZE, 1)
        data = matrix.data + group * matrix.stack_stride + rows[:, None] * matrix.row_stride
        tile = tl.load(data + columns[None, :] * matrix.column_stride, row_mask[:, None] & mask[None, :], 0)
        return numbers.convert(tile, dtype)
    else:
        codes, scales = read_quantized(matrix, group, start, rows, row_mask, first, limit, gap, SIZE)
        return numbers.narrow(decode(codes, scales, matrix.coding), dtype)


@triton.jit
def write(matrix, group, rows, row_mask, columns, column_mask, tile):
    data = matrix.data + group * matrix.stack_stride + rows[:, None] * matrix.row_stride
    numbers.store(
        data + columns[None, :] * matrix.column_stride, tile, row_mask[:, None] & column_mask[None, :]
    )
