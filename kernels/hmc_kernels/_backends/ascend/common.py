"""How each kernel of the backend is declared, and the conditions and padding that they share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.nn import functional

from hmc_kernels._backends.ascend.runtime import HALF, Npu
from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._core.kernel import Kernel, Out

C = TypeVar("C", bound=Kernel[Any])


class NpuKernel(NamedTuple, Generic[C, Out]):
    """A `DeviceKernel` whose members take the `Npu` first, with the operators that its every call needs."""

    declaration: type[C]
    needs: tuple[str, ...]
    run: Callable[[Npu, C, Out], None]
    unsupported_reason: Callable[[Npu, C, Out], str | None]
    #: Members of the `DeviceKernel` that need no `Npu`.
    members: Mapping[str, Any] = {}

    def on(self, npu: Npu) -> DeviceKernel | str:
        return npu.lacks(*self.needs) or DeviceKernel(
            functools.partial(self.run, npu), functools.partial(self.unsupported_reason, npu), **self.members
        )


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
