"""The first-use check of a kernel that has its own autograd: outputs and gradients beside the reference's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from hmc_kernels._backends.device.self_check import judge, own_dtypes
from hmc_kernels._backends.multicore.library import ascend_backend
from hmc_kernels._core.compare import SAMPLE_FLOOR, TOLERANCE, measure
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.records import Record, map_tensors, tensors_in

C = TypeVar("C", bound=Record)
Function = Callable[[C], Sequence[Tensor]]


def _results(function: Function[C], sample: C, device: torch.device) -> list[Tensor]:
    call = map_tensors(lambda t: t.to(device, copy=True).requires_grad_(t.is_floating_point()), sample)
    outputs, leaves = function(call), [t for t in tensors_in(call) if t.requires_grad]
    draw = Draw(seed=1)
    seeds = [draw.like(out, *out.shape).to(device) for out in outputs]
    grads = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    return [tensor.detach().cpu() for tensor in (*outputs, *grads)]


def fault_of(theirs: Function[C], ours: Function[C], sample: C, device: torch.device) -> str | None:
    """It may be called inside a checkpointed layer, which must not count the tensors that it saves."""
    cpu, unseen = torch.device("cpu"), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
    with torch.enable_grad(), unseen:
        try:
            got = _results(theirs, sample, device)
        except Exception as error:
            return ascend_backend().fault_from(error)
        with own_dtypes(cpu):
            want = _results(ours, sample, cpu)
    allowed = max(TOLERANCE.get(tensor.dtype, 0.0) for tensor in tensors_in(sample))
    pairs = zip(got, want, strict=True)
    return judge(
        (measure([one.to(true.dtype)], [true], allowed, SAMPLE_FLOOR) for one, true in pairs), allowed
    )
