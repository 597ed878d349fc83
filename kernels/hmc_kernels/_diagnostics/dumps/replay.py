"""Runs a recorded call again."""

import warnings
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._core.compare import movable
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.operator import KernelOperator
from hmc_kernels._core.records import by_name, map_tensors, tensors_in
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._diagnostics.calls import NamedCall, build
from hmc_kernels._diagnostics.dumps.files import Dump, laid_out
from hmc_kernels._fallback import FallbackWarning


def restore(dump: Dump) -> NamedCall[Any]:
    """The call of a whole dump, checked as its operator would check it: kernels trust shapes and counts."""
    call = build(dump.kernel, dump.options | dump.inputs)
    call.check()
    recorded = NamedCall(call, build(dump.kernel.Outputs, dump.outputs))
    if isinstance(call, KernelOperator):
        present = (name for name, value in by_name(recorded.out).items() if value is not None)
        declared = NamedCall(call, call.outputs(EMPTY, [name.removeprefix("grad_") for name in present]))
        for name in sorted(recorded.outputs.keys() & declared.outputs.keys()):
            got, want = (
                [list(t.shape) for t in tensors_in(c.outputs[name].value)] for c in (recorded, declared)
            )
            if got != want:
                raise ValueError(f"the output {name} has shape {got}, but the inputs give {want}")
    return recorded


def rerun(recorded: NamedCall[Any], backend: str, device: torch.device) -> tuple[NamedCall[Any], str | None]:
    """The call on copies of its inputs, and why the reference ran in the backend's place, if it did."""

    def copy(tensor: Tensor) -> Tensor:
        return laid_out(tensor, tensor.stride(), device)

    def spoiled(tensor: Tensor) -> Tensor:
        """So that what a kernel fails to write shows."""
        plain = movable(fresh := copy(tensor))
        plain.fill_(torch.nan if plain.is_floating_point() else torch.iinfo(plain.dtype).max)
        return fresh

    call, out = map_tensors(copy, recorded.call), map_tensors(spoiled, recorded.out)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FallbackWarning):
        fallback = BACKENDS[backend].run(call, out)
    return NamedCall(call, out), fallback
