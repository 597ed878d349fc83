"""Sparse flash MLA's forward pass: an online softmax over each tile's list of keys."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import load_columns, precision, products, runs, tile_size, unit_stride
from hmc_kernels._backends.triton.mla_backward import mla_backward, unsupported_reason
from hmc_kernels._backends.triton.mla_lists import (
    LONGEST_BLOCK,
    group_size,
    head_rows,
    is_read,
    key_rows,
    list_keys,
    original_count,
    room_for,
    rows_of,
    tile_rows,
)
from hmc_kernels._backends.triton.numbers import dot, narrow, store, widen
from hmc_kernels._core.size_classes import FEW_QUERIES
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.mla import Mla, MlaBackward

_MARGIN = 8192  # bytes of shared memory for reductions and changes of layout
_MOST_SPLITS = tl.constexpr(32)


@triton.jit
def _store_columns(rows, there, first, tile, WIDTH: tl.constexpr):
    column = first + tl.arange(0, tile.shape[1])[None, :]
    store(rows[:, None] + column, tile, there[:, None] & (column < WIDTH))


@triton.jit
def _scores(heads, values, scale, PRECISION: tl.constexpr):
    """Triton gives each warp whole rows of a product that feeds another, so that two groups of warps would
    compute the same 64 rows. It does not follow a result through a branch, and then shares out the keys.
    """
    scores = dot(heads, tl.trans(values), None, PRECISION)
    if scale != 1:
        scores *= scale
    return scores


@triton.jit(do_not_specialize=["queries", "original_count"])
def _attend(
    q, query_stride, head_stride, keys, original_count, lists, sinks, out, log_sums, queries, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr, TAIL: tl.constexpr, TAIL_IS_VALUE: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Without `DEPTH`, a program holds whole rows, as `COLUMNS` and a `TAIL`, and reads each key once.

    With it, programs share out the columns of the result, and each computes the scores again. Those along the
    grid's third axis take turns at the keys, and each leaves a result of its own.
    """
    BLOCKS: tl.constexpr = (GROUP * HEADS + ROWS - 1) // ROWS
    tile, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1) * COLUMNS
    query, head, there = tile_rows(tile, tl.program_id(0) % BLOCKS, queries, HEADS, GROUP, ROWS)
    q_rows = head_rows((q, query_stride, head_stride), query, head)
    if not DEPTH:
        heads = load_columns(q_rows, there, 0, COLUMNS, WIDTH)
    if TAIL:
        heads_tail = load_columns(q_rows, there, COLUMNS, TAIL, WIDTH)
        total_tail = tl.full((ROWS, TAIL), 0, tl.float32)
    largest, split = tl.full((ROWS,), float("-inf"), tl.float32), tl.program_id(2)
    if sinks is not None:
        largest = tl.where(split == 0, widen(tl.load(sinks + head)), largest)
    mass = tl.full((ROWS,), 1, tl.float32)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    count = tl.load(lists.counts + tile)
    for start in range(split * KEYS, count, tl.num_programs(2) * KEYS):
        slot = start + tl.arange(0, KEYS)
        place, listed = tile * lists.room + slot, slot < count
        rows = key_rows(keys, original_count, lists, place, listed)
        values = load_columns(rows, listed, first, COLUMNS, WIDTH)
        if DEPTH:
            scores = products(q_rows, there, rows, listed, WIDTH, DEPTH, PRECISION) * scale
        else:
            scores = _scores(heads, values, scale, PRECISION)
        if TAIL:
            values_tail = load_columns(rows, listed, COLUMNS, TAIL, WIDTH)
            scores += _scores(heads_tail, values_tail, scale, PRECISION)
        scores = tl.where(is_read(lists, place, listed, query, GROUP), scores, float("-inf"))
        larger = tl.maximum(largest, tl.max(scores, 1))
        shift = tl.where(larger == float("-inf"), 0.0, larger)
        fade, shares = tl.exp(largest - shift), tl.exp(scores - shift[:, None])
        largest, mass = larger, mass * fade + tl.sum(shares, 1)
        weights = narrow(shares, q.dtype.element_ty)
        total = dot(weights, values, total * fade[:, None], PRECISION)
        if TAIL_IS_VALUE:
            total_tail = dot(weights, values_tail, total_tail * fade[:, None], PRECISION)
    mass = tl.where(mass == 0, 1.0, mass)
    row, inverse = (split * queries + query) * HEADS + head, 1 / mass[:, None]
    _store_columns(out + row * WIDTH, there, first, total * inverse, WIDTH)
    if TAIL:
        _store_columns(out + row * WIDTH, there, COLUMNS, total_tail * inverse, WIDTH)
    if first == 0:
        tl.store(log_sums + row, largest + tl.log(mass), there)


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    out, log_sums, parts, part_sums, count, splits,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each split's result counts by its share of the whole sum."""
    row, first = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    split, there = tl.arange(0, _MOST_SPLITS), row < count
    own = tl.load(
        part_sums + split[None, :] * count + row[:, None],
        there[:, None] & (split < splits)[None, :],
        float("-inf"),
    )
    largest = tl.max(own, 1)
    shift = tl.where(largest == float("-inf"), 0.0, largest)
    mass = tl.sum(tl.exp(own - shift[:, None]), 1)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for one in tl.range(splits, num_stages=4):
        share = tl.exp(tl.load(part_sums + one * count + row, there, 0.0) - shift)
        total += share[:, None] * load_columns(
            parts + (one * count + row) * WIDTH, there, first, COLUMNS, WIDTH
        )
    _store_columns(out + row * WIDTH, there, first, total / tl.where(mass == 0, 1.0, mass)[:, None], WIDTH)
    if first == 0:
        tl.store(log_sums + row, shift + tl.log(mass), there)


