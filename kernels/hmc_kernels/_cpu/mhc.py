"""Launches the hyper-connection kernels."""

from typing import Any

from torch import Tensor

from hmc_kernels._cpu.abi import MhcArgs, Operands
from hmc_kernels._cpu.library import launch
from hmc_kernels._options import Mixing
from hmc_kernels._streams import Inputs, Outputs


def _rows(operands: Operands, tensor: Tensor | None) -> Any:
    return operands.view(tensor if tensor is None else tensor.flatten(1))


def _args(operands: Operands, inputs: Inputs, mixing: Mixing, outputs: Outputs) -> Any:
    return MhcArgs(
        *inputs.x.shape,
        0 if inputs.phi is None else len(inputs.phi),
        mixing.iterations,
        mixing.epsilon,
        mixing.norm_epsilon,
        *mixing._bounds,
        mixing.post_scale,
        mixing.post_epsilon,
        mixing.round_before_gain,
        _rows(operands, inputs.x),
        _rows(operands, inputs.y),
        *map(operands.floats, inputs[2:]),
        _rows(operands, outputs.x_out),
        operands.floats(outputs.cache),
        _rows(operands, outputs.out),
        *map(operands.floats, outputs[1:4]),
    )


def mhc(x: Tensor, inputs: Inputs, mixing: Mixing, outputs: Outputs) -> None:
    operands = Operands()
    launch("hmc_mhc_forward", _args(operands, inputs, mixing, outputs))


def mhc_backward(
    mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> None:
    operands = Operands()
    args = _args(operands, inputs, mixing, given._replace(x_out=mixed, cache=cache))
    args.grad_x_out, args.grad_x, args.grad_y = (_rows(operands, t) for t in (given.x_out, grads.x, grads.y))
    for name in Inputs._fields[2:]:
        setattr(args, f"grad_{name}", operands.floats(getattr(grads, name)))
    launch("hmc_mhc_backward", args)
