"""Which backend runs a call. It is chosen on each call, because models move after they are patched.

A backend has one function for each operator and direction, and `refusal`, which says why it cannot run calls
on a device or in a dtype. It is a module, or a `DeviceBackend`.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from hmc_kernels import _ascend, _cpu, _reference, _triton
from hmc_kernels._device.backend import DeviceBackend
from hmc_kernels._fallback import warn_once

BACKENDS: dict[str, Any] = {
    "reference": _reference,
    "cpu": _cpu,
    "ascend": DeviceBackend("ascend", _ascend.load),
    "triton": DeviceBackend("triton", _triton.load),
}
FOR_DEVICE = {"cpu": "cpu", "npu": "ascend", "cuda": "triton"}

#: While diagnostics are on: each takes a backend's name and the backend, and returns what is to stand for it.
interceptors: list[Callable[[str, Any], Any]] = []

#: What an operator's matrix products are like: so few rows that reading the weights takes all the time, many
#: rows inside a fused operator, or one large product that torch could do just as well by itself.
Matmul = Literal["few", "many", "dense"]


class Choice(NamedTuple):
    name: str
    reason: str | None  # why "auto" did not choose a fused backend


def check_backend(backend: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"unknown backend {backend!r}: use one of {('auto', *BACKENDS)}")


@functools.cache
def choose(backend: str, device_type: str, dtype: torch.dtype, matmul: Matmul | None = None) -> Choice:
    """The backend for a call.

    A backend that is asked for by name and cannot run the call is an error.
    """
    check_backend(backend)
    if backend != "auto":
        if refusal := BACKENDS[backend].refusal(device_type, dtype):
            raise ValueError(f"backend {backend!r} cannot run this call: {refusal}. Use backend='auto'.")
        return Choice(backend, None)
    if device_type not in FOR_DEVICE:
        return Choice("reference", f"there are no fused kernels for {device_type} tensors")
    name = FOR_DEVICE[device_type]
    reason = BACKENDS[name].refusal(device_type, dtype) or (matmul and BACKENDS[name].slower(dtype, matmul))
    return Choice("reference", reason) if reason else Choice(name, None)


def select(backend: str, like: torch.Tensor, matmul: Matmul | None = None) -> Any:
    name, reason = choose(backend, "cpu" if like.is_cpu else like.device.type, like.dtype, matmul)
    if reason:
        warn_once(f"hmc_kernels is running on its reference backend: {reason}")
    chosen = BACKENDS[name]
    for intercept in interceptors:
        chosen = intercept(name, chosen)
    return chosen


def matmul_size(rows: int, matrices: int = 1) -> Matmul:
    """Whether products with this many rows in all are bound by reading their weights."""
    return "few" if rows <= _cpu.FEW_ROWS * matrices else "many"
