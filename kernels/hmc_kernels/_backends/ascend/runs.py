"""Cuts a batch into the only sequences that the indexer's operators know: each query sees one key more than
the last, and the final one sees all.

Padding drops out, and a packed example is a run of its own. Where an entry stands for r tokens, every r-th
query makes a run, and the r runs each get a copy of the entries.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeclinedError
from hmc_kernels._core import shared_spans
from hmc_kernels._core.keys import Keys

_MOST_COPIES, _MOST_RUNS = 8, 256
MOST_KEYS = 128 * 1024  # of a sequence, and of its queries, for the operators that train


class Runs(NamedTuple):
    """
    Attributes:
        query_ends: Cumulative, as are `key_ends`. `ends` has both on the device, as int32.
        queries: The numbers of the runs' queries, as `keys` are those of their rows. None is all, in order.
    """

    query_ends: list[int]
    key_ends: list[int]
    ends: Tensor
    queries: Tensor | None = None
    keys: Tensor | None = None

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor if self.queries is None else tensor.index_select(0, self.queries)

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor if self.keys is None else tensor.index_select(0, self.keys)

    def put(self, result: Tensor, out: Tensor, idle: float) -> None:
        """A query that sees nothing gets `idle`."""
        if self.queries is None:
            out.copy_(result)
        else:
            out.fill_(idle).index_copy_(0, self.queries, result.to(out.dtype))

    def sum_by_key(self, result: Tensor, rows: int) -> Tensor:
        """Over the copies of each row."""
        if self.keys is None:
            return result
        totals = result.new_zeros(rows, *result.shape[1:], dtype=torch.float32)
        return totals.index_add_(0, self.keys, result.float())

    def require_trainable(self) -> None:
        if max(end - start for start, end in itertools.pairwise([0, *self.key_ends])) > MOST_KEYS:
            raise DeclinedError(f"torch_npu's operator takes at most {MOST_KEYS} keys in a sequence")
        if len(self.key_ends) > _MOST_RUNS:
            raise DeclinedError(f"torch_npu's operator takes at most {_MOST_RUNS} sequences")


class Cut(NamedTuple):
    """Runs on the host: the numbers of their queries and of their rows, and how many of each a run has."""

    queries: Tensor
    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]


def _places_in_runs(starts_run: Tensor) -> Tensor:
    numbers = torch.arange(len(starts_run), device="cpu")
    return numbers - (numbers * starts_run).cummax(0).values


def _differs(values: Tensor, step: int) -> Tensor:
    """Where a value is not the last one plus `step`, and at the first."""
    return values.diff(prepend=values[:1] + 1) != step


def _unless_all(numbers: Tensor, count: int, device: torch.device) -> Tensor | None:
    return None if torch.equal(numbers, torch.arange(count, device="cpu")) else numbers.to(device)


def causal_cut(chosen: Tensor, start: Tensor, stop: Tensor, most_queries: int) -> Cut:
    """For the `chosen` queries, each of which sees the rows from its `start` up to its `stop`."""
    queries = chosen.nonzero()[:, 0]
    if not len(queries):
        return Cut(queries, queries, [], [])
    allowed = _MOST_COPIES * (int(stop.max()) + len(chosen))
    start, stop = start[queries], stop[queries]
    order = _places_in_runs(_differs(start, 0) | _differs(stop, 0)).argsort(stable=True)
    queries, start, stop = queries[order], start[order], stop[order]
    closes = (_places_in_runs(_differs(start, 0) | _differs(stop, 1)) % most_queries == 0).roll(-1)
    sizes, ends = (stop - start)[closes], closes.nonzero()[:, 0] + 1
    if (total := int(sizes.sum())) > allowed:
        raise DeclinedError("torch_npu's causal sequences cannot express which keys these queries see")
    rows = torch.arange(total, device="cpu") + (stop[closes] - sizes.cumsum(0)).repeat_interleave(sizes)
    return Cut(queries, rows, ends.diff(prepend=ends.new_zeros(1)).tolist(), sizes.tolist())


def runs_from(cuts: Sequence[Cut], queries: int, rows: int, device: torch.device) -> Runs:
    counts = [pair for cut in cuts for pair in zip(cut.query_counts, cut.key_counts, strict=True)]
    if not counts:
        raise DeclinedError("no query sees a key")
    ends = torch.tensor(counts, device="cpu").cumsum(0).T
    return Runs(
        ends[0].tolist(),
        ends[1].tolist(),
        ends.int().contiguous().to(device),
        _unless_all(torch.cat([cut.queries for cut in cuts]), queries, device),
        _unless_all(torch.cat([cut.keys for cut in cuts]), rows, device),
    )


def equal_runs(count: int, queries: int, rows: int, device: torch.device) -> Runs:
    """All queries and rows, in order."""
    steps = torch.arange(1, count + 1, dtype=torch.int32, device=device)
    sizes = queries // count, rows // count
    query_ends, key_ends = ([size * (number + 1) for number in range(count)] for size in sizes)
    return Runs(query_ends, key_ends, torch.stack([steps * size for size in sizes]))


def _read(keys: Keys, most_queries: int) -> Runs | str:
    base, begin, end = keys.spans.cpu().unbind(1)
    try:
        cut = causal_cut(end > begin, base + begin, base + end, most_queries)
        return runs_from([cut], len(base), len(keys.rows), keys.rows.device)
    except DeclinedError as error:
        return str(error)


def runs_of(keys: Keys, most_queries: int = 1 << 30) -> Runs:
    """It waits for the device unless the batch is plain and causal, or its layout has been read before."""
    queries, rows, plain = len(keys.spans), len(keys.rows), keys.sequences
    equal = plain and plain.causal and plain.query_offsets is None
    if plain and equal and queries <= min(rows, plain.count * most_queries):
        return equal_runs(plain.count, queries, rows, keys.rows.device)
    if keys.spans.is_meta:
        raise DeclinedError("a layout on the meta device cannot be read")
    shapes = (queries, rows, keys.longest, most_queries, keys.rows.device)
    if isinstance(runs := shared_spans.once(shapes, lambda: _read(keys, most_queries)), str):
        raise DeclinedError(runs)
    return runs
