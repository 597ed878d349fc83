"""Sorts the (token, slot) pairs by expert, and sums them by token again. Neither uses atomic operations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._core.size_classes import tile_rows
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._ops.moe_ffn import Order
from hmc_kernels._reference.common import check_ids


@triton.jit
def _experts_of(ids, slots, mask, experts):
    """A bad id counts as unused."""
    found = tl.load(ids + slots, mask, experts)
    valid = (found >= 0) & (found <= experts)
    tl.device_assert(valid, "expert id is out of range")
    return tl.where(valid, found, experts).to(tl.int32)


@triton.jit
def _put(order, row, slot, weights, there, mask, TOP_K: tl.constexpr):
    """Of the slots that are `there`, those in `mask` go to these rows."""
    tl.store(order.slots + row, slot, mask)
    tl.store(order.tokens + row, slot // TOP_K, mask)
    tl.store(order.weights + row, numbers.widen(tl.load(weights + slot, there, 0.0)), mask)
    tl.store(tl.broadcast_to(order.places + slot, row.shape), row, mask)


@triton.jit(do_not_specialize=["experts", "count"])
def _sort(order, ids, weights, experts, count, TOP_K: tl.constexpr, OWN: tl.constexpr, SIZE: tl.constexpr):
    """For few slots. A program reads all twice: to count those below its OWN experts, and to place theirs."""
    expert = (tl.program_id(0) * OWN + tl.arange(0, OWN))[:, None]
    lane = tl.arange(0, SIZE)[None, :]
    below = tl.full((OWN, SIZE), 0, tl.int32)
    for first in range(0, count, SIZE):
        slot = first + lane
        below += ((_experts_of(ids, slot, slot < count, experts) < expert) & (slot < count)).to(tl.int32)
    end = tl.sum(below, 1, keep_dims=True)
    for first in range(0, count, SIZE):
        slot = first + lane
        own = (_experts_of(ids, slot, slot < count, experts) == expert) & (slot < count)
        _put(order, end + tl.cumsum(own.to(tl.int32), 1) - 1, slot, weights, slot < count, own, TOP_K)
        end += tl.sum(own.to(tl.int32), 1, keep_dims=True)
    tl.store(order.ends + expert, end, expert < experts)


@triton.jit
def _block_of_slots(table, ids, experts, count, SIZE: tl.constexpr):
    """Each slot, its expert's cell of `table` [E + 1, blocks], and the block's slots of that expert.

    Those are counted twice: all of them, and the ones after this slot.
    """
    slot = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    expert = _experts_of(ids, slot, slot < count, experts)
    alike = (expert[:, None] == expert[None, :]) & (slot < count)[None, :]
    later = tl.sum((alike & (slot[None, :] > slot[:, None])).to(tl.int32), 1)
    cell = table + expert.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return slot, cell, tl.sum(alike.to(tl.int32), 1), later


@triton.jit(do_not_specialize=["experts", "count"])
def _count(table, ids, experts, count, SIZE: tl.constexpr):
    slot, cell, alike, later = _block_of_slots(table, ids, experts, count, SIZE)
    tl.store(cell, alike, (slot < count) & (later == 0))


@triton.jit(do_not_specialize=["experts", "count"])
def _place(order, table, ids, weights, experts, count, TOP_K: tl.constexpr, SIZE: tl.constexpr):
    """`table` now holds the running sum of the counts: where each block's slots of each expert end."""
    slot, cell, _, later = _block_of_slots(table, ids, experts, count, SIZE)
    _put(order, tl.load(cell) - 1 - later, slot, weights, slot < count, slot < count, TOP_K)
    for first in range(tl.program_id(0) * SIZE, experts, tl.num_programs(0) * SIZE):
        expert = first + tl.arange(0, SIZE)
        last = table + (expert + 1).to(tl.int64) * tl.num_programs(0) - 1
        tl.store(order.ends + expert, tl.load(last, expert < experts), expert < experts)


