"""Hyper-connections."""

from typing import Any

from torch import Tensor

from hmc_kernels._backends.cpu.launch import Launch, describe, sizes
from hmc_kernels._core.kernel import Out
from hmc_kernels._ops.mhc import Mhc, MhcBackward, MhcCall, MhcGradients, MhcOutputs

_STREAMS = ("x", "x_out", "grad_x", "grad_x_out")


def _launch(entry: str, call: MhcCall[Out], out: Out, /, **renamed: Tensor | None) -> Launch:
    fields: dict[str, Any] = vars(call) | vars(out) | renamed | {"mixing": None}
    fields |= {name: fields[name].flatten(1) for name in _STREAMS if fields.get(name) is not None}
    fields["clamp_min"], fields["clamp_max"] = call.mixing._bounds
    shape = sizes("tokens streams hidden mixes", *call.x.shape, 0 if call.phi is None else len(call.phi))
    return Launch(entry, call.mixing, **shape, **fields)


@describe.register
def _forward(call: Mhc, out: MhcOutputs) -> Launch:
    return _launch("hmc_mhc_forward", call, out)


@describe.register
def _backward(call: MhcBackward, out: MhcGradients) -> Launch:
    """The kernel reads each output's gradient where forward wrote the output."""
    given = {name: getattr(call, f"grad_{name}") for name in ("pre", "post", "comb", "out")}
    moved = dict.fromkeys(("mixed", *(f"grad_{name}" for name in given)))
    return _launch("hmc_mhc_backward", call, out, x_out=call.mixed, **given, **moved)
