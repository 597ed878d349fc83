"""Recycles the memory of large outputs.

A training step frees gigabytes of activations and gradients, which malloc gives back to the system. Faulting
them in again can take longer than computing what goes in them. So they are cut from a few mappings, lowest
address first, and a freed range serves the next outputs of any size. Its pages are marked as free meanwhile:
they count as resident, but the system takes them back if it needs them. Under a limit on mappings it could
not, so there malloc serves all.
"""

import bisect
import contextlib
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from hmc_kernels._backends.cpu import library
from hmc_kernels._core.strides import Allocator

_LEAST_BYTES = 8 << 20  # malloc recycles smaller blocks well
_HUGE_PAGE = 2 << 20
_MOST_SPARE_BYTES = 4 << 30


def _advise(block: mmap.mmap, advice: str, *span: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # advice only: not every system takes it
        block.madvise(getattr(mmap, advice), *span)


class _Mapping:
    """
    Attributes:
        freed: Ranges that have yet to join the free ones. The collector may add one in any thread.
    """

    def __init__(self, size: int) -> None:
        self.block, self.freed = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), deque[tuple[int, int]]()
        self._edges = [0, size]  # the start and the end of each free range, in order
        _advise(self.block, "MADV_HUGEPAGE")

    def take(self, size: int) -> int | None:
        edges = self._edges
        while self.freed:
            for edge in self.freed.popleft():
                self._toggle(edge)
        start = next((a for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= size), None)
        if start is not None:
            self._toggle(start)
            self._toggle(start + size)
        return start

    def _toggle(self, edge: int) -> None:
        """Where two ranges meet, they join."""
        place = bisect.bisect_left(self._edges, edge)
        if self._edges[place : place + 1] == [edge]:
            del self._edges[place]
        else:
            self._edges.insert(place, edge)

    def release(self, start: int, size: int) -> None:
        _advise(self.block, "MADV_FREE", start, size)
        self.freed.append((start, start + size))


class Pool(Allocator):
    def __init__(self) -> None:
        self._mappings, self._lock = list[_Mapping](), threading.Lock()

    def _take(self, size: int) -> tuple[_Mapping, int] | None:
        with self._lock:
            if not library.mappings_are_limited():
                for mapping in self._mappings:
                    if (start := mapping.take(size)) is not None:
                        return mapping, start
                spare = min(sum(len(mapping.block) for mapping in self._mappings), _MOST_SPARE_BYTES)
                with contextlib.suppress(OSError):
                    self._mappings.append(mapping := _Mapping(max(size, spare)))
                    return mapping, mapping.take(size) or 0
            self._mappings.clear()  # each is unmapped with its last tensor
            return None

    def __call__(
        self,
        like: Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        order: tuple[int, ...] | None = None,
    ) -> Tensor:
        shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
        count = math.prod(shape) * dtype.itemsize
        size = -(-count // _HUGE_PAGE) * _HUGE_PAGE
        if count < _LEAST_BYTES:
            return super().__call__(like, shape, dtype, order)
        if (found := self._take(size)) is None:
            try:
                return super().__call__(like, shape, dtype, order)
            except RuntimeError as error:
                raise MemoryError(f"no memory for an output or a gradient of {count:,} bytes") from error
        mapping, start = found
        lease = memoryview(mapping.block)[start : start + count]  # the storage holds it while any tensor does
        weakref.finalize(lease, mapping.release, start, size).atexit = False
        storage = torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()
        strides = torch.empty_permuted(shape, order or tuple(range(len(shape))), device="meta").stride()
        return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)
