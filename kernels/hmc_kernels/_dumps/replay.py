"""Runs a recorded call again."""

import warnings
from typing import Any

import torch
from torch import Tensor

from hmc_kernels import _backends
from hmc_kernels._dumps.arguments import Call
from hmc_kernels._dumps.files import laid_out
from hmc_kernels._dumps.recorder import noting_fallbacks
from hmc_kernels._dumps.values import map_parts, movable
from hmc_kernels._fallback import FallbackWarning


def choose(call: Call, backend: str, device: torch.device) -> _backends.Choice:
    """As the operator would, but for speed, which is of no concern here."""
    plain = (v for v in (*call.inputs.values(), *call.outputs.values()) if isinstance(v, Tensor))
    dtype = next((tensor.dtype for tensor in plain if tensor.is_floating_point()), torch.float32)
    return _backends.choose(backend, device.type, dtype)


def rerun(recorded: Call, backend: str, device: torch.device) -> tuple[Call, str | None]:
    """The call on copies of its inputs, and why the reference ran in the backend's place, if it did."""

    def copy(tensor: Tensor) -> Tensor:
        return laid_out(tensor, tensor.stride(), device)

    def spoiled(tensor: Tensor) -> Tensor:
        """So that what a kernel fails to write shows."""
        plain = movable(fresh := copy(tensor))
        plain.fill_(torch.nan if plain.is_floating_point() else torch.iinfo(plain.dtype).max)
        return fresh

    form = recorded.form
    if form.kernel == "route":  # the kernel sizes its work by these counts, and trusts them
        form.arguments[-1].build(recorded)._check_fits(recorded.inputs["logits"].shape[1])
    filled: Any = set(recorded.outputs) - set(recorded.inputs) - {operand.name for operand in form.returns}
    inputs = {name: map_parts(copy, value) for name, value in recorded.inputs.items()}
    outputs = {name: map_parts(spoiled, recorded.outputs[name]) for name in filled}
    with torch.no_grad(), warnings.catch_warnings(), noting_fallbacks(backend, form.function) as reasons:
        warnings.simplefilter("ignore", FallbackWarning)
        done = Call(form, inputs, outputs, recorded.options).run(_backends.BACKENDS[backend])
    return done, next(iter(reasons), None)
