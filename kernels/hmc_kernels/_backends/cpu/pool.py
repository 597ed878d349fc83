"""Recycles the memory of weight gradients.

`zero_grad` frees gigabytes of them at every step, and faulting that memory in again can take longer than
computing what goes in it. So a freed gradient's pages are kept for the next one of its size. They are marked
as free meanwhile: they count as resident, but the system takes them back if it needs them. Under a
limit on mappings it could not, so there they are unmapped.
"""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from hmc_kernels._backends.cpu import library

_LEAST_BYTES = 8 << 20  # malloc recycles smaller blocks well
_HUGE_PAGE = 2 << 20
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # advice only: not every system takes it
        block.madvise(getattr(mmap, advice))


def _release(block: mmap.mmap) -> None:
    if library.mappings_are_limited():
        _idle.clear()
    else:
        _advise(block, "MADV_FREE")
        _idle[len(block)].append(block)


def _acquire(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        return _idle[size].pop()
    _idle.clear()  # the work has changed, so what is idle would stay idle
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no memory for a weight gradient of {size:,} bytes") from error
    _advise(block, "MADV_HUGEPAGE")
    return block


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    size = math.prod(shape) * like.element_size()
    if size < _LEAST_BYTES:
        return like.new_empty(shape)
    block = _acquire(-(-size // _HUGE_PAGE) * _HUGE_PAGE)
    lease = memoryview(block)  # the storage holds it for as long as any tensor uses the memory
    weakref.finalize(lease, _release, block).atexit = False
    storage = torch.frombuffer(lease, dtype=torch.uint8, count=size).untyped_storage()
    return like.new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload]  # contiguous