def _tiles(q: Tensor, values: int) -> dict[str, Any]:
    """The first that fit in shared memory, where a program has its queries and a few blocks of keys."""
    (_, heads, width), device = q.shape, launch.properties(q.device)
    rows, size = group_size(q) * heads, q.element_size()
    columns = tile_size(width // 2 + 1, 512)
    tail = tile_size(width - columns, 512) if width > columns else 0
    if tail == columns < 512:
        columns, tail = 2 * columns, 0
    whole = {"COLUMNS": columns, "TAIL": tail, "TAIL_IS_VALUE": values > columns, "DEPTH": 0}
    if device.interpreted and tail <= 128:
        return whole | {"ROWS": tile_size(rows, 512), "KEYS": LONGEST_BLOCK}
    if size == 2 and tail <= 128:
        # Found by compiling: sm_100 keeps one more block, and converts more for a tail.
        copies, margin = (
            (3, 5 * _MARGIN if tail else _MARGIN) if device.capability >= 100 else (2, 2 * _MARGIN)
        )
        large = ((64, 64), (64, 32), (32, 32), (32, 16)) if len(q) > FEW_QUERIES else ((16, 32),)
        for most, keys in (*large, (16, 16)):
            if (most + copies * keys) * (columns + tail) * size + margin <= device.shared_memory:
                rows = tile_size(rows, most)
                warps = 8 if rows * (columns + tail) >= 64 * 256 else 4
                return whole | {
                    "ROWS": rows,
                    "KEYS": keys,
                    "num_warps": warps,
                    "num_stages": 2,
                    "maxnreg": 255,
                }
    sliced = {
        "COLUMNS": tile_size(width, 128),
        "TAIL": 0,
        "TAIL_IS_VALUE": False,
        "DEPTH": tile_size(width, 32),
    }
    return sliced | {"ROWS": tile_size(rows, 32), "KEYS": 32, "num_warps": 4, "num_stages": 2}


def mla(call: Mla, out: Attended) -> None:
    q, parts, group = unit_stride(call.q), (call.original, call.compressed), group_size(call.q)
    sinks = None if call.sinks is None else call.sinks.contiguous()
    (_, heads, width), keys = q.shape, rows_of(q, parts)
    tiles = _tiles(q, (call.original and call.original.values) or width)
    blocks = triton.cdiv(group * heads, tiles["ROWS"])
    slices = triton.cdiv(width, tiles["COLUMNS"] + tiles["TAIL"])

    def attend(run: slice, splits: int, results: Tensor, log_sums: Tensor) -> None:
        lists, some = list_keys(q, parts, run), q[run]
        launch.launch(
            _attend,
            (len(lists.counts) * blocks, slices, splits),
            *(some, *q.stride()[:2], keys, original_count(parts), lists),
            *(sinks, results, log_sums, len(some), float(call.scale)),
            **{"HEADS": heads, "WIDTH": width, "GROUP": group, "PRECISION": precision(q.dtype), **tiles},
        )

    if not 0 < len(q) <= FEW_QUERIES:
        for run in runs(len(q), group, 8 * room_for(parts, group) // group):
            attend(run, 1, out.out[run], out.log_sums[run])
        return
    device, programs = launch.properties(q.device), triton.cdiv(len(q), group) * blocks * slices
    wanted = triton.cdiv(2 * device.processors, programs)
    splits = min(wanted, room_for(parts, group) // tiles["KEYS"], _MOST_SPLITS.value)
    results, log_sums = (q.new_empty(splits, *x.shape, dtype=torch.float32) for x in (q, out.log_sums))
    attend(slice(None), splits, results, log_sums)
    rows, columns, count = 256 if device.interpreted else 4, tile_size(width, 256), len(q) * heads
    launch.launch(
        _merge,
        (triton.cdiv(count, rows), triton.cdiv(width, columns)),
        *(out.out, out.log_sums, results, log_sums, count, splits),
        **{"WIDTH": width, "ROWS": rows, "COLUMNS": columns},
    )


KERNELS = {Mla.name: DeviceKernel(mla), MlaBackward.name: DeviceKernel(mla_backward, unsupported_reason)}
