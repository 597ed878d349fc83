"""Rows times their group's matrix. The rows are gathered on the way in, or scattered on the way out."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import block_scaled, launch, numbers
from hmc_kernels._backends.triton.matrices import describe, read, read_quantized, scaled_dot, span, write
from hmc_kernels._backends.triton.product_tiles import Tiles, choose_tiles, count_row_tiles, locate, place
from hmc_kernels._backends.triton.quantize import dequantized
from hmc_kernels._core.quantized import COLUMNWISE, QuantizedWeight, Weight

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
        self, dtype: torch.dtype, rows: int, gap: int | None = None, widest: int = 256
    ) -> tuple[tuple[Any, ...], dict[str, Any], Tiles]:
        """The arguments and constants that a kernel hands on to `product`, for `rows` in a typical group."""
        left, right, (depth, width) = self.left, self.right, self.right.shape[-2:]
        if isinstance(left, QuantizedWeight):
            both = isinstance(right, QuantizedWeight) and block_scaled.is_mxfp8(right, COLUMNWISE)
            dtype = EXACT if both else dtype
            if not (both and block_scaled.is_offered(left.qdata.device)):
                left = dequantized(left, dtype)  # once, and not again for each tile of columns
        tiles = choose_tiles(left, right, dtype, rows, width, depth, widest)
        bias = None if self.bias is None else self.bias.unsqueeze(-2)
        added = map(describe, (bias, self.lora_hidden, self.lora_b))
        arguments = (describe(left), describe(right, gap), *added, self.sources)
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
    left, right, bias, lora_hidden, lora_b, sources, group, rows, row_mask, first, limit, gap,
    DEPTH: tl.constexpr, RANK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A float32 tile of a `Product`: `rows` by the columns of a `span`."""
    taken = rows if sources is None else tl.load(sources + rows, row_mask, 0).to(tl.int64)
    if TILES.swapped:
        total = tl.full((TILES.columns, TILES.rows), 0, tl.float32)
    else:
        total = tl.full((TILES.rows, TILES.columns), 0, tl.float32)
    for at in range(0, DEPTH, TILES.depth):
        total = step(
            total, left, right, group, None, taken, row_mask, first, limit, gap, at, DEPTH,
            TILES, TILES.depth, TILES.dtype,
        )  # fmt: skip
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


@triton.jit(do_not_specialize=["groups", "count", "row_tiles"])
def _multiply(
    out, left, right, bias, lora_hidden, lora_b, sources, targets, ends, groups, count, row_tiles, scale,
    REST: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, RANK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    row_tile, column_tile = place(tl.program_id(0), row_tiles, (WIDTH + TILES.columns - 1) // TILES.columns)
    group, first_row, end = locate(row_tile, ends, groups, count, TILES.rows, REST)
    if end == 0:
        return
    rows, first = first_row + tl.arange(0, TILES.rows), column_tile * TILES.columns
    row_mask = rows < end
    columns, mask = span(first, WIDTH, None, TILES.columns, 1)
    if REST and group == groups:
        write(out, 0, rows, row_mask, columns, mask, tl.full((TILES.rows, TILES.columns), 0, tl.float32))
        return
    total = product(
        left, right, bias, lora_hidden, lora_b, sources, group, rows, row_mask, first, WIDTH, None,
        DEPTH, RANK, TILES,
    )  # fmt: skip
    if scale is not None:
        total *= scale
    if targets is not None:
        rows = tl.load(targets + rows, row_mask, 0).to(tl.int64)
    write(out, 0, rows, row_mask, columns, mask, total)


def multiply(
    out: Tensor,
    terms: Product,
    dtype: torch.dtype,
    ends: Tensor | None = None,
    targets: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Fills out[targets] with `scale` times the product, whose operands are multiplied in `dtype`.

    With a scale, the rows after the last group become zero. Without one they are left as they are.
    """
    (count, width), groups = out.shape, 1 if ends is None else len(ends)
    (arguments, constants, tiles), rest = terms.prepare(dtype, count // groups), scale is not None
    row_tiles = count_row_tiles(count, groups + rest, tiles.rows)
    launch.launch(
        _multiply,
        (row_tiles * triton.cdiv(width, tiles.columns),),
        *(describe(out), *arguments, targets, ends, groups, count, row_tiles, scale),
        **{"REST": rest, "WIDTH": width, **constants},
    )
    return out
