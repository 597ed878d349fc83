"""A matrix or a stack of them, plain or quantized, as one argument of a kernel, and its tiles."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._core.quantized import BLOCK, Weight

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Coding:
    """
    Attributes:
        element, per_byte, scale: As the format has them.
        divides: The global scale divides the blocks' scales, if there is one.
        height, width: Of the block that shares a scale.
        step: A kernel loads one scale for this many columns.
        transposed: The operand is the transpose of the matrix that is described.
        converts: The GPU has an instruction that widens E4M3.
    """

    element: str
    per_byte: int
    scale: str
    divides: bool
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
    zero_point: Tensor | None = None
    zero_stack_stride: int | None = None
    zero_row_stride: int | None = None
    zero_column_stride: int | None = None
    global_scale: Tensor | None = None
    global_stack_stride: int | None = None
    global_row_stride: int | None = None


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    stack, row, column = tensor.stride() if tensor.ndim == 3 else (0, *tensor.stride())
    return stack, row, column


def _with_strides(tensor: Tensor | None) -> tuple[Any, ...]:
    return (None,) * 4 if tensor is None else (tensor, *_strides(tensor))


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
    scaling = spec.scale, spec.global_scale == "divides", height, width, step
    coding = Coding(spec.element, spec.per_byte, *scaling, operand.transposed, converts)
    constant = coding if found.interpreted else tl.constexpr(coding)  # the interpreter would not unwrap it
    scale = scale.view(torch.uint8) if scale.element_size() == 1 else scale
    members = *_with_strides(qdata.view(torch.uint8)), *_with_strides(scale), constant
    return Matrix._make(
        (*members, *_with_strides(operand.zero_point), *_with_strides(operand.global_scale)[:3])
    )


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
    columns, mask = span(first, limit, gap, SIZE, matrix.coding.per_byte)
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
def _e4m3(codes, CONVERTS: tl.constexpr):
    """In float16. A code's fields are moved to those of one, which gets subnormal codes right too."""
    if CONVERTS:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        size = wide & 0x7F
        return _as_half(tl.where(size == 0x7F, 0x7E00, size << 7) | (wide & 0x80) << 8) * 256.0


@triton.jit
def _offset(integers):
    """2²³ more than each, in float32, without a conversion, of which a GPU does few at a time."""
    return (integers.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _values(codes, CODING: tl.constexpr):
    """In float32. Integers are `_offset`."""
    wide = codes.to(tl.uint16)
    if CODING.element == "uint8":
        values = _offset(codes)
    elif CODING.element == "uint4":
        values = _offset(tl.interleave(codes & 15, codes >> 4))
    elif CODING.element == "e5m2":
        values = _as_half(wide << 8)
    elif CODING.element == "e2m1":
        low, high = (wide & 7) << 9 | (wide & 8) << 12, (wide & 0x70) << 5 | (wide & 0x80) << 8
        values = _as_half(tl.interleave(low, high)) * 16384.0
    else:
        values = _e4m3(codes, CODING.converts)
    return values.to(tl.float32)


@triton.jit
def _scales(scales, CODING: tl.constexpr):
    if CODING.scale == "e8m0":  # byte 0 is a subnormal and byte 255 is NaN: both take the top fraction bit
        byte = scales.to(tl.int32)
        return (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    elif CODING.scale == "e4m3":
        return _e4m3(scales, CODING.converts).to(tl.float32)
    else:
        return numbers.widen(scales)


@triton.jit
def decode(codes, scales, zero_points, global_scales, CODING: tl.constexpr):
    """In float32. The zero points are `_offset`, and shaped as the scales are."""
    values, scales = _values(codes, CODING), _scales(scales, CODING)
    if global_scales is not None:
        global_scales = tl.broadcast_to(global_scales, scales.shape)
        scales = tl.div_rn(scales, global_scales) if CODING.divides else scales * global_scales
    blocks = values.reshape(scales.shape[0], scales.shape[1], CODING.step)
    if zero_points is not None:
        blocks -= zero_points[:, :, None]
    elif CODING.element == "uint4" or CODING.element == "uint8":
        blocks -= 8388608.0 + (8 if CODING.element == "uint4" else 128)
    return (blocks * scales[:, :, None]).reshape(values.shape)


@triton.jit
def _read_zero_points(matrix, group, rows, row_mask, first, limit, gap, SIZE: tl.constexpr):
    columns, mask = span(first, limit, gap, SIZE, matrix.coding.step)
    block = (columns // (matrix.coding.width // matrix.coding.step))[None, :]
    data = matrix.zero_point + group * matrix.zero_stack_stride + rows[:, None] * matrix.zero_row_stride
    data += block // matrix.coding.per_byte * matrix.zero_column_stride
    packed = tl.load(data, row_mask[:, None] & mask[None, :], 0).to(tl.int32)
    return _offset(packed if matrix.coding.per_byte == 1 else (packed >> (block.to(tl.int32) % 2 * 4)) & 15)


@triton.jit
def scaled_dot(left, left_scales, LEFT: tl.constexpr, right, right_scales, RIGHT: tl.constexpr, total):
    """`total` plus the product of two tiles of `read_quantized`, the right one transposed."""
    if numbers.INTERPRETED:  # it has no dot_scaled
        one, other = (
            decode(left, left_scales, None, None, LEFT),
            decode(right, right_scales, None, None, RIGHT),
        )
        return tl.dot(one, other.T, total)
    else:
        ONE: tl.constexpr = LEFT.element
        OTHER: tl.constexpr = RIGHT.element
        return tl.dot_scaled(left, left_scales, ONE, right.T, right_scales, OTHER, total)


@triton.jit
def read(matrix, group, start, rows, row_mask, first, limit, gap, SIZE: tl.constexpr, dtype: tl.constexpr):
    """A tile of matrix `group` in `dtype`: int64 `rows` by the columns of a `span`.

    Outside them it is 0, but for the rest of a last block of integers, which is finite.
    """
    if matrix.scale is None:
        columns, mask = span(first, limit, gap, SIZE, 1)
        data = matrix.data + group * matrix.stack_stride + rows[:, None] * matrix.row_stride
        tile = tl.load(data + columns[None, :] * matrix.column_stride, row_mask[:, None] & mask[None, :], 0)
        return numbers.convert(tile, dtype)
    else:
        codes, scales = read_quantized(matrix, group, start, rows, row_mask, first, limit, gap, SIZE)
        zero_points, global_scales = None, None
        if matrix.zero_point is not None:
            zero_points = _read_zero_points(matrix, group, rows, row_mask, first, limit, gap, SIZE)
        if matrix.global_scale is not None:
            by_row = (
                matrix.global_scale + group * matrix.global_stack_stride + rows * matrix.global_row_stride
            )
            global_scales = tl.load(by_row, row_mask, 1.0)[:, None]
        return numbers.narrow(decode(codes, scales, zero_points, global_scales, matrix.coding), dtype)


@triton.jit
def write(matrix, group, rows, row_mask, columns, column_mask, tile):
    data = matrix.data + group * matrix.stack_stride + rows[:, None] * matrix.row_stride
    numbers.store(
        data + columns[None, :] * matrix.column_stride, tile, row_mask[:, None] & column_mask[None, :]
    )
