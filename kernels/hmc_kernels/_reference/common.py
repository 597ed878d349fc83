"""What the reference operators share."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from hmc_kernels._core.deferred import refuse_later
from hmc_kernels._core.records import tensors_in

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_autocast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function whose products must keep their dtype. Its first argument is a tensor, or holds one."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.autocast(next(tensors_in(args)).device.type, enabled=False):
            return function(*args, **kwargs)

    return run


def widened(tensor: Tensor) -> Tensor:
    """In float32, the dtype of sums and scores; float64 stays float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def argsort_ids(ids: Tensor) -> Tensor:
    """Stable. An NPU sorts integers on its slow AI CPU, and float32 holds every id below 2²⁴."""
    return (ids if ids.is_cpu or ids.is_cuda else ids.float()).argsort(stable=True)


def check_ids(what: str, ids: Tensor, count: int, unused: bool = False) -> None:
    """Raises unless all `ids` [T, ...] are below `count`, or equal to it where that means `unused`."""
    bad = (ids < 0) | (ids >= count + unused)
    if not ids.is_cpu:
        refuse_later(bad, f"{what} is out of range: ids run from 0 to {count - 1}")
    elif bad.any():
        place = tuple(bad.nonzero()[0].tolist())
        hint = f", and {count} marks an unused slot" if unused else ""
        raise ValueError(
            f"{what} {int(ids[place])} of token {place[0]} is out of range: "
            f"ids run from 0 to {count - 1}{hint}"
        )
