"""Times our kernels on this CPU, and the disk under a checkpoint, for a fraction of a second each."""

import dataclasses
import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_hf._estimates.storage import Coding
from hmc_hf._machine import seconds_of
from hmc_kernels._core.expert_cache import READERS
from hmc_kernels._ops.moe_ffn import MoeFfn

#: More than a processor's caches hold.
_COLD_BYTES = 192 << 20
_MOST_HIDDEN, _MOST_WIDTH, _MOST_ROWS, _FLOP_TO_TIME = 2048, 1024, 256, 4e9
_PIECE, _PIECES = 2 << 20, 192


class Shape(NamedTuple):
    """Of the experts to time. Larger ones run at the same rates."""

    hidden: int
    width: int

    @classmethod
    def like(cls, hidden: int, width: int) -> "Shape":
        return cls(
            *(-(-min(size, most) // 32) * 32 for size, most in ((hidden, _MOST_HIDDEN), (width, _MOST_WIDTH)))
        )

    @property
    def values(self) -> int:
        return 3 * self.hidden * self.width


def _seconds(work: Callable[[], object], repeats: int) -> float:
    times = [seconds_of(work, torch.device("cpu")) for _ in range(1 + repeats)]
    return statistics.median(times[1:])


def _call(coding: Coding, shape: Shape, experts: int, rows: int) -> MoeFfn:
    ids = torch.arange(experts).repeat(rows)[:, None]
    return MoeFfn(
        x=torch.ones(len(ids), shape.hidden, dtype=coding.dtype),
        indices=ids,
        weights=torch.ones(len(ids), 1),
        gate_up=coding.weight((experts, 2 * shape.width, shape.hidden)),
        down=coding.weight((experts, shape.hidden, shape.width)),
        int8_activations=coding.takes_int8,
    )


@functools.cache
def reading(coding: Coding, shape: Shape, most_values: int) -> float:
    """Values of a weight per second, for one token. A model of `most_values` may fit in a cache."""
    experts = max(1, int(min(_COLD_BYTES / coding.bytes_per_value, most_values)) // shape.values)
    return experts * shape.values / _seconds(_call(coding, shape, experts, 1).apply, 9)


@functools.cache
def multiplying(coding: Coding, shape: Shape, rows: int) -> tuple[float, float]:
    """FLOP per second of forward and of backward, with this many rows for each frozen matrix."""
    rows = min(max(rows, 1), _MOST_ROWS)
    experts = min(max(2, int(_FLOP_TO_TIME / (2 * rows * shape.values))), 16)
    call, flop = _call(coding, shape, experts, rows), 2 * experts * rows * shape.values
    forward = _seconds(call.apply, 3)
    y: Tensor = dataclasses.replace(call, x=call.x.requires_grad_()).apply().y
    return flop / forward, flop / _seconds(lambda: torch.autograd.grad(y, call.x, y, retain_graph=True), 3)


class Disk(NamedTuple):
    """Bytes per second, from the disk itself and from the system's cache of it."""

    cold: float
    cached: float


def disk(paths: Sequence[str]) -> Disk:
    """As experts are read: in pieces, several at once. The pieces are first dropped from the cache."""
    sizes = {path: Path(path).stat().st_size for path in paths}
    places = [(path, start) for path, size in sizes.items() for start in range(0, size, _PIECE)]
    places = random.Random(0).sample(places, min(_PIECES, len(places)))
    buffers = [bytearray(_PIECE) for _ in range(READERS)]

    def visit(number: int, drops: bool) -> int:
        count = 0
        for path, start in places[number::READERS]:
            with Path(path).open("rb", buffering=0) as file:
                if not drops:
                    count += os.preadv(file.fileno(), [buffers[number]], start)
                elif hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), start, _PIECE, os.POSIX_FADV_DONTNEED)
        return count

    def rate(drops: bool) -> float:
        start = time.perf_counter()
        count = sum(threads.map(functools.partial(visit, drops=drops), range(READERS)))
        return count / (time.perf_counter() - start)

    with ThreadPoolExecutor(READERS) as threads:
        return Disk(*[rate(drops) for drops in (True, False, False)][1:])
