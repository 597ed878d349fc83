"""The one way in which kernels are launched, and what they may know about the device.

Call these as `launch.launch`, `launch.properties` and so on, so that tests can stand in for a GPU.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from hmc_kernels._core.records import tensors_in
from hmc_kernels._versions import release

#: Of Triton, for the faults of older ones.
RELEASE = release(triton.__version__)
#: The most programs on each axis of a grid.
GRID_LIMITS = (2**31 - 1, 65535, 65535)
#: Options of a launch that keep its `tl.device_assert`s, without Triton's own on every integer operation.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


class LaunchError(Exception):
    """A kernel could not be compiled, loaded or started."""


class Properties(NamedTuple):
    shared_memory: int  # bytes that one program may use
    processors: int
    capability: int  # 90 for sm_90
    interpreted: bool = False


@functools.cache
def properties(device: torch.device) -> Properties:
    """The interpreter passes for an H100 with few processors, since each program costs it time."""
    if triton.knobs.runtime.interpret:
        return Properties(232448, 2, 90, interpreted=True)
    found: Any = torch.cuda.get_device_properties(device)
    shared_memory = found.shared_memory_per_block_optin
    return Properties(shared_memory, found.multi_processor_count, 10 * found.major + found.minor)


def precision(dtype: torch.dtype) -> str:
    """For `numbers.dot`: float32 products are exact unless the user has allowed torch TF32."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def can_time(device: torch.device) -> bool:
    """Whether the host may wait for it now."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def milliseconds(run: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs. They are queued together, so that the host's time stays out of it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        run()
        event.record(torch.cuda.current_stream(device))
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its first tensor, in that device's current stream."""
    if 0 in grid:
        return
    try:
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            raise ValueError(f"a grid of {grid} programs is more than CUDA allows")
        with torch.cuda.device(next(tensors_in(args)).get_device()):  # -1, the CPU, changes nothing
            kernel[grid](*args, **constants)
    except torch.OutOfMemoryError:
        raise
    # Triton has no one type for these: a missing C compiler, a crash of its own compiler and a driver that is
    # too old raise RuntimeError, missing headers CalledProcessError, and a missing libcuda AssertionError.
    except Exception as error:
        raise LaunchError(f"{type(error).__name__} in {kernel.__name__}: {error}") from error
