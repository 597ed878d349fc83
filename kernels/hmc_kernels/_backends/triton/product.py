"""Rows times their group's matrix. The rows may be gathered on the way in."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import block_scaled, descriptors, launch, numbers
from hmc_kernels._backends.triton.matrices import describe, read, read_quantized, scaled_dot, span, write
from hmc_kernels._backends.triton.product_tiles import (
    Tiles,
    choose_tiles,
    count_row_tiles,
    count_splits,
    count_tiles,
    locate,
    place,
)
from hmc_kernels._backends.triton.quantize import dequantized
from hmc_kernels._core.quantized import COLUMNWISE, QuantizedWeight, Weight
from hmc_kernels._core.size_classes import tile_rows

#: It holds the values of MXFP8 exactly.
EXACT = torch.bfloat16


class Product(NamedTuple):
    """left[sources] [R, K] times right [G, K, N], plus lora_hidden times lora_b [G, rank, N], plus bias.

    Without groups there is no G. The bias is [G, N]. A quantized left is row-wise MXFP8.
    """

    left: Weight
    right: Weight
    sources: Tensor | None = None
    bias: Tensor | None = None
    lora_hidden: Tensor | None = None
    lora_b: Tensor | None = None

    def prepare(
        self, dtype: torch.dtype, rows: int, gap: int | None = None, widest: int = 256, shares: bool = True
    ) -> tuple[tuple[Any, ...], dict[str, Any], Tiles]:
        """The arguments and constants that a kernel hands on to `product`, for `rows` in a typical group."""
        left, right, (depth, width) = self.left, self.right, self.right.shape[-2:]
        if isinstance(left, QuantizedWeight):
            both = isinstance(right, QuantizedWeight) and block_scaled.is_mxfp8(right, COLUMNWISE)
            dtype = EXACT if both else dtype
            if not (both and block_scaled.is_offered(left.qdata.device)):
                left = dequantized(left, dtype)  # once, and not again for each tile of columns
        tiles = choose_tiles(left, right, dtype, rows, width, depth, widest, shares)
        bias = None if self.bias is None else self.bias.unsqueeze(-2)
        added = map(describe, (bias, self.lora_hidden, self.lora_b))
        by_tma = [None, None]
        if tiles.described and isinstance(right, Tensor):
            by_tma[1] = descriptors.of_stack(right, tiles.depth, tiles.columns, gap)
        if by_tma[1] is not None and self.sources is None:
            by_tma[0] = descriptors.of_rows(left, tiles.rows, tiles.depth)
        arguments = (describe(left), describe(right, gap), *by_tma, *added, self.sources)
        rank = 0 if self.lora_hidden is None else self.lora_hidden.shape[1]
        return arguments, {"DEPTH": depth, "RANK": rank, **tiles.options}, tiles


@triton.jit
def step(
    total, left, right, group, start, rows, row_mask, first, limit, gap, at, depth,
    TILES: tl.constexpr, SIZE: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """Adds the product of the SIZE places from `at` on, of `depth` in all."""
    if left.scale is not None:
        columns, mask = span(first, limit, gap, TILES.columns, 1)
        one, one_scales = read_quantized(left, group, start, rows, row_mask, at, depth, None, SIZE)
        other, scales = read_quantized(right, group, start, columns, mask, at, depth, None, SIZE)
        return scaled_dot(one, one_scales, left.coding, other, scales, right.coding, total)
    else:
        one = read(left, group, start, rows, row_mask, at, depth, None, SIZE, dtype)
        if right.scale is not None and right.coding.transposed:
            columns, mask = span(first, limit, gap, TILES.columns, 1)
            other = read(right, group, start, columns, mask, at, depth, None, SIZE, dtype).T
        else:
            places, mask = span(at, depth, None, SIZE, 1)
            other = read(right, group, start, places, mask, first, limit, gap, TILES.columns, dtype)
        if TILES.swapped:
            return numbers.dot(other.T, one.T, total, tl.constexpr(TILES.precision))
        else:
            return numbers.dot(one, other, total, tl.constexpr(TILES.precision))


@triton.jit
def product(
    left, right, left_tma, right_tma, bias, lora_hidden, lora_b, sources,
    group, first_row, end, first, limit, gap,
    DEPTH: tl.constexpr, RANK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A float32 tile of a `Product`: rows from `first_row` by the columns of a `span`.

    Rows from `end` on hold anything. With splits, the grid's second axis says which part of the sum it is.
    """
    rows = first_row + tl.arange(0, TILES.rows)
    row_mask = rows < end
    taken = rows if sources is None else tl.load(sources + rows, row_mask, 0).to(tl.int64)
    if TILES.swapped:
        total = tl.full((TILES.columns, TILES.rows), 0, tl.float32)
    else:
        total = tl.full((TILES.rows, TILES.columns), 0, tl.float32)
    PART: tl.constexpr = ((DEPTH - 1) // (TILES.depth * TILES.splits) + 1) * TILES.depth
    for done in range(0, PART, TILES.depth):
        at = done if TILES.splits == 1 else tl.program_id(1) * PART + done
        if right_tma is None:
            total = step(
                total, left, right, group, None, taken, row_mask, first, limit, gap, at, DEPTH,
                TILES, TILES.depth, TILES.dtype,
            )  # fmt: skip
        else:
            if left_tma is None:
                one = read(left, group, None, taken, row_mask, at, DEPTH, None, TILES.depth, TILES.dtype)
            else:
                one = left_tma.load([first_row.to(tl.int32), at])
            other = descriptors.read_stack(right_tma, group, at, first, TILES)
            total = numbers.dot(one, other, total, tl.constexpr(TILES.precision))
    if RANK > 0:
        SIZE: tl.constexpr = 16 if RANK <= 16 else 32
        for at in tl.range(0, RANK, SIZE, num_stages=1):
            total = step(
                total, lora_hidden, lora_b, group, None, rows, row_mask, first, limit, gap, at, RANK,
                TILES, SIZE, lora_b.data.dtype.element_ty,
            )  # fmt: skip
    if TILES.swapped:
        total = total.T
    if bias.data is not None:
        columns, mask = span(first, limit, gap, TILES.columns, 1)
        own = bias.data + group * bias.stack_stride
        total += numbers.widen(tl.load(own + columns * bias.column_stride, mask, 0.0))[None, :]
    return total


@triton.jit
def zero_rest(out, ends, groups, count, WIDTH: tl.constexpr):
    """The programs take turns at the rows after the last group."""
    ROWS: tl.constexpr = 256 if numbers.INTERPRETED else 16
    start = tl.maximum(tl.load(ends + groups - 1).to(tl.int32), 0)
    for top in range(start + tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows, row_mask = span(top, count, None, ROWS, 1)
        for first in range(0, WIDTH, 256):
            columns, mask = span(first, WIDTH, None, 256, 1)
            write(out, 0, rows, row_mask, columns, mask, tl.full((ROWS, 256), 0, tl.float32))


@triton.jit(do_not_specialize=["groups", "count"])
def _multiply(
    out, left, right, left_tma, right_tma, bias, lora_hidden, lora_b, sources, ends, groups, count, scale,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = (WIDTH + TILES.columns - 1) // TILES.columns
    row_tiles, split = count_tiles(ends, groups, count, TILES.rows), tl.program_id(1).to(tl.int64)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), disable_licm=True):
        row_tile, column_tile = place(tile, row_tiles, COLUMN_TILES)
        group, first_row, end = locate(row_tile, ends, groups, count, TILES.rows)
        first = column_tile * TILES.columns
        total = product(
            left, right, left_tma, right_tma, bias, lora_hidden, lora_b, sources,
            group, first_row, end, first, WIDTH, None, DEPTH, RANK, TILES,
        )  # fmt: skip
        if scale is not None:
            total *= scale
        rows = first_row + tl.arange(0, TILES.rows)
        columns, mask = span(first, WIDTH, None, TILES.columns, 1)
        write(out, split, rows, rows < end, columns, mask, total)
    if scale is not None:
        zero_rest(out, ends, groups, count, WIDTH)


@triton.jit
def _add_splits(out, parts, bias, WIDTH: tl.constexpr, SPLITS: tl.constexpr, SIZE: tl.constexpr):
    """In a fixed order, which atomic additions would not have."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE
    columns, mask = span(first, WIDTH, None, SIZE, 1)
    own = parts.data + tl.arange(0, SPLITS)[:, None] * parts.stack_stride + row * parts.row_stride
    total = tl.sum(tl.load(own + columns[None, :], mask[None, :], 0.0), 0)
    if bias is not None:
        total += numbers.widen(tl.load(bias + columns, mask, 0.0))
    numbers.store(out.data + row * out.row_stride + columns * out.column_stride, total, mask)


def multiply(
    out: Tensor, terms: Product, dtype: torch.dtype, ends: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Fills `out` with `scale` times the product, whose operands are multiplied in `dtype`.

    With a scale, the rows after the last group become zero. Without one they are left as they are.
    """
    (count, width), groups = out.shape, 1 if ends is None else len(ends)
    arguments, constants, tiles = terms.prepare(dtype, count // groups)
    most = count_row_tiles(count, groups, tiles.rows) * triton.cdiv(width, tiles.columns)
    launch.launch(
        _multiply,
        (tiles.programs(most, out.device),),
        *(describe(out), *arguments, ends, groups, count, scale),
        **{"WIDTH": width, **constants},
    )
    return out


def multiply_dense(out: Tensor, left: Tensor, right: Weight, bias: Tensor | None) -> None:
    """Without groups. A few rows make too few tiles to fill a GPU, so several programs share each sum."""
    (count, width), depth = out.shape, left.shape[1]
    arguments, constants, tiles = Product(left, right).prepare(left.dtype, count)
    splits = count_splits(tiles, width, depth, out.device) if tile_rows(count) < 128 else 1
    if splits == 1:
        multiply(out, Product(left, right, bias=bias), left.dtype)
        return
    parts = out.new_empty(splits, count, width, dtype=torch.float32)
    launch.launch(
        _multiply,
        (triton.cdiv(count, tiles.rows) * triton.cdiv(width, tiles.columns), splits),
        *(describe(parts), *arguments, None, 1, count, None),
        **{"WIDTH": width, **constants, "TILES": replace(tiles, splits=splits)},
    )
    operands = describe(out), describe(parts), None if bias is None else bias.contiguous()
    launch.launch(
        _add_splits, (count, triton.cdiv(width, 256)), *operands, WIDTH=width, SPLITS=splits, SIZE=256
    )
