"""What a profile consists of."""

import time
from typing import Literal, NamedTuple

import torch

from hmc_kernels._core.kernel import KERNELS
from hmc_kernels._diagnostics.calls import split_name

#: The decoding megakernel.
STEP = "step"
#: The kernels that serve both passes cannot tell which one they are in.
Direction = Literal["forward", "backward", "either"]


class Span(NamedTuple):
    """Times are nanoseconds of `now`.

    Attributes:
        role: A decoding step with all its calls, a whole call, one stage of one task, or a transfer from its
            launch until it is collected.
        track: A worker's number, or the name of a device or of a line of transfers.
        invocation: Counts the calls of this kernel in this direction.
        owner: An expert, a shard of tokens or a head.
        team: How many workers shared the stage.
        wait: How long the worker waited for the task's inputs, before `start`.
        trigger: How long it took to signal its event, after `end`.
        dtype: That of the arithmetic.
    """

    role: Literal["launch", "call", "stage", "flight"]
    backend: str
    kernel: str
    direction: Direction
    invocation: int
    track: int | str
    start: int
    end: int
    stage: str | None = None
    task: int | None = None
    owner: int | None = None
    team: int = 1
    wait: int = 0
    trigger: int = 0
    flop: float = 0
    bytes: float = 0
    dtype: torch.dtype = torch.float32


def now() -> int:
    """The clock that the C++ kernels read."""
    if hasattr(time, "CLOCK_MONOTONIC"):
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    return time.perf_counter_ns()


def kernel_and_direction(name: str) -> tuple[str, Direction]:
    kernel, is_backward = split_name(name)
    return kernel, "backward" if is_backward else "either" if name != STEP and KERNELS[
        name
    ].both_passes else "forward"
