"""An output head and its cross-entropy, a block of logits at a time.

Forward takes blocks of tokens, and finds x's gradient while it has their logits. A weight that trains gets
its gradient from blocks of the vocabulary, whose logits backward computes again: that costs no more than
summing a float32 gradient over the token blocks would, and needs no room for one.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._backends import check_backend, choose, select
from hmc_kernels._ops.checks import INTEGERS, check, check_rank
from hmc_kernels._ops.first_derivative import differentiable_once
from hmc_kernels._ops.operator import Operator, needs_gradient, require_kept
from hmc_kernels._options import Scoring
from hmc_kernels._packed import count_blocks

#: The most logits held at once on a CPU. Elsewhere there are eight times as many, to fill the device.
BLOCK_LOGITS = 1 << 24
_LEAST_ROWS = 128  # fewer would spend their time reading the weight


def head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scoring: Scoring,
    *,
    backend: str = "auto",
) -> Tensor:
    """x [T, H], weight [V, H], bias [V], labels [T] -> each token's loss [T], in at least float32.

    A token with the ignored label has a loss of 0, and its logits are never computed.
    """
    check_backend(backend)
    if not 0 <= scoring.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {scoring.label_smoothing}")
    check_rank("weight", weight, "V, H")
    scoring = replace(scoring, vocabulary=weight.shape[0])
    losses = _forward(x, weight, bias, labels, needs_gradient(x), backend, scoring)[0]
    return differentiable_once(losses, "head_loss")


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> None:
    check_rank("x", x, "T, H")
    check_rank("weight", weight, "V, H")
    check("weight", weight, "V, H", (max(1, len(weight)), max(1, x.shape[1])), x, (x.dtype, torch.float32))
    check("labels", labels, "T", x.shape[:1], x, INTEGERS)
    if bias is not None:
        check("bias", bias, "V", weight.shape[:1], x)


def _counted(labels: Tensor, vocabulary: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The tokens that have a loss, and their labels."""
    rows = (labels != scoring.ignore_index).nonzero()[:, 0]
    labels = labels[rows].long()
    if (wrong := (labels < 0) | (labels >= vocabulary)).any():
        raise IndexError(
            f"label {int(labels[wrong][0])} is out of range: labels run from 0 to {vocabulary - 1}, "
            f"and {scoring.ignore_index} is ignored"
        )
    return rows, labels


def _multiplier(backend: str, x: Tensor) -> ModuleType:
    """Whose matmul to use. Where torch's is as fast as ours, taking it is no fallback."""
    dense = choose(backend, x.device.type, x.dtype, "dense")
    return _reference if dense.reason else select(backend, x)


def _block(x: Tensor, count: int, other: int) -> int:
    """How many of `count` rows or columns of logits to take at a time. Blocks are of like size."""
    most = max(_LEAST_ROWS, BLOCK_LOGITS * (1 if x.is_cpu else 8) // max(1, other))
    return max(1, count_blocks(count, max(1, count_blocks(count, most))))


def _empty(x: Tensor, keep: bool) -> list[Tensor]:
    """The losses, the log of each softmax's sum, and with `keep`, each loss's gradient for its row of x."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [x.new_zeros(x.shape[0], dtype=dtype) for _ in range(2)] + [x.new_zeros(x.shape)] * keep


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, keep: bool, backend: str, scoring: Scoring
) -> list[Tensor]:
    _check(x, weight, bias, labels)
    kernels, multiplier, outputs = select(backend, x), _multiplier(backend, x), _empty(x, keep)
    rows, labels = _counted(labels, len(weight), scoring)
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    step = _block(x, len(rows), len(weight))
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        inputs, (losses, log_sums) = x[block], outputs[0].new_empty(2, len(block))
        with torch.autocast(x.device.type, enabled=False):
            logits = multiplier.linear(inputs, weight, bias)
            ones = torch.ones_like(losses) if keep else None
            kernels.cross_entropy(logits, labels[start : start + step], log_sums, losses, ones, scoring)
            if keep:
                multiplier.linear_backward(logits, inputs, weight, inputs, None)
        for output, part in zip(outputs, (losses, log_sums, inputs), strict=False):
            output[block] = part
        del logits
    return outputs


def _run_backward(
    grad: Tensor,
    log_sums: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    backend: str,
    scoring: Scoring,
) -> list[Tensor]:
    _check(x, weight, bias, labels)
    kernels, multiplier = select(backend, x), _multiplier(backend, x)
    rows, labels = _counted(labels, len(weight), scoring)
    x, grad, log_sums = x[rows], grad[rows], log_sums[rows]
    grads = [kernels.new_empty(t, t.shape) for t in (weight, bias) if t is not None]
    step = _block(x, len(weight), len(rows))
    for start in range(0, len(weight), step):
        block = slice(start, start + step)
        matrix = weight[block].to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            logits = multiplier.linear(x, matrix, None if bias is None else bias[block].to(x.dtype))
            kernels.cross_entropy(logits, labels - start, log_sums, None, grad, scoring)
            multiplier.linear_backward(logits, x, matrix, None, grads[0][block])
        if bias is not None:
            grads[1][block] = logits.sum(0, dtype=log_sums.dtype)
        del logits
    return grads


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> None:
    x, weight, bias, labels, _, *ctx.settings = args
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    ctx.kept = len(outputs[2:])
    ctx.trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    ctx.save_for_backward(*outputs[2:], *((outputs[1], x, weight, bias) if ctx.trains else ()), labels)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    grad, saved = grads[0], ctx.saved_tensors
    if grad is None:
        return ()
    if ctx.needs_input_grad[0]:
        require_kept(saved[: ctx.kept], "head_loss")
    # A mean over no labels sends an infinite gradient to the ignored ones.
    grad = grad.masked_fill(saved[-1] == ctx.settings[-1].ignore_index, 0)
    grad_x = (grad[:, None] * saved[0]).to(saved[0].dtype) if ctx.needs_input_grad[0] else None
    return grad_x, *(_backward(grad, *saved[-5:], *ctx.settings) if ctx.trains else ())


_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor labels"
_forward = Operator(
    "head_loss",
    f"{_OPERANDS}, bool keep, str backend",
    Scoring,
    "Tensor[]",
    _run,
    lambda x, weight, bias, labels, keep, *_: _empty(x, keep),
)
_backward = Operator(
    "head_loss_backward",
    f"Tensor grad, Tensor log_sums, {_OPERANDS}, str backend",
    Scoring,
    "Tensor[]",
    _run_backward,
    lambda grad, log_sums, x, weight, bias, *_: [
        t.new_empty(t.shape) for t in (weight, bias) if t is not None
    ],
)
_forward.register_autograd(_save, _differentiate)
