"""Values to MXFP8, and codes back to values. Codes are rounded by integer steps, alike on any GPU."""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._backends.triton.product_tiles import count_row_tiles, locate
from hmc_kernels._core.quantized import MXFP8, ROWWISE, QuantizedWeight, Weight, scales_shape
from hmc_kernels._core.records import map_tensors
from hmc_kernels._core.strides import as_stack, is_transposed

#: Row numbers are 32-bit, and a tile may reach past the last. Offsets are 64-bit.
MOST_ROWS = 2**31 - 2**16


@triton.jit
def _encode(blocks, AXIS: tl.constexpr, E5M2: tl.constexpr, CEIL: tl.constexpr):
    """Codes and scales as bytes, for float32 blocks of 32 along AXIS."""
    TOP: tl.constexpr = 15 if E5M2 else 8
    DROPPED: tl.constexpr = 21 if E5M2 else 20  # bits of the fraction
    SMALLEST_NORMAL: tl.constexpr = (127 - (14 if E5M2 else 6)) << 23
    bits = blocks.to(tl.int32, bitcast=True)
    amax = tl.max(bits & 0x7FFFFFFF, AXIS, keep_dims=True)
    broken = amax >= 0x7F800000
    # Both formats end at 1.75 times a power of two: above that, the sum carries into the exponent.
    scales = tl.maximum(((tl.minimum(amax, 0x7F800000) + (0x1FFFFF if CEIL else 0)) >> 23) - TOP, 0)
    size = tl.abs(blocks) * ((254 - scales) << 23).to(tl.float32, bitcast=True)
    size = tl.minimum(size, 57344.0 if E5M2 else 448.0)
    # The last bit of `large` is worth one step of the code, so the sum rounds to steps, with ties to even.
    power = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, SMALLEST_NORMAL)
    large = power + (DROPPED << 23)
    steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
    codes = (((power - SMALLEST_NORMAL) >> DROPPED) + steps) | ((bits >> 24) & 0x80)
    return tl.where(broken, 0x7F, codes).to(tl.uint8), tl.where(broken, 255, scales).to(tl.uint8)


@triton.jit
def _write_bytes(matrix, batch, rows, row_mask, columns, column_mask, tile):
    data = matrix.data + batch * matrix.stack_stride + rows[:, None] * matrix.row_stride
    tl.store(data + columns[None, :] * matrix.column_stride, tile, row_mask[:, None] & column_mask[None, :])


