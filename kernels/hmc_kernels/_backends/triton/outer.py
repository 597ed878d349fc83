"""Products that contract each group's rows. One program sums a whole tile, so the order of sums is fixed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import block_scaled, launch, numbers
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._backends.triton.product import EXACT, step
from hmc_kernels._backends.triton.product_tiles import choose_tiles, place
from hmc_kernels._backends.triton.quantize import dequantized
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.strides import is_transposed


@triton.jit
def _gathered(matrix, sources, rows, mask, first, limit, SIZE: tl.constexpr, dtype: tl.constexpr):
    if sources is not None:
        rows = tl.load(sources + rows, mask, 0).to(tl.int64)
    return read(matrix, 0, None, rows, mask, first, limit, None, SIZE, dtype)


@triton.jit(do_not_specialize=["count"])
def _outer(
    out, left, right, left_sources, right_sources, ends, count,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    ROW_TILES: tl.constexpr = (HEIGHT + TILES.rows - 1) // TILES.rows
    COLUMN_TILES: tl.constexpr = (WIDTH + TILES.columns - 1) // TILES.columns
    group = (tl.program_id(0) // (ROW_TILES * COLUMN_TILES)).to(tl.int64)
    row_tile, column_tile = place(tl.program_id(0) % (ROW_TILES * COLUMN_TILES), ROW_TILES, COLUMN_TILES)
    top, first = row_tile * TILES.rows, column_tile * TILES.columns
    rows, row_mask = span(top, HEIGHT, None, TILES.rows, 1)
    if ends is None:
        start, depth = tl.full((), 0, tl.int64), count
    else:
        start = tl.maximum(tl.load(ends + group - 1, group > 0, 0).to(tl.int32), 0)
        depth = tl.minimum(tl.maximum(tl.load(ends + group).to(tl.int32), 0), count) - start
        start = start.to(tl.int64)
    total = tl.full((TILES.rows, TILES.columns), 0, tl.float32)
    for at in range(0, depth, TILES.depth):
        if left.scale is None:
            places, mask = span(at, depth, None, TILES.depth, 1)
            places += start
            one = _gathered(left, left_sources, places, mask, top, HEIGHT, TILES.rows, TILES.dtype)
            other = _gathered(right, right_sources, places, mask, first, WIDTH, TILES.columns, TILES.dtype)
            total = numbers.dot(one.T, other, total, tl.constexpr(TILES.precision))
        else:
            total = step(
                total, left, right, group, start, rows, row_mask, first, WIDTH, None, at, depth,
                TILES, TILES.depth, TILES.dtype,
            )  # fmt: skip
    columns, column_mask = span(first, WIDTH, None, TILES.columns, 1)
    write(out, group, rows, row_mask, columns, column_mask, total)


def outer(
    out: Tensor,
    left: Weight,
    right: Weight,
    dtype: torch.dtype,
    ends: Tensor | None,
    sources: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """out [G, M, N] = left [R, M] transposed times right [R, N], over each group's rows.

    Both are plain, and then each may be gathered by its `sources`, or both are grouped column-wise MXFP8.
    """
    if 1 not in out.stride()[-2:]:  # as PEFT's factor, in which no two of a tile's values are neighbours
        outer(dense := out.new_empty(out.shape), left, right, dtype, ends, sources)
        out.copy_(dense)
        return
    if is_transposed(out):
        out, left, right, sources = out.mT, right, left, sources[::-1]
    decodes = not block_scaled.is_offered(out.device)
    if decodes and isinstance(left, QuantizedWeight) and isinstance(right, QuantizedWeight):
        left, right, dtype = dequantized(left, EXACT, ends), dequantized(right, EXACT, ends), EXACT
    count, (height, width) = (left if sources[0] is None else sources[0]).shape[0], out.shape[-2:]
    sides = (describe(left.mT if isinstance(left, QuantizedWeight) else left), describe(right))
    tiles = choose_tiles(left, right, dtype, height, width, 64, widest=128)
    options = tiles.options
    if any(side is not None for side in sources):  # the pipeline splits its stages between index and row
        options["num_stages"] = 2 * tiles.stages - 1
    groups = 1 if ends is None else len(ends)
    grid = (groups * triton.cdiv(height, tiles.rows) * triton.cdiv(width, tiles.columns),)
    launch.launch(
        _outer, grid, describe(out), *sides, *sources, ends, count, HEIGHT=height, WIDTH=width, **options
    )
