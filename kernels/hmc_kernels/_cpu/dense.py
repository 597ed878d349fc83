"""Launches the kernels of the dense operators."""

import math
from typing import Any

from torch import Tensor

from hmc_kernels._cpu.abi import (
    DTYPES,
    CrossEntropyArgs,
    LinearArgs,
    Operands,
    PairRotaryArgs,
    RmsNormArgs,
    RotaryArgs,
)
from hmc_kernels._cpu.library import launch
from hmc_kernels._options import Norm, Scoring


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    operands, leading = Operands(), x.shape[:-1]
    y = x.new_empty((*leading, weight.shape[0]))
    views = (operands.rows(x), operands.view(weight, either_axis=True), operands.view(bias), operands.rows(y))
    launch("hmc_linear_forward", LinearArgs(math.prod(leading), *weight.shape, *views))
    return y


def linear_backward(
    grad: Tensor, x: Tensor, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    operands = Operands()
    args = LinearArgs(math.prod(x.shape[:-1]), *weight.shape, y=operands.rows(grad))
    args.x.dtype, args.weight = DTYPES[x.dtype], operands.view(weight, either_axis=True)
    if grad_x is not None:
        args.grad_x = operands.rows(grad_x)
    if grad_weight is not None:
        args.x, args.grad_weight = operands.rows(x), operands.view(grad_weight)
    launch("hmc_linear_backward", args)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    log_sums: Tensor,
    losses: Tensor | None,
    weights: Tensor | None,
    scoring: Scoring,
) -> None:
    operands = Operands()
    arrays = (operands.array(labels), *map(operands.floats, (log_sums, losses, weights)))
    numbers = (scoring.vocabulary, scoring.scale, scoring.cap or 0, scoring.label_smoothing)
    args = CrossEntropyArgs(*logits.shape, *numbers, operands.view(logits), *arrays)
    launch("hmc_cross_entropy", args)


def _norm_args(operands: Operands, x: Tensor, weight: Tensor, y: Tensor, norm: Norm) -> Any:
    sizes = (math.prod(x.shape[:-1]), x.shape[-1])
    switches = (norm.epsilon, norm.weight_offset, norm.round_before_weight)
    return RmsNormArgs(*sizes, *switches, operands.rows(x), operands.view(weight), operands.rows(y))


def rms_norm(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    operands, y = Operands(), x.new_empty(x.shape, dtype=norm._output_dtype(x, weight))
    launch("hmc_rms_norm_forward", _norm_args(operands, x, weight, y, norm))
    return y


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    operands, grad_x, grad_weight = Operands(), x.new_empty(x.shape), weight.new_empty(weight.shape)
    args = _norm_args(operands, x, weight, grad, norm)
    args.grad_x, args.grad_weight = operands.rows(grad_x), operands.view(grad_weight)
    launch("hmc_rms_norm_backward", args)
    return grad_x, grad_weight


def _tables(operands: Operands, cos: Tensor, sin: Tensor) -> tuple[Any, Any]:
    """One pair of tables may serve the whole batch."""
    tables = operands.view(cos), operands.view(sin)
    if len(cos) == 1:
        tables[0].batch_stride = tables[1].batch_stride = 0
    return tables


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool, q_out: Tensor, k_out: Tensor
) -> None:
    operands = Operands()
    tables = _tables(operands, cos, sin)
    heads = [operands.heads(tensor) for tensor in (q, k, q_out, k_out)]
    launch("hmc_rotary", RotaryArgs(*q.shape, k.shape[1], cos.shape[2], transposed, *tables, *heads))


def pair_rotary(
    x: Tensor | None,
    grad: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    inverse: bool,
    epsilon: float | None,
    out: Tensor,
) -> None:
    operands = Operands()
    tables = _tables(operands, cos, sin)
    heads = [
        operands.view(t if t is None else t.flatten(0, 1))
        for t in ((x, out) if grad is None else (x, grad, out))
    ]
    switches = (inverse, epsilon is not None, epsilon or 0.0)
    launch("hmc_pair_rotary", PairRotaryArgs(*out.shape, cos.shape[2], *switches, *tables, *heads))