@triton.jit(do_not_specialize=["groups", "row_tiles"])
def _quantize(
    x, row_codes, row_scales, column_codes, column_scales, ends, groups, height, width, row_tiles,
    E5M2: tl.constexpr, CEIL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column_tiles = (width + (COLUMNS - 1)) // COLUMNS
    tile, first = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * COLUMNS
    batch = (tile // row_tiles).to(tl.int64)
    group, top, end = locate(tile % row_tiles, ends, groups, height, ROWS)
    rows = top + tl.arange(0, ROWS)
    row_mask = rows < end
    columns, mask = span(first, width, None, COLUMNS, 1)
    values = read(x, batch, None, rows, row_mask, first, width, None, COLUMNS, tl.float32)
    if row_codes.data is not None:
        codes, scales = _encode(values.reshape(ROWS, COLUMNS // 32, 32), 2, E5M2, CEIL)
        blocks, block_mask = span(first, width, None, COLUMNS, 32)
        _write_bytes(row_codes, batch, rows, row_mask, columns, mask, codes.reshape(ROWS, COLUMNS))
        _write_bytes(
            row_scales, batch, rows, row_mask, blocks, block_mask, scales.reshape(ROWS, COLUMNS // 32)
        )
    if column_codes.data is not None:
        codes, scales = _encode(values.reshape(ROWS // 32, 32, COLUMNS), 1, E5M2, CEIL)
        starts = top + 32 * tl.arange(0, ROWS // 32)
        scales = scales.reshape(ROWS // 32, COLUMNS)
        _write_bytes(column_codes, batch, rows, row_mask, columns, mask, codes.reshape(ROWS, COLUMNS))
        _write_bytes(column_scales, batch, starts // 32 + group, starts < end, columns, mask, scales)


@triton.jit(do_not_specialize=["groups", "column_tiles"])
def _dequantize(
    out, weight, ends, groups, height, width, column_tiles,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The blocks run along the rows, so groups are runs of columns."""
    row_tiles = (height + (ROWS - 1)) // ROWS
    tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    batch = (tile // row_tiles).to(tl.int64)
    rows, row_mask = span(tile % row_tiles * ROWS, height, None, ROWS, 1)
    group, first, end = locate(column_tile, ends, groups, width, COLUMNS)
    if ends is None:
        values = read(weight, batch, None, rows, row_mask, first, end, None, COLUMNS, tl.float32)
    else:
        values = read(weight, group, first, rows, row_mask, 0, end - first, None, COLUMNS, tl.float32)
    columns, mask = span(first, end, None, COLUMNS, 1)
    write(out, batch, rows, row_mask, columns, mask, values)


@triton.jit(do_not_specialize=["count"])
def _round_to_int8(out, x, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, row_mask = span(tl.program_id(0).to(tl.int64) * ROWS, count, None, ROWS, 1)
    first = tl.program_id(1) * COLUMNS
    blocks = read(x, 0, None, rows, row_mask, first, width, None, COLUMNS, tl.float32)
    blocks = blocks.reshape(ROWS, COLUMNS // 32, 32)
    amax = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2, keep_dims=True)  # a NaN is the largest
    amax = tl.maximum(amax, 27 << 23).to(tl.float32, bitcast=True)
    top = tl.full(amax.shape, 127, tl.float32)
    codes = blocks * tl.div_rn(top, amax) + 12582912.0 - 12582912.0  # to the nearest, with ties to even
    columns, mask = span(first, width, None, COLUMNS, 1)
    write(out, 0, rows, row_mask, columns, mask, (codes * tl.div_rn(amax, top)).reshape(ROWS, COLUMNS))


def int8_input(x: Tensor, weight: Weight) -> Tensor:
    """As the reference's, for a matrix. The product is still in x's dtype, so rounding saves no time here."""
    if not (isinstance(weight, QuantizedWeight) and weight.takes_int8):
        return x
    out, tile = x.new_empty(x.shape), _tile(x)
    grid = triton.cdiv(len(x), tile["ROWS"]), triton.cdiv(x.shape[1], tile["COLUMNS"])
    options = {"enable_fp_fusion": False, **tile}  # a tie falls as in the reference
    launch.launch(_round_to_int8, grid, describe(out), describe(x), *x.shape, **options)
    return out


def _tile(like: Tensor) -> dict[str, int]:
    """Long in the direction in which `like` lies."""
    short, long = (128, 256) if launch.properties(like.device).interpreted else (32, 128)
    return {"ROWS": long, "COLUMNS": short} if is_transposed(like) else {"ROWS": short, "COLUMNS": long}


def quantize(
    x: Tensor,
    by_row: QuantizedWeight | None,
    by_column: QuantizedWeight | None,
    ends: Tensor | None = None,
    ceil: bool = True,
) -> None:
    (*batch, height, width), tile, groups = x.shape, _tile(x), 1 if ends is None else len(ends)
    parts = [t for p in (by_row, by_column) for t in ((None, None) if p is None else (p.qdata, p.scale))]
    outputs = [describe(part if part is None else as_stack(part).view(torch.uint8)) for part in parts]
    e5m2 = any(side.spec.element == "e5m2" for side in (by_row, by_column) if side is not None)
    row_tiles = count_row_tiles(height, groups, tile["ROWS"])
    launch.launch(
        _quantize,
        (math.prod(batch) * row_tiles * triton.cdiv(width, tile["COLUMNS"]),),
        *(describe(as_stack(x)), *outputs, ends if ends is None else ends.contiguous()),
        *(groups, height, width, row_tiles),
        **{"E5M2": e5m2, "CEIL": ceil, **tile},
    )


def dequantize(weight: QuantizedWeight, ends: Tensor | None, out: Tensor) -> None:
    """`out` is shaped as the codes are stored."""
    matrix, out = describe(map_tensors(as_stack, replace(weight, transposed=False))), as_stack(out)
    out = out.mT if weight.block[1] == 1 else out
    (*batch, height, width), tile, groups = out.shape, _tile(out), 1 if ends is None else len(ends)
    column_tiles = count_row_tiles(width, groups, tile["COLUMNS"])
    launch.launch(
        _dequantize,
        (math.prod(batch) * triton.cdiv(height, tile["ROWS"]) * column_tiles,),
        *(describe(out), matrix, ends if ends is None else ends.contiguous()),
        *(groups, height, width, column_tiles),
        **tile,
    )


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool) -> Tensor:
    if transposed:
        return like.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
    return like.new_empty(shape, dtype=dtype)


def empty_mxfp8(
    x: Tensor, block: tuple[int, int], ends: Tensor | None = None, transposed: bool = False
) -> QuantizedWeight:
    """Room for x in E4M3. With `transposed`, the codes lie column by column."""
    scale = x.new_empty(scales_shape(x.shape, block, None if ends is None else len(ends)), dtype=torch.uint8)
    return QuantizedWeight(_empty(x, x.shape, torch.float8_e4m3fn, transposed), scale, MXFP8, block)


def quantized(x: Tensor, block: tuple[int, int] = ROWWISE, ends: Tensor | None = None) -> QuantizedWeight:
    """E4M3 under ceil scales, as training has it. The codes lie as x does."""
    out = empty_mxfp8(x, block, ends, is_transposed(x))
    quantize(x, out if block == ROWWISE else None, None if block == ROWWISE else out, ends)
    return out


def dequantized(weight: QuantizedWeight, dtype: torch.dtype, ends: Tensor | None = None) -> Tensor:
    """The values lie as the codes do."""
    out = _empty(weight.qdata, weight.stored_shape, dtype, is_transposed(weight.qdata))
    dequantize(weight, ends, out)
    return out.mT if weight.transposed else out
