"""Cuts a batch into the only sequences that the indexer's operators know: each query sees one key more than
the last, and the final one sees all.

Padding drops out, and a packed example is a run of its own. Where an entry stands for r tokens, every r-th
query makes a run, and the r runs each get a copy of the entries.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hmc_kernels import _shared_spans
from hmc_kernels._device.kernels import DeclinedError
from hmc_kernels._keys import Keys

_MOST_COPIES = 8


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

    @property
    def most_keys(self) -> int:
        return max(end - start for start, end in zip([0, *self.key_ends], self.key_ends, strict=False))


def _places_in_runs(starts_run: Tensor) -> Tensor:
    numbers = torch.arange(len(starts_run), device="cpu")
    return numbers - (numbers * starts_run).cummax(0).values


def _differs(values: Tensor, step: int) -> Tensor:
    """Where a value is not the last one plus `step`, and at the first."""
    return values.diff(prepend=values[:1] + 1) != step


def _unless_all(numbers: Tensor, count: int, device: torch.device) -> Tensor | None:
    return None if torch.equal(numbers, torch.arange(count, device="cpu")) else numbers.to(device)


def _read(keys: Keys, most_queries: int) -> Runs | str:
    (base, begin, end), device = keys.spans.cpu().unbind(1), keys.rows.device
    queries = (end > begin).nonzero()[:, 0]
    if not len(queries):
        return "no query sees a key"
    start, stop = (base + begin)[queries], (base + end)[queries]
    order = _places_in_runs(_differs(start, 0) | _differs(stop, 0)).argsort(stable=True)
    queries, start, stop = queries[order], start[order], stop[order]
    opens = _places_in_runs(_differs(start, 0) | _differs(stop, 1)) % most_queries == 0
    closes = opens.roll(-1)
    sizes = (stop - start)[closes]
    ends = torch.stack((closes.nonzero()[:, 0] + 1, sizes.cumsum(0)))
    if (total := int(ends[1, -1])) > _MOST_COPIES * (len(keys.rows) + len(base)):
        return "torch_npu's indexer cannot express which keys these queries see"
    rows = torch.arange(total, device="cpu") + (stop[closes] - ends[1]).repeat_interleave(sizes)
    picked = _unless_all(queries, len(base), device), _unless_all(rows, len(keys.rows), device)
    return Runs(ends[0].tolist(), ends[1].tolist(), ends.int().to(device), *picked)


def runs_of(keys: Keys, most_queries: int = 1 << 30) -> Runs:
    """It waits for the device unless the batch is plain and causal, or its layout has been read before."""
    queries, rows, plain = len(keys.spans), len(keys.rows), keys.sequences
    if plain and plain.causal and not plain.offsets and queries <= min(rows, plain.count * most_queries):
        steps = torch.arange(1, plain.count + 1, dtype=torch.int32, device=keys.rows.device)
        sizes = queries // plain.count, rows // plain.count
        query_ends, key_ends = ([size * (number + 1) for number in range(plain.count)] for size in sizes)
        return Runs(query_ends, key_ends, torch.stack([steps * size for size in sizes]))
    if keys.spans.is_meta:
        raise DeclinedError("a layout on the meta device cannot be read")
    shapes = (queries, rows, keys.longest, most_queries, keys.rows.device)
    if isinstance(runs := _shared_spans.once(shapes, lambda: _read(keys, most_queries)), str):
        raise DeclinedError(runs)
    return runs
