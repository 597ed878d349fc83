"""Refuses bad values that lie on an accelerator, without waiting for it."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._compat import assert_async
from hmc_kernels._options import require

_pending: deque[tuple[Any, Tensor, str]] = deque()


def refuse_later(bad: Tensor, message: str) -> None:
    """Fails with `message` once the device finds that any of `bad` is true. Kernels must survive until then.

    CUDA asserts on the device, as its own indexing does. Elsewhere torch's assertion would wait, so the
    answer travels to the host by itself, and the first check after its arrival raises.
    """
    if bad.is_cuda or bad.is_meta:
        assert_async(~bad.any(), message)
        return
    module = getattr(torch, bad.device.type, None)
    if module is None or not (hasattr(module, "Event") and hasattr(module, "current_stream")):
        require(not bad.any(), message)  # such a device has to be waited for
        return
    while _pending and _pending[0][0].query():
        _, answer, earlier = _pending.popleft()
        if answer:
            _pending.clear()
            raise ValueError(f"in an earlier call, {earlier}")
    answer, arrival = bad.any().to("cpu", non_blocking=True), module.Event()
    arrival.record(module.current_stream(bad.device))
    _pending.append((arrival, answer, message))
