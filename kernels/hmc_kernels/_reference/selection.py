"""Products between a chunk of queries and the keys that each reads. Chunks keep the memory bounded."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hmc_kernels._core.keys import Keys
from hmc_kernels._reference.common import widened

_CPU_CHUNK_VALUES, _DEVICE_CHUNK_VALUES = 1 << 21, 1 << 26


def chunks(q: Tensor, *parts: Keys) -> Iterator[slice]:
    """Runs of queries whose scores, or whose gathered keys, are of a moderate size."""
    (queries, heads, width), values = q.shape, 0
    for keys in parts:
        if keys.indices is not None:
            values += keys.indices.shape[1] * max(heads, width)
        elif queries:
            values += int((keys.spans[:, 2] - keys.spans[:, 1]).max()) * max(heads, width // 4)
    step = max((_CPU_CHUNK_VALUES if q.is_cpu else _DEVICE_CHUNK_VALUES) // max(values, heads * width), 1)
    return (slice(start, start + step) for start in range(0, queries, step))


class Selection:
    """n candidate keys for each of t queries: one run of rows that all share, or rows gathered for each.

    Attributes:
        rows: The candidates' row numbers, [1, n] or [t, n].
        valid: [t, n], true where the query reads the candidate.
    """

    def __init__(self, keys: Keys, chunk: slice) -> None:
        base, begin, end = keys.spans[chunk, :, None].unbind(1)
        self.shared = False
        if keys.indices is not None:
            local = keys.indices[chunk]
        else:
            longest, low, high = int((end - begin).max()), int((base + begin).min()), int((base + end).max())
            self.shared = high - low <= 4 * longest
            steps = torch.arange(high - low if self.shared else longest, device=base.device)
            local = steps + (low - base if self.shared else begin)
        self.valid = (local >= begin) & (local < end)
        self.rows = (base + local)[:1] if self.shared else (base + local).masked_fill(~self.valid, 0)
        self.keys = self.take(keys.rows, self.rows)

    def take(self, matrix: Tensor, rows: Tensor) -> Tensor:
        """[n, d] if shared, or [t, n, d] with zeros for what is not read, which may hold anything."""
        if self.shared:
            return widened(matrix[rows[0]])
        if not len(matrix):
            return widened(matrix.new_zeros(*rows.shape, matrix.shape[1]))
        taken = matrix.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return widened(taken.masked_fill_(~self.valid[..., None], 0))

    def scores(self, heads: Tensor) -> Tensor:
        """[t, H, d] -> [t, H, n]"""
        return heads @ self.keys.mT

    def hide(self, by_head: Tensor, fill: float) -> Tensor:
        return by_head.masked_fill_(~self.valid[:, None], fill)

    def weigh(self, by_head: Tensor) -> Tensor:
        """[t, H, n] -> [t, H, d]"""
        return by_head @ self.keys

    def add_to(self, totals: Tensor, by_head: Tensor, heads: Tensor) -> None:
        """Each candidate's row of `totals` gains the sum of by_head [t, H, n] times heads [t, H, d]."""
        if self.shared:
            totals.index_add_(0, self.rows[0], by_head.flatten(0, 1).T @ heads.flatten(0, 1))
        elif len(totals):
            terms = (by_head.mT @ heads).masked_fill_(~self.valid[..., None], 0)
            totals.index_add_(0, self.rows.flatten(), terms.flatten(0, 1))
