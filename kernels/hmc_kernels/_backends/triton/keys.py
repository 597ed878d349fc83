"""What the indexer and sparse attention share: runs of queries, spans, and products with rows of keys."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.numbers import dot

#: The most that a call holds at once for its scores and lists, unless one tile of queries needs more.
WORKSPACE_BYTES = 256 << 20


def runs(queries: int, group: int, bytes_each: int) -> Iterator[slice]:
    """Runs of about equal length, of whole tiles of `group` queries, whose workspace is bounded."""
    group = max(group, 4)  # so that every run is aligned as the first is, and none compiles anew
    tiles = triton.cdiv(queries, group)
    most = max(WORKSPACE_BYTES // max(bytes_each * group, 1), 1)
    step = group * triton.cdiv(tiles, triton.cdiv(tiles, most)) if tiles else 1
    return (slice(start, start + step) for start in range(0, queries, step))


def unit_stride(tensor: Tensor) -> Tensor:
    """Copied only if its last axis is not dense."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def precision(dtype: torch.dtype) -> str:
    """Where the user allows TF32, three products in bfloat16 cost little more, and keep 16 bits."""
    return "bf16x3" if launch.precision(dtype) == "tf32" else "ieee"


def tile_size(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, within bounds. `tl.dot` needs 16."""
    return max(min(triton.next_power_of_2(size), most), least)


@triton.jit
def load_spans(spans, query, there):
    """The first row of each query's sequence, and the rows from and up to which it reads."""
    base = tl.load(spans + 3 * query, there, 0)
    return (
        base,
        base + tl.load(spans + 3 * query + 1, there, 0),
        base + tl.load(spans + 3 * query + 2, there, 0),
    )


@triton.jit
def load_columns(rows, there, first, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """A tile from pointers to the starts of rows, with zeros for what is not there."""
    column = first + tl.arange(0, COLUMNS)[None, :]
    if WIDTH % COLUMNS == 0:
        return tl.load(rows[:, None] + column, there[:, None], 0.0)
    else:
        return tl.load(rows[:, None] + column, there[:, None] & (column < WIDTH), 0.0)


@triton.jit
def products(
    left, left_there, right, right_there, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr
):
    """Each left row times each right row, `DEPTH` columns at a time: for rows too wide to be held whole."""
    total = tl.full((left.shape[0], right.shape[0]), 0, tl.float32)
    for first in range(0, WIDTH, DEPTH):
        one = load_columns(left, left_there, first, DEPTH, WIDTH)
        other = load_columns(right, right_there, first, DEPTH, WIDTH)
        total = dot(one, tl.trans(other), total, PRECISION)
    return total