@triton.jit(do_not_specialize=["experts", "tokens"])
def _combine(
    out, rows, places, ids, weights, experts, tokens,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    first, present = tl.program_id(1) * SIZE, token < tokens
    total = tl.full((TOKENS, SIZE), 0, tl.float32)
    for place in tl.range(TOP_K, loop_unroll_factor=TOP_K if TOP_K <= 16 else 4):
        slot = token * TOP_K + place
        expert = tl.load(ids + slot, present, experts)
        used = (expert >= 0) & (expert < experts)
        row = tl.load(places + slot, present, 0).to(tl.int64)
        term = read(rows, 0, None, row, used, first, WIDTH, None, SIZE, tl.float32)
        if weights is not None:
            term *= numbers.widen(tl.load(weights + slot, used, 0.0))[:, None]
        total += term
    columns, mask = span(first, WIDTH, None, SIZE, 1)
    write(out, 0, token, present, columns, mask, total)


@triton.jit(do_not_specialize=["experts", "count"])
def _weights_gradient(
    out, dots, ids, grad, bias, experts, count,
    TOP_K: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    SLOTS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    expert = tl.load(ids + slot, slot < count, experts).to(tl.int64)
    used = (expert >= 0) & (expert < experts)
    total = tl.sum(
        read(dots, 0, None, slot, used, 0, PARTS, None, triton.next_power_of_2(PARTS), tl.float32), 1
    )
    if bias.data is not None:
        terms = tl.full((SLOTS, SIZE), 0, tl.float32)
        for first in range(0, WIDTH, SIZE):
            own = read(grad, 0, None, slot // TOP_K, used, first, WIDTH, None, SIZE, tl.float32)
            terms += own * read(bias, 0, None, expert, used, first, WIDTH, None, SIZE, tl.float32)
        total += tl.sum(terms, 1)
    at = slot // TOP_K * out.row_stride + slot % TOP_K * out.column_stride
    numbers.store(out.data + at, total, slot < count)


def sort(indices: Tensor, weights: Tensor, experts: int, out: Order | None = None) -> Order:
    """A counting sort. `indices` and `weights` are contiguous, here and below."""
    if indices.is_cpu:  # the interpreter skips a kernel's assertions
        check_ids("expert id", indices, experts, unused=True)
    out, (count, top_k) = out or Order.allocate(EMPTY, indices, experts), (indices.numel(), indices.shape[1])
    if tile_rows(count // experts) == 16:
        options = {"TOP_K": top_k, "OWN": 16, "SIZE": 256, "num_warps": 16, **launch.WITH_ASSERTIONS}
        launch.launch(
            _sort, (triton.cdiv(experts + 1, 16),), out, indices, weights, experts, count, **options
        )
        return out
    options = {"SIZE": 512 if launch.properties(indices.device).interpreted else 128, "num_warps": 8}
    grid = (triton.cdiv(count, options["SIZE"]),)
    table = indices.new_zeros((experts + 1) * grid[0], dtype=torch.int32)
    launch.launch(_count, grid, table, indices, experts, count, **options, **launch.WITH_ASSERTIONS)
    table = table.cumsum(0, dtype=torch.int32)
    launch.launch(_place, grid, out, table, indices, weights, experts, count, TOP_K=top_k, **options)
    return out


def combine(out: Tensor, rows: Tensor, order: Order, indices: Tensor, weights: Tensor | None) -> None:
    """out [T, H] = the weighted sum of the rows [T * K, H] of each token's used slots, in their order."""
    (tokens, width), size = out.shape, min(1024, triton.next_power_of_2(out.shape[1]))
    together = (16384 if launch.properties(out.device).interpreted else 1024) // size
    launch.launch(
        _combine,
        (triton.cdiv(tokens, together), triton.cdiv(width, size)),
        *(describe(out), describe(rows), order.places, indices, weights, len(order.ends), tokens),
        **{"TOP_K": indices.shape[1], "WIDTH": width, "TOKENS": together, "SIZE": size},
    )


def weights_gradient(
    out: Tensor, dots: Tensor, indices: Tensor, grad: Tensor, bias: Tensor | None, experts: int
) -> None:
    """out [T, K] = each used slot's sum of `dots`, plus its token's `grad` times its expert's `bias`."""
    slots = 128 if bias is None or launch.properties(out.device).interpreted else 8
    launch.launch(
        _weights_gradient,
        (triton.cdiv(len(dots), slots),),
        *(describe(out), describe(dots), indices, describe(grad), describe(bias), experts, len(dots)),
        **{"TOP_K": indices.shape[1], "PARTS": dots.shape[1], "WIDTH": grad.shape[1]},
        **{"SLOTS": slots, "SIZE": 256},
    )
