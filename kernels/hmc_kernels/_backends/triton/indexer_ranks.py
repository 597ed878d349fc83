"""Goes through each query's scores, which start its row of the workspace as integers in the same order."""

import triton
import triton.language as tl

from hmc_kernels._backends.triton.keys import load_spans

#: Below the rank of any score.
LOWEST = tl.constexpr(-(2**31))


@triton.jit
def rank_of(scores):
    """NaN is the highest, and the two zeros are one."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), 0x7FFFFFFF)


@triton.jit
def _score_of(ranks):
    size = tl.abs(ranks).to(tl.float32, bitcast=True)
    return tl.where(ranks < 0, -size, size)


@triton.jit
def _own_rows(spans, queries, ROWS: tl.constexpr):
    """[ROWS, 1]: this program's queries, the first entry that each sees, and how many it sees."""
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    base, begin, end = load_spans(spans, query, query < queries)
    return query, (begin - base).to(tl.int32), (end - begin).to(tl.int32)


@triton.jit
def _count(flags):
    return tl.sum(flags.to(tl.int32), 1, keep_dims=True)


@triton.jit(do_not_specialize=["queries", "slots"])
def pick(spans, queries, ranks, room, best, chosen, scores, slots, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Lists the `slots` best of each row, equal ones in their order. Spare slots stay as they are.

    It finds the rank of the last one two bits at a time, and how many lie above that.
    """
    query, first_entry, length = _own_rows(spans, queries, ROWS)
    row, lane, longest = ranks + query * room, tl.arange(0, COLUMNS)[None, :], tl.max(length)
    last, above = tl.full((ROWS, 1), LOWEST, tl.int32), tl.full((ROWS, 1), 0, tl.int32)
    for turn in range(tl.where(longest > slots, 16, 0)):
        step = 1 << (30 - 2 * turn)
        bounds = (last + step, last + step + step, last + step + step + step)
        low, middle, high = (tl.full((ROWS, COLUMNS), 0, tl.int32),) * 3
        for first in range(0, longest, COLUMNS):
            rank = tl.load(row + first + lane, first + lane < length, LOWEST)
            low += (rank >= bounds[0]).to(tl.int32)
            middle += (rank >= bounds[1]).to(tl.int32)
            high += (rank >= bounds[2]).to(tl.int32)
        counts = (_count(low), _count(middle), _count(high))
        for i in tl.static_range(3):
            last = tl.where(counts[i] >= slots, bounds[i], last)
            above = tl.where(counts[2 - i] < slots, counts[2 - i], above)
    better_place, equal_place = tl.full((ROWS, 1), -1, tl.int32), above - 1
    for first in range(0, longest, COLUMNS):
        seen = first + lane < length
        rank = tl.load(row + first + lane, seen, LOWEST)
        better, equal = rank > last, seen & (rank == last)
        both = better.to(tl.int32) + (equal.to(tl.int32) << 16)  # two counts in one scan
        so_far, total = tl.cumsum(both, 1), _count(both)
        place = tl.where(better, better_place + (so_far & 0xFFFF), equal_place + (so_far >> 16))
        cell, taken = query * slots + place, (better | equal) & (place < slots)
        tl.store(best + cell, rank, taken)
        tl.store(chosen + cell, first_entry + first + lane, taken)
        if scores is not None:
            tl.store(scores + cell, _score_of(rank), taken)
        better_place, equal_place = better_place + (total & 0xFFFF), equal_place + (total >> 16)


@triton.jit(do_not_specialize=["queries"])
def summarise(spans, queries, ranks, room, largest, mass, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each row's largest score, and the sum of exp(score - that)."""
    query, _, length = _own_rows(spans, queries, ROWS)
    row, lane, longest = ranks + query * room, tl.arange(0, COLUMNS)[None, :], tl.max(length)
    highest = tl.full((ROWS, COLUMNS), LOWEST, tl.int32)
    for first in range(0, longest, COLUMNS):
        highest = tl.maximum(highest, tl.load(row + first + lane, first + lane < length, LOWEST))
    top = tl.where(length > 0, _score_of(tl.max(highest, 1, keep_dims=True)), float("-inf"))
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in range(0, longest, COLUMNS):
        seen = first + lane < length
        total += tl.exp(tl.where(seen, _score_of(tl.load(row + first + lane, seen, 0)) - top, float("-inf")))
    tl.store(largest + query, top, query < queries)
    tl.store(mass + query, tl.sum(total, 1, keep_dims=True), query < queries)
