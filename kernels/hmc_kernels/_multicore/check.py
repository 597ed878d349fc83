"""The first-use check of a kernel that has its own autograd: outputs and gradients beside the reference's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hmc_kernels._backends import BACKENDS
from hmc_kernels._device import self_check

Function = Callable[..., Sequence[Tensor]]
_TOLERANCE = 3e-2


def drawn(dtype: torch.dtype, *operands: tuple[tuple[int, ...], float]) -> list[Tensor]:
    """For each shape and size, the same values on every rank."""
    generator = torch.Generator().manual_seed(0)
    return [
        (size * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)
        for shape, size in operands
    ]


def _results(function: Function, operands: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    leaves = [operand.to(device, copy=True).requires_grad_() for operand in operands]
    outputs = function(*leaves)
    seeds = [drawn(out.dtype, (out.shape, 1))[0].to(device) for out in outputs]
    grads = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    return [tensor.detach().cpu() for tensor in (*outputs, *grads)]


def fault_of(
    theirs: Function, ours: Function, operands: Sequence[Tensor], device: torch.device
) -> str | None:
    """It may be called inside a checkpointed layer, which must not count the tensors that it saves."""
    cpu, unseen = torch.device("cpu"), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
    with torch.enable_grad(), unseen, self_check.own_dtypes(device):
        try:
            got = _results(theirs, operands, device)
        except Exception as error:
            return BACKENDS["ascend"].fault_from(error)
        with self_check.own_dtypes(cpu):
            want = _results(ours, operands, cpu)
    return self_check.judge(
        [one.to(other.dtype) for one, other in zip(got, want, strict=True)], want, _TOLERANCE
    )
