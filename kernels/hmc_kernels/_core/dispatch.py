"""Which backend runs a call. It is chosen on each call, because models move after they are patched."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.kernel import Kernel, Matmul, Out
from hmc_kernels._core.observers import Run, observers
from hmc_kernels._core.strides import EMPTY, Allocator
from hmc_kernels._fallback import warn_once

if TYPE_CHECKING:
    from hmc_kernels._core.binding import BoundLaunch


class Backend:
    """By itself it is the reference: plain torch on any device, the specification and the fallback."""

    empty: Allocator = EMPTY

    def unsupported_reason(self, device_type: str, dtype: torch.dtype) -> str | None:
        return None

    def slower(self, dtype: torch.dtype, matmul: Matmul) -> str | None:
        """Why torch's matmul would beat this backend's, if it would."""
        return None

    def has_kernel(self, name: str) -> bool:
        """Whether it has a fused one of its own."""
        return False

    def run(self, call: Kernel[Out], out: Out) -> str | None:
        """Fills `out`. It says why the reference ran in its place, if that did."""
        call.reference(out)
        return None

    def bind(
        self, call: Kernel[Out], out: Out, changing: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> "BoundLaunch | None":
        """The call as one launch, if that uses each of `changing` in place, and otherwise only `weights`."""
        return None


#: `hmc_kernels._backends` adds the others.
BACKENDS: dict[str, Backend] = {"reference": Backend()}
FOR_DEVICE = {"cpu": "cpu", "npu": "ascend", "cuda": "triton"}


class Choice(NamedTuple):
    name: str
    reason: str | None  # why "auto" did not choose a fused backend


def served_by(like: Tensor) -> str:
    """The backend of a tensor's device, for which forward keeps what backward needs, whichever one runs it.

    Call it as `dispatch.served_by`, so that tests can stand in for a device.
    """
    return FOR_DEVICE.get(like.device.type, "reference")


def check_backend(backend: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"unknown backend {backend!r}: use one of {('auto', *BACKENDS)}")


@functools.cache
def choose(backend: str, device_type: str, dtype: torch.dtype, matmul: Matmul | None = None) -> Choice:
    """A backend that is asked for by name and cannot run the call is an error."""
    check_backend(backend)
    if backend != "auto":
        if reason := BACKENDS[backend].unsupported_reason(device_type, dtype):
            raise ValueError(f"backend {backend!r} cannot run this call: {reason}. Use backend='auto'.")
        return Choice(backend, None)
    if device_type not in FOR_DEVICE:
        return Choice("reference", f"there are no fused kernels for {device_type} tensors")
    name = FOR_DEVICE[device_type]
    reason = BACKENDS[name].unsupported_reason(device_type, dtype) or (
        matmul and BACKENDS[name].slower(dtype, matmul)
    )
    return Choice("reference", reason) if reason else Choice(name, None)


def has_fused_kernel(
    kernel: str, backend: str, device_type: str, dtype: torch.dtype, matmul: Matmul | None
) -> bool:
    """Whether such a call would run on one. It neither warns nor raises.

    Traced code wraps it in `torch.compiler.assume_constant_result`. Here that would import dynamo and Triton
    with this package, which takes seconds.
    """
    found = BACKENDS[choose(backend, device_type, dtype, matmul).name if backend == "auto" else backend]
    return not found.unsupported_reason(device_type, dtype) and found.has_kernel(kernel)


def choose_for(backend: str, like: Tensor, matmul: Matmul | None = None) -> Choice:
    return choose(backend, "cpu" if like.is_cpu else like.device.type, like.dtype, matmul)


def select(backend: str, like: Tensor, matmul: Matmul | None = None) -> str:
    name, reason = choose_for(backend, like, matmul)
    if reason:
        warn_once(f"hmc_kernels is running on its reference backend: {reason}")
    return name


def run_kernel(call: Kernel[Out], out: Out, backend: str) -> None:
    """On a backend that `select` gave."""
    run: Run = functools.partial(BACKENDS[backend].run, call, out)
    for observer in observers:
        run = functools.partial(observer.observe, backend, call, out, run)
    run()
