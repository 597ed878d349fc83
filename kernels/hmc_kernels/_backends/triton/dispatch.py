"""Sorts the (token, slot) pairs by expert, and sums them by token again. Neither uses atomic operations."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._core.size_classes import tile_rows
from hmc_kernels._reference.common import check_ids


class Rows(NamedTuple):
    """The slots, stably sorted by expert, with the unused ones last.

    Attributes:
        ends: Of each expert's rows [E].
        slots, tokens, weights: Each row's place in [T * K], its token, and its weight in float32.
    """

    ends: Tensor
    slots: Tensor
    tokens: Tensor
    weights: Tensor


@triton.jit
def _experts_of(ids, slots, mask, experts):
    """A bad id counts as unused."""
    found = tl.load(ids + slots, mask, experts)
    valid = (found >= 0) & (found <= experts)
    tl.device_assert(valid, "expert id is out of range")
    return tl.where(valid, found, experts).to(tl.int32)


@triton.jit(do_not_specialize=["experts", "count"])
def _sort(
    ends, slots, tokens, row_weights, ids, weights, experts, count,
    TOP_K: tl.constexpr, OWN: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """A program reads all the ids twice: to count those below its OWN experts, and to place their rows."""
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
        weight = numbers.widen(tl.load(weights + slot, slot < count, 0.0))
        row = end + tl.cumsum(own.to(tl.int32), 1) - 1
        tl.store(slots + row, slot, own)
        tl.store(tokens + row, slot // TOP_K, own)
        tl.store(row_weights + row, weight, own)
        end += tl.sum(own.to(tl.int32), 1, keep_dims=True)
    tl.store(ends + expert, end, expert < experts)


@triton.jit(do_not_specialize=["experts", "tokens"])
def _combine(
    out, by_slot, ids, weights, experts, tokens,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    first, present = tl.program_id(1) * SIZE, token < tokens
    total = tl.full((TOKENS, SIZE), 0, tl.float32)
    for place in tl.range(TOP_K, loop_unroll_factor=TOP_K if TOP_K <= 16 else 4):
        slot = token * TOP_K + place
        expert = tl.load(ids + slot, present, experts)
        used = (expert >= 0) & (expert < experts)
        term = read(by_slot, 0, None, slot, used, first, WIDTH, None, SIZE, tl.float32)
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


def sort(indices: Tensor, weights: Tensor, experts: int) -> Rows:
    """`indices` and `weights` are contiguous, here and below."""
    if indices.is_cpu:  # the interpreter skips a kernel's assertions
        check_ids("expert id", indices, experts, unused=True)
    count = indices.numel()
    ends, slots, tokens = (indices.new_empty(size, dtype=torch.int32) for size in (experts, count, count))
    rows = Rows(ends, slots, tokens, weights.new_empty(count, dtype=torch.float32))
    own, size = (16, 256) if tile_rows(count // experts) == 16 else (1, 4096)
    launch.launch(
        _sort,
        (triton.cdiv(experts + 1, own),),
        *(*rows, indices, weights, experts, count),
        **{"TOP_K": indices.shape[1], "OWN": own, "SIZE": size, "num_warps": 16},
        **launch.WITH_ASSERTIONS,
    )
    return rows


def combine(out: Tensor, by_slot: Tensor, indices: Tensor, weights: Tensor | None, experts: int) -> None:
    """out [T, H] = the weighted sum of by_slot [T * K, H] over each token's used slots, in their order."""
    (tokens, width), size = out.shape, min(1024, triton.next_power_of_2(out.shape[1]))
    together = (16384 if launch.properties(out.device).interpreted else 1024) // size
    launch.launch(
        _combine,
        (triton.cdiv(tokens, together), triton.cdiv(width, size)),
        *(describe(out), describe(by_slot), indices, weights, experts, tokens),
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
