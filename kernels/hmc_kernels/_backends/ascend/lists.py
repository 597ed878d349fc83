"""Lists of keys, for operators that do not mask an unused slot.

Those take the first min(K, visible keys) slots of a query whatever they hold, and K is a multiple of 1,024.
So a query that lists a whole range of keys goes into a run in which it sees only those. One that has no
unused slot goes into a run in which it sees more than K, and lists each of its keys equally often, as copies.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import padded
from hmc_kernels._backends.ascend.runs import Cut, Runs, causal_cut, runs_from, runs_of
from hmc_kernels._backends.device.toolkit import DeclinedError
from hmc_kernels._core.keys import Keys

SLOT_MULTIPLE, MOST_SLOTS = 1024, 8192
_MOST_QUERIES = 8192  # of a run


class Lists(NamedTuple):
    """
    Attributes:
        indices: int32 [the runs' queries, K], counted within each run. None is negative.
        log_copies: float32 [the runs' queries, 1]: the logarithm of how often a query lists each of its keys.
    """

    runs: Runs
    indices: Tensor
    log_copies: Tensor


def round_up(slots: int, multiple: int = SLOT_MULTIPLE) -> int:
    return -(-slots // multiple) * multiple


def listed(keys: Keys, first_row: int = 0) -> Tensor:
    """[T, slots] int32: the rows that each query reads, counted from `first_row`, or -1."""
    base, begin, end = keys.spans.int()[..., None].unbind(1)
    if keys.indices is None:
        local = begin + torch.arange(keys.longest, dtype=torch.int32, device=begin.device)
    else:
        local = keys.indices.int()
    return (local + base + first_row).masked_fill_((local < begin) | (local >= end), -1)


def compacted(indices: Tensor) -> Tensor:
    """With the used slots first."""
    used, slots = indices >= 0, indices.shape[1]
    places = (used.cumsum(1) - 1).masked_fill_(~used, slots)
    return indices.new_full((len(indices), slots + 1), -1).scatter_(1, places, indices)[:, :slots]


def _unread(runs: Runs, slots: int) -> Tensor:
    """Each slot names the key of its own number, or else the last of its run."""
    queries, keys = runs.ends.diff(prepend=runs.ends.new_zeros(2, 1))
    run = torch.searchsorted(runs.ends[0], torch.arange(runs.query_ends[-1]).to(queries), right=True)
    return torch.arange(slots, dtype=torch.int32, device=keys.device).minimum(keys[run, None] - 1)


def whole_spans(keys: Keys) -> Lists:
    """For queries that read all of their spans."""
    runs = runs_of(keys, _MOST_QUERIES)
    indices = _unread(runs, round_up(keys.longest))
    return Lists(runs, indices, indices.new_zeros(len(indices), 1, dtype=torch.float32))


def _extents(indices: Tensor, rows: int) -> Tensor:
    """On the host, [3, T]: each list's count of keys, its lowest, and one more than its highest."""
    if indices.is_meta:  # only shapes are wanted
        return torch.tensor([[indices.shape[1]], [0], [rows]], device="cpu").expand(3, len(indices))
    unused = indices < 0
    return torch.stack(
        ((~unused).sum(1), indices.masked_fill(unused, rows).amin(1), indices.amax(1) + 1)
    ).cpu()


def picked(indices: Tensor, rows: int, multiple: int = SLOT_MULTIPLE) -> Lists:
    """For `compacted` lists of these many rows. It waits for the device."""
    count, low, high = _extents(indices, rows).long()
    given, whole = indices.shape[1], count == high - low
    full = torch.zeros_like(whole) if (whole | (count == 0)).all() else count == given
    if not (whole | full | (count == 0)).all():
        raise DeclinedError("torch_npu does not mask unused slots, and a list that has some also skips keys")
    slots = math.lcm(given, multiple) if full.any() else round_up(given, multiple)
    if slots > MOST_SLOTS:
        raise DeclinedError(f"torch_npu takes lists of 1024, 2048 .. 8192 keys, which {given} do not divide")
    cuts = [causal_cut(whole & ~full, low, high, _MOST_QUERIES)]
    copies, first, size = torch.where(full, slots // given, 1), low.clone(), torch.zeros_like(low)
    for queries in full.nonzero()[:, 0].split(_MOST_QUERIES) if full.any() else ():
        own = torch.arange(low[queries].min(), high[queries].max(), device="cpu")
        first[queries], size[queries] = own[0], len(own)
        # The last rows are listed by no query. They are there so that the first query sees all the others.
        keys = torch.cat((own.repeat(slots // given), own[:1].expand(len(queries) - 1)))
        cuts.append(Cut(queries, keys, [len(queries)], [len(keys)]))
    runs = runs_from(cuts, len(indices), rows, indices.device)
    by_query = torch.stack((copies, first, size), 1).int().to(indices.device)
    copies, first, size = runs.of_queries(by_query)[..., None].unbind(1)
    copy = torch.arange(slots, dtype=torch.int32, device=indices.device) // given
    repeated = padded(runs.of_queries(indices).repeat(1, slots // given), slots, value=-1)
    local = torch.where(
        (repeated >= 0) & (copy < copies), repeated - first + copy * size, _unread(runs, slots)
    )
    return Lists(runs, local, copies.float().log())
