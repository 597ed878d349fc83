"""Sparse flash MLA's backward pass, as plain products for each run of queries.

Heads of 512 values leave no registers for one kernel to hold the gradients of both queries and keys. So the
first kernel leaves the probabilities and their gradients in a bounded workspace. The second finds the
queries' gradient from it, and `mla_keys` that of the keys.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import load_columns, precision, runs, tile_size, unit_stride
from hmc_kernels._backends.triton.mla_keys import QUERIES, add_to_keys, table_bytes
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
    workspace_cells,
)
from hmc_kernels._backends.triton.numbers import dot, store, widen
from hmc_kernels._core.size_classes import FEW_QUERIES
from hmc_kernels._ops.mla import MlaBackward, MlaGradients


@triton.jit(do_not_specialize=["queries", "original_count"])
def _differentiate_scores(
    q, grad, keys, original_count, lists, shares, grad_scores, queries, scale, out, log_sums, sinks,
    sink_terms, mean_shares,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (GROUP * HEADS + ROWS - 1) // ROWS
    tile = (tl.program_id(0) // BLOCKS).to(tl.int64)
    query, head, there = tile_rows(tile, tl.program_id(0) % BLOCKS, queries, HEADS, GROUP, ROWS)
    q_rows, grad_rows, row = head_rows(q, query, head), head_rows(grad, query, head), query * HEADS + head
    terms = tl.full((ROWS, DEPTH), 0, tl.float32)
    for first in range(0, WIDTH, DEPTH):
        outputs = load_columns(head_rows(out, query, head), there, first, DEPTH, WIDTH)
        terms += widen(outputs) * widen(load_columns(grad_rows, there, first, DEPTH, WIDTH))
    means = tl.sum(terms, 1)
    shift = widen(tl.load(log_sums + row, there, 0.0))
    shift = tl.where(shift == float("-inf"), 0.0, shift)
    if sinks is not None:
        tl.store(sink_terms + row, -tl.exp(widen(tl.load(sinks + head)) - shift) * means, there)
    count = tl.load(lists.counts + tile)
    for start in range(0, count, KEYS):
        slot = start + tl.arange(0, KEYS)
        place, listed = tile * lists.room + slot, slot < count
        rows = key_rows(keys, original_count, lists, place, listed)
        scores, grad_shares = tl.full((ROWS, KEYS), 0, tl.float32), tl.full((ROWS, KEYS), 0, tl.float32)
        for first in range(0, WIDTH, DEPTH):
            values = tl.trans(load_columns(rows, listed, first, DEPTH, WIDTH))
            scores = dot(load_columns(q_rows, there, first, DEPTH, WIDTH), values, scores, PRECISION)
            grad_shares = dot(
                load_columns(grad_rows, there, first, DEPTH, WIDTH), values, grad_shares, PRECISION
            )
        read = is_read(lists, place, listed, query, GROUP) & there[:, None]
        share = tl.exp(tl.where(read, scores * scale - shift[:, None], float("-inf")))
        cell, exists = workspace_cells(place, tl.program_id(0) % BLOCKS, HEADS, GROUP, ROWS)
        store(shares + cell, share, exists)
        store(grad_scores + cell, tl.where(read, share * (grad_shares - means[:, None]), 0.0), exists)
        if mean_shares is not None:
            tl.atomic_add(mean_shares + place, tl.sum(share, 0) / HEADS, listed, sem="relaxed")


@triton.jit(do_not_specialize=["queries", "original_count"])
def _differentiate_queries(
    grad_q, keys, original_count, lists, grad_scores, queries, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The programs of one tile are neighbours, so that they find its workspace in the cache."""
    BLOCKS: tl.constexpr = (GROUP * HEADS + ROWS - 1) // ROWS
    SLICES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    block, first = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * COLUMNS
    tile = (block // BLOCKS).to(tl.int64)
    query, head, there = tile_rows(tile, block % BLOCKS, queries, HEADS, GROUP, ROWS)
    row, column = query * HEADS + head, first + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    count = tl.load(lists.counts + tile)
    for start in range(0, count, KEYS):
        slot = start + tl.arange(0, KEYS)
        place, listed = tile * lists.room + slot, slot < count
        rows = key_rows(keys, original_count, lists, place, listed)
        cell, exists = workspace_cells(place, block % BLOCKS, HEADS, GROUP, ROWS)
        values = load_columns(rows, listed, first, COLUMNS, WIDTH)
        total = dot(tl.load(grad_scores + cell, exists, 0.0), values, total, PRECISION)
    store(grad_q + row[:, None] * WIDTH + column, total * scale, there[:, None] & (column < WIDTH))


def _tiles(q: Tensor, group: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the scores, and for the products with them."""
    (_, heads, width), device = q.shape, launch.properties(q.device)
    if device.interpreted:
        both = {"ROWS": tile_size(group * heads, 512), "KEYS": LONGEST_BLOCK}
        return both | {"DEPTH": tile_size(width, 256)}, both | {"COLUMNS": tile_size(width, 256)}
    if q.dtype == torch.float32:
        both = {"ROWS": tile_size(group * heads, 32), "KEYS": 32, "num_warps": 4, "num_stages": 2}
        return both | {"DEPTH": tile_size(width, 32)}, both | {"COLUMNS": tile_size(width, 64)}
    large = device.shared_memory > 200_000
    first = {"ROWS": tile_size(group * heads, 64), "KEYS": LONGEST_BLOCK, "DEPTH": tile_size(width, 64)}
    second = {
        "ROWS": tile_size(group * heads, 128 if large else 64),
        "KEYS": 64,
        "COLUMNS": tile_size(width, 128),
    }
    options = {"num_warps": 8, "num_stages": 3 if large else 2}
    return first | options, second | options


def mla_backward(call: MlaBackward, out: MlaGradients) -> None:
    q, grad, attended = (unit_stride(t) for t in (call.q, call.grad_out, call.forward.out))
    parts, shares = (call.original, call.compressed), (out.original_shares, out.compressed_shares)
    log_sums = call.forward.log_sums.contiguous()
    (_, heads, width), group, keys = q.shape, group_size(q), rows_of(q, parts)
    (first, second), room = _tiles(q, group), room_for(parts, group)
    counts = [len(part.rows) if part else 0 for part in parts]
    totals = q.new_zeros(sum(counts), width, dtype=torch.float32)
    sinks = None if call.sinks is None else call.sinks.contiguous()
    sink_terms = None if sinks is None else totals.new_empty(q.shape[:2])
    scale, many = float(call.scale), len(q) > FEW_QUERIES
    sizes = {"HEADS": heads, "WIDTH": width, "GROUP": group, "PRECISION": precision(q.dtype)}

    def differentiate(run: slice) -> None:
        places = [None if t is None else torch.empty_like(t[run], dtype=torch.int64) for t in shares]
        lists, queries = list_keys(q, parts, run, places), len(q[run])
        # The cell to spare stays zero, and is the one that a place of -1 finds.
        means = None if all(t is None for t in shares) else totals.new_zeros(lists.rows.numel() + 1)
        q_rows, grad_rows, out_rows = ((t[run], t.stride(0), t.stride(1)) for t in (q, grad, attended))
        workspace = [q.new_empty(len(lists.counts), room, group * heads) for _ in range(2)]
        common = (q_rows, grad_rows, keys, original_count(parts), lists, *workspace, queries, scale)
        blocks = [len(lists.counts) * triton.cdiv(group * heads, each["ROWS"]) for each in (first, second)]
        rest = (out_rows, log_sums[run], sinks, None if sink_terms is None else sink_terms[run], means)
        launch.launch(_differentiate_scores, (blocks[0],), *common, *rest, **sizes, **first)
        grid = (blocks[1] * triton.cdiv(width, second["COLUMNS"]),)
        operands = out.grad_q[run], keys, original_count(parts), lists, workspace[1], queries, scale
        launch.launch(_differentiate_queries, grid, *operands, **sizes, **second)
        add_to_keys(totals, (q_rows, grad_rows, *workspace, queries, scale), lists, many, sizes | second)
        for target, place in zip(shares, places, strict=True):
            if target is not None and means is not None:
                target[run] = means[place]

    for run in runs(
        len(q), QUERIES.value, room * (2 * heads * q.element_size() + 13) + table_bytes(len(totals), room)
    ):
        differentiate(run)
    for target, total in zip((out.grad_original, out.grad_compressed), totals.split(counts), strict=True):
        if target is not None:
            target.copy_(total)
    if sink_terms is not None:
        torch.sum(sink_terms, 0, out=out.grad_sinks)


def unsupported_reason(call: MlaBackward, out: MlaGradients) -> str | None:
    if torch.are_deterministic_algorithms_enabled():
        return (
            "its kernel adds up the keys' gradients in no fixed order, and torch is set to be deterministic"
        )
    return None
