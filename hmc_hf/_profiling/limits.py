"""torch's best rates on this machine, measured once in a process and in about a second each.

Nothing here draws from torch's random numbers or depends on autocast, so a run goes on as it would have.
"""

import functools
from collections.abc import Callable

import torch

from hmc_hf._machine import seconds_of

_SECONDS, _LONG_ENOUGH = 0.4, 0.05
_READ_BYTES = 1 << 30  # more than any cache holds
_SIZES = (256, 512, 1024, 2048, 4096, 8192)


def _best_seconds(work: Callable[[], object], device: torch.device, budget: float) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        times.append(seconds_of(work, device))
    return min(times)


@functools.cache
def _read_rate(device: torch.device, threads: int) -> float:
    stream = torch.ones(_READ_BYTES // 4, dtype=torch.float32, device=device)
    return stream.nbytes / _best_seconds(stream.sum, device, _SECONDS)


@functools.cache
def _matmul_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Of a square product that is just large enough to time, since a dtype may be emulated and very slow."""
    for size in _SIZES:
        a = torch.rand(size, size, generator=torch.Generator(), dtype=torch.float32, device="cpu")
        a = (a - 0.5).to(device, dtype)
        multiply = functools.partial(torch.mm, a, a.T, out=torch.empty_like(a))  # autocast leaves `out` alone
        if _best_seconds(multiply, device, 0) > _LONG_ENOUGH:
            break
    return 2 * size**3 / _best_seconds(multiply, device, _SECONDS)


def read_rate(device: torch.device) -> float:
    """Bytes per second."""
    return _read_rate(device, torch.get_num_threads())


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP per second, in this dtype or in float32, into which it can be widened."""
    return max(_matmul_rate(device, one, torch.get_num_threads()) for one in {dtype, torch.float32})
