"""The gradient of sparse attention's keys.

Adding each query's share to each of its keys atomically would move far more than the products do. But
neighbouring queries read much the same keys. So queries by keys are cut into cells, and a cell that is dense
enough sums its queries' shares in registers, and adds them once. Only the other slots are added one by one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import load_columns, tile_size
from hmc_kernels._backends.triton.mla_lists import LONGEST_BLOCK, Lists, head_rows, tile_rows, workspace_cells
from hmc_kernels._backends.triton.numbers import dot

#: Of a cell.
QUERIES, _KEYS = tl.constexpr(64), tl.constexpr(128)
#: A cell is dense from this many slots on. Below it, its products with zeros would cost more than they save.
_DENSE = tl.constexpr(QUERIES.value * _KEYS.value // 8)


def table_bytes(keys: int, room: int) -> int:
    """For each query. With far more keys than a list holds there is none, or its cost would be quadratic."""
    return 2 * _KEYS.value * triton.cdiv(keys, _KEYS.value) if keys <= 256 * room and room < 2**15 else 0


@triton.jit(do_not_specialize=["blocks"])
def _find_slots(table, lists, blocks, GROUP: tl.constexpr, SIZE: tl.constexpr):
    """table [queries, keys] gets each key's slot in its query's list. A key may have two: either does."""
    tile, slot = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    place, listed = tile * lists.room + slot, slot < tl.load(lists.counts + tile)
    member = tl.arange(0, GROUP)[:, None]
    reads = (tl.load(lists.readers + place, listed, 0)[None, :] >> member) & 1 != 0
    at = (tile * GROUP + member) * blocks * _KEYS + tl.load(lists.rows + place, listed, 0)[None, :]
    tl.store(table + at, slot.to(tl.int16)[None, :], reads)


@triton.jit(do_not_specialize=["queries", "blocks"])
def _claim(dense, claimed, table, room, queries, blocks, GROUP: tl.constexpr):
    """Decides whether a cell is dense, and if so marks its slots."""
    cell = tl.program_id(0).to(tl.int64)
    query = (cell // blocks * QUERIES + tl.arange(0, QUERIES))[:, None]
    key = cell % blocks * _KEYS + tl.arange(0, _KEYS)[None, :]
    slot = tl.load(table + query * blocks * _KEYS + key, query < queries, -1)
    is_dense = tl.sum((slot >= 0).to(tl.int32)) >= _DENSE
    tl.store(dense + cell, is_dense.to(tl.int8))
    if is_dense:
        tl.store(claimed + query // GROUP * room + slot, 1, slot >= 0)


@triton.jit
def _sum_over_queries(
    total, workspace, operand, slots, stride, room, start, stop, first,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    for step in range(0, (stop - start) * STEPS):
        query, head = (start + step // STEPS).to(tl.int64), step % STEPS * ROWS + tl.arange(0, ROWS)
        slot = tl.load(slots + query * stride).to(tl.int32)[:, None]
        cell = (query // GROUP * room + slot) * (GROUP * HEADS) + query % GROUP * HEADS + head[None, :]
        weights = tl.load(workspace + cell, (slot >= 0) & (head < HEADS)[None, :], 0.0)
        rows = load_columns(head_rows(operand, query, head), head < HEADS, first, COLUMNS, WIDTH)
        total = dot(weights, rows, total, PRECISION)
    return total


@triton.jit(do_not_specialize=["queries", "keys", "blocks"])
def _add_cells(
    totals, q, grad, shares, grad_scores, queries, scale, dense, table, room, keys, blocks,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    SLICES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    cell, first = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * COLUMNS
    if tl.load(dense + cell) == 0:
        return
    key, start = cell % blocks * _KEYS + tl.arange(0, _KEYS), cell // blocks * QUERIES
    stop, slots, stride = tl.minimum(start + QUERIES, queries), table + key, blocks * _KEYS
    total = tl.full((_KEYS, COLUMNS), 0, tl.float32)
    total = _sum_over_queries(
        total, grad_scores, q, slots, stride, room, start, stop, first,
        HEADS, WIDTH, GROUP, PRECISION, ROWS, COLUMNS,
    )  # fmt: skip
    total = _sum_over_queries(
        total * scale, shares, grad, slots, stride, room, start, stop, first,
        HEADS, WIDTH, GROUP, PRECISION, ROWS, COLUMNS,
    )  # fmt: skip
    column = first + tl.arange(0, COLUMNS)[None, :]
    targets = totals + key.to(tl.int64)[:, None] * WIDTH + column
    tl.atomic_add(targets, total, (key < keys)[:, None] & (column < WIDTH), sem="relaxed")


@triton.jit(do_not_specialize=["queries"])
def _add_slots(
    totals, q, grad, shares, grad_scores, queries, scale, lists, claimed,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Those that no cell has claimed. A program takes a slice of the columns for all of a tile's heads."""
    BLOCKS: tl.constexpr = (GROUP * HEADS + ROWS - 1) // ROWS
    SLICES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    block, first = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * COLUMNS
    tile = (block // BLOCKS).to(tl.int64)
    count, last = tl.load(lists.counts + tile), tl.full((1024,), -1, tl.int32)
    for start in range(0, count, 1024):
        slots = start + tl.arange(0, 1024)
        last = tl.where(tl.load(claimed + tile * lists.room + slots, slots < count, 1) == 0, slots, last)
    count = tl.max(last) + 1
    if count == 0:
        return
    query, head, there = tile_rows(tile, block % BLOCKS, queries, HEADS, GROUP, ROWS)
    heads = load_columns(head_rows(q, query, head), there, first, COLUMNS, WIDTH)
    grads = load_columns(head_rows(grad, query, head), there, first, COLUMNS, WIDTH)
    column = first + tl.arange(0, COLUMNS)[None, :]
    for start in range(0, count, KEYS):
        slot = start + tl.arange(0, KEYS)
        place = tile * lists.room + slot
        cell, exists = workspace_cells(place, block % BLOCKS, HEADS, GROUP, ROWS)
        # Transposed, because warps share out only the rows of a product that feeds another.
        by_key = dot(tl.trans(heads), tl.load(grad_scores + cell, exists, 0.0), None, PRECISION) * scale
        by_key = tl.trans(dot(tl.trans(grads), tl.load(shares + cell, exists, 0.0), by_key, PRECISION))
        unclaimed = tl.load(claimed + place, slot < count, 1) == 0
        key = tl.load(lists.rows + place, slot < count, 0).to(tl.int64)
        mask = unclaimed[:, None] & (column < WIDTH)
        tl.atomic_add(totals + key[:, None] * WIDTH + column, by_key, mask, sem="relaxed")


def add_to_keys(
    totals: Tensor, operands: tuple[Any, ...], lists: Lists, in_cells: bool, tiles: dict[str, Any]
) -> None:
    """Adds a run of queries to `totals` [keys, width]. `operands` are the arguments that follow that."""
    (keys, width), group, heads, queries = totals.shape, tiles["GROUP"], tiles["HEADS"], operands[4]
    claimed, slices = torch.zeros_like(lists.rows, dtype=torch.int8), triton.cdiv(width, tiles["COLUMNS"])
    if in_cells and table_bytes(keys, lists.room):
        blocks = triton.cdiv(keys, _KEYS.value)
        table = totals.new_full((queries, blocks * _KEYS.value), -1, dtype=torch.int16)
        dense = claimed.new_empty(triton.cdiv(queries, QUERIES.value) * blocks)
        grid = len(lists.counts), lists.room // LONGEST_BLOCK
        launch.launch(_find_slots, grid, table, lists, blocks, GROUP=group, SIZE=LONGEST_BLOCK)
        launch.launch(
            _claim,
            (len(dense),),
            dense,
            claimed,
            table,
            lists.room,
            queries,
            blocks,
            GROUP=group,
            num_warps=8,
        )
        own = {name: value for name, value in tiles.items() if name != "KEYS"}
        # The pipeline splits its stages between a slot and its row.
        own |= {
            "ROWS": tile_size(heads, 64 if operands[2].itemsize == 2 else 16),
            "num_stages": 5,
            "num_warps": 8,
        }
        found = dense, table, lists.room, keys, blocks
        launch.launch(_add_cells, (len(dense) * slices,), totals, *operands, *found, **own)
    programs = len(lists.counts) * triton.cdiv(group * heads, tiles["ROWS"]) * slices
    launch.launch(_add_slots, (programs,), totals, *operands, lists, claimed, **tiles)
