"""How each function of the backend is declared, and what their limits share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from hmc_kernels._ascend.runtime import HALF, Npu
from hmc_kernels._device.kernels import Kernel


class Recipe(NamedTuple):
    """A `Kernel` whose members take the `Npu` first, with the operators that its every call needs."""

    needs: tuple[str, ...]
    run: Callable[..., Any]
    limit: Callable[..., str | None]

    def on(self, npu: Npu) -> Kernel | str:
        members = (functools.partial(member, npu) for member in (self.run, self.limit))
        return npu.lacks(*self.needs) or Kernel(*members)


def unless(*conditions: tuple[object, str | None]) -> str | None:
    """The reason that goes with the first condition that does not hold."""
    return next((reason for holds, reason in conditions if not holds), None)


def is_half(tensor: Tensor) -> tuple[bool, str]:
    return tensor.dtype in HALF, f"torch_npu's operator takes bfloat16 and float16, not {tensor.dtype}"


def not_empty(*tensors: Tensor) -> tuple[bool, str]:
    return all(tensor.numel() for tensor in tensors), "torch_npu's operator takes no empty input"


def padded(tensor: Tensor, *sizes: int, value: float = 0) -> Tensor:
    """Contiguous, with its last axes filled up to these sizes."""
    spare = [
        side for size, own in zip(sizes[::-1], tensor.shape[::-1], strict=False) for side in (0, size - own)
    ]
    return (functional.pad(tensor, spare, value=value) if any(spare) else tensor).contiguous()


def fitting(count: int, allowed: tuple[int, ...]) -> int:
    return next(size for size in allowed if size >= count)
