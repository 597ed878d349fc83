"""Holds those of a model's experts that are in memory, within a budget, and reads the others when asked.

The CPU's kernels call `fetch` between their rounds. Threads read meanwhile, so the next experts arrive while
these are multiplied.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hmc_kernels._core import heap

#: As in csrc/api.h.
_FETCH = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_void_p, ctypes.c_bool, ctypes.c_bool)
_WANTED = -1
_ALIGNMENT = 64
#: A disk needs several requests at once to reach its rate.
READERS = 8
#: A call that uses this share of its block is part of a pass over all experts.
_PASS_SHARE = 0.75
#: In calls of each block. Uses that are this old count half.
_HALF_LIFE = 256
#: A forward pass leaves tens of megabytes in the heap for each layer. It is trimmed after reading this much.
_TRIM_BYTES = 1 << 32
Ids = NDArray[np.intp]
#: In a reader's thread: whether the page cache has no room for this expert.
is_direct = ContextVar("is_direct", default=False)


class StackReader(NamedTuple):
    """
    Attributes:
        layout: The whole stack on the meta device. Each expert's values are dense.
        read: Fills a tensor with this expert's values. Any thread may call it.
    """

    layout: Tensor
    read: Callable[[int, Tensor], None]

    @property
    def expert_bytes(self) -> int:
        return self.layout.nbytes // len(self.layout)


def _offsets(block: Sequence[StackReader]) -> list[int]:
    """Of each stack's part of a slot, and of the end."""
    return [0, *itertools.accumulate(-(-one.expert_bytes // _ALIGNMENT) * _ALIGNMENT for one in block)]


class ExpertCache:
    """Each slot takes any one expert: its part of each stack of its block.

    Args:
        blocks: In the order of a forward pass.

    Attributes:
        address: That of its `Fetch`, which a kernel may call within `serving`.
        errors: What that has raised, until `serving` raises it again.
        reads: How many experts it has read.
        page_cache_bytes: What is left for experts in the system's cache. Those that decoding asks for first
            get it. A pass would only replace them with others that it will not find again.
    """

    def __init__(self, blocks: Sequence[Sequence[StackReader]], most_bytes: int) -> None:
        self.blocks, self.most_bytes, self.reads, self._trimmed_at = blocks, most_bytes, 0, 0
        self._offsets = [_offsets(block) for block in blocks]
        self._starts = [0, *itertools.accumulate(len(block[0].layout) for block in blocks)]
        self.slot_bytes = max(offsets[-1] for offsets in self._offsets)
        self.slots = min(most_bytes // self.slot_bytes, self._starts[-1])
        if not self.slots:
            raise ValueError(
                f"max_resident is {most_bytes:,} bytes, but one expert takes {self.slot_bytes:,}: raise it"
            )
        memory = mmap.mmap(-1, self.slots * self.slot_bytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        with torch.inference_mode(False):
            self._memory = torch.frombuffer(memory, dtype=torch.uint8).view(self.slots, -1)
        self._uses = np.zeros(self._starts[-1] + 1)
        self.page_cache_bytes, self._in_page_cache = 0, set[int]()
        self._uses[-1] = -1  # for an empty slot, whose owner is -1
        self._lock, self.errors = threading.RLock(), list[BaseException]()
        self._callback = _FETCH(functools.partial(_fetch, weakref.ref(self)))
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._clock, self._block, self._direction, self._is_pass = 0, 0, 1, False
        self._ahead = self._kept = np.empty(0, np.intp)
        self._clear()

    def _clear(self) -> None:
        self._readers, self._process = ThreadPoolExecutor(READERS, "hmc_hf_read"), os.getpid()
        self._slot_of, self._owner = np.full(self._starts[-1], -1), np.full(self.slots, -1)
        self._last_use, self._reading = np.zeros(self.slots, np.int64), dict[int, Future[None]]()
        self._is_whole = True

    def view(self, block: int, stack: int, dtype: torch.dtype) -> Tensor:
        """[slots, values]: that stack's part of each."""
        start = self._offsets[block][stack]
        return self._memory[:, start : start + self.blocks[block][stack].expert_bytes].view(dtype)

    def copy(self, block: int, stack: int, expert: int, out: Tensor) -> None:
        """The bytes of one expert's part of a stack, for code other than the kernels."""
        with self.serving():
            self._is_whole = False
            own = np.array([self._starts[block] + expert])
            self._start_reading(own, own)
            self._wait(slot := self._slot_of[own[0]])
            out.copy_(self.view(block, stack, torch.uint8)[slot])
            self._clock += 1
            self._last_use[slot] = self._clock
            self._is_whole = True

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Calls take turns. It raises what a kernel's `fetch` has raised."""
        with self._lock:
            if self._process != os.getpid():  # a fork has none of the readers
                self._clear()
            elif not self._is_whole:  # an error or an interrupt may have left a table half changed
                self._readers.shutdown(cancel_futures=True)
                self._clear()
            try:
                yield
            except RuntimeError as error:
                if self.errors:
                    raise self.errors.pop() from None
                if "could not be read" in str(error):  # ctypes drops what comes before the callback's `try`
                    raise KeyboardInterrupt from None
                raise

    def fetch(self, block: int, slots: NDArray[np.int64], first_round: bool, backward: bool) -> None:
        """The experts of earlier rounds are no longer in use."""
        self._is_whole = False
        wanted = np.flatnonzero(slots == _WANTED) + (start := self._starts[block])
        if first_round:
            self._begin(block, wanted, backward)
        has_room = self._start_reading(wanted, wanted)
        if has_room and len(self._ahead):
            has_room = self._start_reading(self._ahead, np.concatenate((wanted, self._ahead, self._kept)))
        # While reads wait for slots, short rounds hand some back soon.
        most = self.slots if has_room else max(1, self.slots // 4)
        placed = self._slot_of[wanted][self._slot_of[wanted] >= 0].tolist()
        if not (first_round and any(map(self._is_ready, placed))):
            for slot in placed[: min(most, READERS)]:
                self._wait(slot)
        ready = list(filter(self._is_ready, placed))[:most]
        for slot in ready:
            self._wait(slot)
        slots[self._owner[ready] - start], self._last_use[ready] = ready, self._clock
        self._is_whole = True

    def _experts(self, block: int) -> Ids:
        return np.arange(*self._starts[block : block + 2] if 0 <= block < len(self.blocks) else (0,))

    def _begin(self, block: int, wanted: Ids, backward: bool) -> None:
        """Foresees the next call. A forward pass on the way back is checkpointing's."""
        recomputes = not backward and self._direction < 0 and block == self._block - 1
        self._block, self._direction = block, -1 if backward or recomputes else 1
        self._clock += 1
        self._is_pass = is_pass = len(wanted) >= _PASS_SHARE * len(self._experts(block))
        self._ahead = self._experts(block + self._direction if is_pass else -1)
        self._kept = wanted if recomputes else wanted[:0]
        if not is_pass:
            self._uses[wanted] += 1
        elif self._direction > 0 and (self.reads - self._trimmed_at) * self.slot_bytes > _TRIM_BYTES:
            heap.trim()
            self._trimmed_at = self.reads
        if self._clock % (_HALF_LIFE * len(self.blocks)) == 0:
            self._uses[:-1] /= 2

    def _start_reading(self, experts: Ids, kept: Ids) -> bool:
        """In the places of the least used of the others. Returns whether all have a slot."""
        if not len(absent := experts[self._slot_of[experts] < 0]):
            return True
        is_present = (self._owner >= self._starts[self._block]) & (
            self._owner < self._starts[self._block + 1]
        )
        order = np.lexsort((self._last_use, self._uses[self._owner], is_present))
        free = order[~np.isin(self._owner[order], kept)]
        for expert, slot in zip(absent.tolist(), free[: len(absent)].tolist(), strict=False):
            if (unwanted := self._reading.pop(slot, None)) and not unwanted.cancel():
                unwanted.exception()
            if self._owner[slot] >= 0:
                self._slot_of[self._owner[slot]] = -1
            self._slot_of[expert], self._owner[slot], self._last_use[slot] = slot, expert, self._clock
            if not (self._is_pass or expert in self._in_page_cache) and self.page_cache_bytes > 0:
                self._in_page_cache.add(expert)
                self.page_cache_bytes -= self.slot_bytes
            self._reading[slot] = self._readers.submit(self._read, expert, slot)
            self.reads += 1
        return len(free) >= len(absent)

    def _read(self, expert: int, slot: int) -> None:
        is_direct.set(expert not in self._in_page_cache)
        block = int(np.searchsorted(self._starts, expert, "right")) - 1
        for number, (layout, read) in enumerate(self.blocks[block]):
            out = self.view(block, number, layout.dtype)[slot].as_strided(
                layout.shape[1:], layout.stride()[1:]
            )
            read(expert - self._starts[block], out)

    def _is_ready(self, slot: int) -> bool:
        return slot not in self._reading or self._reading[slot].done()

    def _wait(self, slot: int) -> None:
        if slot in self._reading:
            self._reading[slot].result()
            del self._reading[slot]


def _fetch(find: Callable[[], Any], block: int, slots: int, first_round: bool, backward: bool) -> bool:
    try:
        table = (ctypes.c_int64 * len(find().blocks[block][0].layout)).from_address(slots)
        find().fetch(block, np.frombuffer(memoryview(table), np.int64), first_round, backward)
    except BaseException as error:
        find().errors.append(error)
        return False
    return True
