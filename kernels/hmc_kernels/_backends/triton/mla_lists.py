"""Lists the keys that each tile of queries reads, so that attention's kernels know only one kind of key.

A tile is as many neighbouring queries as have about 64 heads between them. Its list holds no unused slot, and
holds once a key that lies in several of its queries' spans.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import load_spans, tile_size, unit_stride
from hmc_kernels._core.keys import Keys

#: A list's room is a multiple of this, which no block of keys exceeds.
LONGEST_BLOCK = 128


class Lists(NamedTuple):
    rows: Tensor  # [tiles, room]: the compressed keys are numbered after the original ones
    readers: Tensor  # [tiles, room]: a bit for each of the tile's queries
    counts: Tensor  # [tiles]
    room: int


class Rows(NamedTuple):
    """Both kinds of key, each with the stride of its rows."""

    original: Tensor
    original_stride: int
    compressed: Tensor
    compressed_stride: int


def group_size(q: Tensor) -> int:
    """Queries in a tile. Each multiplies by the keys that the others picked, so a GPU takes few."""
    heads = triton.next_power_of_2(q.shape[1])
    if launch.properties(q.device).interpreted:
        return tile_size(512 // heads, 32, 1)
    return tile_size(64 // heads, max(4, 16 // heads), 1)


def room_for(parts: Sequence[Keys | None], group: int) -> int:
    each = sum(keys.slots for keys in parts if keys)
    return triton.cdiv(max(group * each, 1), LONGEST_BLOCK) * LONGEST_BLOCK


def original_count(parts: Sequence[Keys | None]) -> int:
    return len(parts[0].rows) if parts[0] else 0


def rows_of(q: Tensor, parts: Sequence[Keys | None]) -> Rows:
    """A part that is absent is never read, so anything of the right type stands for it."""
    present = [unit_stride(keys.rows) for keys in parts if keys] or [q[:, 0]]
    return Rows(present[0], present[0].stride(0), present[-1], present[-1].stride(0))


@triton.jit
def _list_part(
    lists, count, queries, spans, indices, slots, places, first_row, GROUP: tl.constexpr, SLOTS: tl.constexpr
):
    tile = tl.program_id(0).to(tl.int64)
    member = tl.arange(0, GROUP)
    query = tile * GROUP + member
    base, begin, end = load_spans(spans, query, query < queries)
    own_bit = (1 << member)[:, None]
    steps = tl.max(end - begin).to(tl.int32) if indices is None else slots
    for first in range(0, steps, SLOTS):
        slot = first + tl.arange(0, SLOTS)[None, :]
        if indices is None:
            row = begin[:, None] + slot
            reads = (row[:, :, None] >= begin[None, None, :]) & (row[:, :, None] < end[None, None, :])
            readers = tl.sum(reads.to(tl.int32) << member[None, None, :], 2)
            listed = (readers & -readers) == own_bit  # by the first that reads it
        else:
            there = (query < queries)[:, None] & (slot < slots)
            row = base[:, None] + tl.load(indices + query[:, None] * slots + slot, there, -1)
            readers = own_bit
            listed = (row >= begin[:, None]) & (row < end[:, None])
        ones = tl.reshape(listed.to(tl.int32), (GROUP * SLOTS,))
        place = tile * lists.room + count - 1 + tl.reshape(tl.cumsum(ones, 0), (GROUP, SLOTS))
        tl.store(lists.rows + place, (first_row + row).to(tl.int32), listed)
        tl.store(lists.readers + place, readers, listed)
        if places is not None:
            tl.store(places + query[:, None] * slots + slot, tl.where(listed, place, -1), there)
        count += tl.sum(ones)
    return count


@triton.jit(do_not_specialize=["queries", "original_count", "slots", "other_slots"])
def _list_keys(
    lists, queries, original_count, spans, indices, slots, places, other_spans, other_indices, other_slots,
    other_places,
    GROUP: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    count = tl.full((), 0, tl.int32)
    if spans is not None:
        count = _list_part(lists, count, queries, spans, indices, slots, places, 0, GROUP, SLOTS)
    if other_spans is not None:
        count = _list_part(
            lists,
            count,
            queries,
            other_spans,
            other_indices,
            other_slots,
            other_places,
            original_count,
            GROUP,
            SLOTS,
        )
    tl.store(lists.counts + tl.program_id(0), count)


def list_keys(
    q: Tensor, parts: Sequence[Keys | None], run: slice, places: Sequence[Tensor | None] = (None, None)
) -> Lists:
    """For the queries in `run`. `places`, shaped like their indices, get each slot's flat place, or -1."""
    queries, group = len(q[run]), group_size(q)
    tiles, room = triton.cdiv(queries, group), room_for(parts, group)
    rows, readers = (q.new_empty(tiles, room, dtype=torch.int32) for _ in range(2))
    lists = Lists(rows, readers, q.new_empty(tiles, dtype=torch.int32), room)
    operands: list[Any] = []
    for keys, place in zip(parts, places, strict=True):
        spans = None if keys is None else keys.spans[run].contiguous()
        indices = None if keys is None or keys.indices is None else keys.indices[run].contiguous()
        operands += [spans, indices, 0 if indices is None else indices.shape[1], place]
    slots = max(512 // group, 64) if group > 4 else 128
    launch.launch(
        _list_keys, (tiles,), lists, queries, original_count(parts), *operands, GROUP=group, SLOTS=slots
    )
    return lists


@triton.jit
def tile_rows(tile, block, queries, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A block of a tile's rows: the query and the head of each, and whether it exists."""
    row = block * ROWS + tl.arange(0, ROWS)
    query = tile * GROUP + row // HEADS
    return query, row % HEADS, (row < GROUP * HEADS) & (query < queries)


@triton.jit
def key_rows(keys, original_count, lists, place, there):
    """Pointers to the rows of the keys at these flat places."""
    row = tl.load(lists.rows + place, there, 0).to(tl.int64)
    original = keys.original + row * keys.original_stride
    compressed = keys.compressed + (row - original_count) * keys.compressed_stride
    return tl.where(row < original_count, original, compressed)


@triton.jit
def is_read(lists, place, there, query, GROUP: tl.constexpr):
    """[rows, keys], or what broadcasts to it."""
    if GROUP == 1:
        return there[None, :]
    else:
        readers = tl.load(lists.readers + place, there, 0)
        return (readers[None, :] >> (query % GROUP).to(tl.int32)[:, None]) & 1 != 0


@triton.jit
def head_rows(operand, query, head):
    pointer, query_stride, head_stride = operand
    return pointer + query * query_stride + head.to(tl.int64) * head_stride


@triton.jit
def workspace_cells(place, block, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """[rows, keys] in backward's workspace [tiles, room, a tile's rows], and which of them exist."""
    row = (block * ROWS + tl.arange(0, ROWS))[:, None]
    return place[None, :] * (GROUP * HEADS) + row, row < GROUP * HEADS
