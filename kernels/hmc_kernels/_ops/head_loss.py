"""An output head and its cross-entropy, a block of logits at a time.

Forward takes blocks of tokens, and finds x's gradient while it has their logits. A weight that trains gets
its gradient from blocks of the vocabulary, whose logits backward computes again: that costs no more than
summing a float32 gradient over the token blocks would, and needs no room for one.
"""

from dataclasses import replace
from typing import Annotated, Self, TypeVar

import torch
from torch import Tensor

from hmc_kernels._core.checks import INTEGERS, check, check_rank, check_weight
from hmc_kernels._core.dispatch import choose_for, run_kernel, select
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.first_derivative import differentiable_once
from hmc_kernels._core.kernel import Kernel, Matmul, Out
from hmc_kernels._core.operator import Needs, Operator, require_saved
from hmc_kernels._core.quantized import Weight, count_blocks
from hmc_kernels._core.records import Masked, NoGrad, Record, Stored, Tokens, tensors_in
from hmc_kernels._core.strides import EMPTY, Allocator
from hmc_kernels._ops.linear import Linear, LinearBackward, LinearGradients, Projected, QuantizedLinear
from hmc_kernels._options import Scoring
from hmc_kernels._reference.common import widened

#: The most logits held at once on a CPU. Elsewhere there are eight times as many, to fill the device.
BLOCK_LOGITS = 1 << 24
R = TypeVar("R", bound=Record)
_LEAST_ROWS = 128  # fewer would spend their time reading the weight


def head_loss(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    labels: Tensor,
    scoring: Scoring,
    *,
    int8_activations: bool = False,
    backend: str = "auto",
) -> Tensor:
    """x [T, H], weight [V, H], bias [V], labels [T] -> each token's loss [T], in at least float32.

    A token with the ignored label has a loss of 0, and its logits are never computed.
    """
    if not 0 <= scoring.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {scoring.label_smoothing}")
    if isinstance(weight, Tensor):
        check_rank("weight", weight, "V, H")
    scoring = replace(scoring, vocabulary=weight.shape[0])
    call = HeadLoss(
        x=x, weight=weight, bias=bias, labels=labels, scoring=scoring, int8_activations=int8_activations
    )
    out = call.apply(backend)
    return differentiable_once(out.losses, "head_loss")


class Scored(Record):
    losses: Tokens[Tensor | None] = None
    log_sums: Tokens[Masked[Tensor | None]] = None
    grad_logits: Annotated[Tokens[Masked[Tensor | None]], Stored("logits")] = None  # it may be the logits


class CrossEntropy(Kernel[Scored]):
    """Finds `losses` and their `log_sums`. With `weights`, it finds the gradient of their weighted sum.

    Given `log_sums`, it finds no losses. The logits may then be a block of columns, and a label may lie
    outside it.
    """

    name = "cross_entropy"
    both_passes = True

    logits: Tokens[Masked[Tensor]]
    labels: Tokens[Tensor]
    log_sums: Tokens[Masked[Tensor | None]] = None
    weights: Tokens[Tensor | None] = None
    scoring: Scoring

    def reference(self, out: Scored) -> None:
        scale, cap, smoothing = self.scoring.scale, self.scoring.cap, self.scoring.label_smoothing
        scores, log_sums = widened(self.logits) * scale, self.log_sums
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        places = self.labels.clamp(0, scores.shape[1] - 1)[:, None]
        if log_sums is None:
            log_sums = torch.logsumexp(scores, 1, out=out.log_sums)
            losses = torch.sub(log_sums, scores.gather(1, places)[:, 0], out=out.losses)
            if smoothing:
                losses.lerp_(log_sums - scores.mean(1), smoothing)
        if self.weights is not None:
            grad = (scores - log_sums[:, None]).exp_()
            grad.scatter_add_(1, places, (places == self.labels[:, None]).to(grad.dtype) * (smoothing - 1))
            if smoothing:
                grad -= smoothing / self.scoring.vocabulary
            if cap:
                grad *= scores.div_(cap).square_().neg_().add_(1)
            torch.mul(grad, self.weights[:, None] * scale, out=out.grad_logits)

    def sample(self, out: Scored, draw: Draw) -> tuple[Self, Scored]:
        labels = draw.integers(self.labels, self.logits.shape[1], TOKENS)
        return draw.record(self, labels=labels), draw.record(out)


class Losses(Record):
    losses: Tensor
    log_sums: NoGrad[Tensor]
    grad_x: NoGrad[Tensor | None]  # of each loss, for its own row


class HeadCall(Operator[Out]):
    x: Tensor
    weight: Weight
    bias: Tensor | None
    labels: Tensor
    scoring: Scoring
    int8_activations: bool = False

    def check(self) -> None:
        x, weight = check_rank("x", self.x, "T, H"), self.weight
        shape = max(1, weight.shape[0]), max(1, x.shape[1])
        check_weight("weight", weight, "V, H", shape, x, (x.dtype, torch.float32))
        check("labels", self.labels, "T", x.shape[:1], x, INTEGERS)
        if self.bias is not None:
            check("bias", self.bias, "V", weight.shape[:1], x)

    def _counted(self) -> tuple[Tensor, Tensor]:
        """The tokens that have a loss, and their labels."""
        rows = (self.labels != self.scoring.ignore_index).nonzero()[:, 0]
        labels, vocabulary = self.labels[rows].long(), self.weight.shape[0]
        if (wrong := (labels < 0) | (labels >= vocabulary)).any():
            raise IndexError(
                f"label {int(labels[wrong][0])} is out of range: labels run from 0 to {vocabulary - 1}, "
                f"and {self.scoring.ignore_index} is ignored"
            )
        return rows, labels

    def _blocks(self, count: int, other: int) -> list[slice]:
        """`count` rows or columns of logits, in blocks of like size."""
        most = max(_LEAST_ROWS, BLOCK_LOGITS * (1 if self.x.is_cpu else 8) // max(1, other))
        step = max(1, count_blocks(count, max(1, count_blocks(count, most))))
        return [slice(start, start + step) for start in range(0, count, step)]

    def _multiply(self, call: Kernel[R], out: R, backend: str) -> None:
        """Where torch's matmul is as fast as ours, taking it is no fallback."""
        matmul: Matmul | None = "dense" if isinstance(self.weight, Tensor) else None
        with torch.autocast(self.x.device.type, enabled=False):
            run_kernel(call, out, choose_for(backend, self.x, matmul).name)

    def _readable(self, weight: Weight) -> Weight:
        return weight.to(self.x.dtype) if isinstance(weight, Tensor) else weight

    def _logits(self, x: Tensor, weight: Weight, bias: Tensor | None, backend: str) -> Tensor:
        call: Linear | QuantizedLinear
        if isinstance(weight, Tensor):
            call = Linear(x=x, weight=weight, bias=None if bias is None else bias.to(x.dtype))
        else:
            call = QuantizedLinear(x=x, weight=weight, bias=bias, int8_activations=self.int8_activations)
        self._multiply(call, out := call.outputs(EMPTY, ()), backend)
        return out.y

    def _replace_by_gradient(self, x: Tensor, weight: Weight, grad_logits: Tensor, backend: str) -> None:
        if isinstance(weight, Tensor):
            self._multiply(
                LinearBackward(x=x, weight=weight, grad_y=grad_logits), LinearGradients(grad_x=x), backend
            )
        else:
            self._multiply(QuantizedLinear(x=grad_logits, weight=weight.mT), Projected(y=x), backend)


class HeadLoss(HeadCall[Losses]):
    name = "head_loss"

    def outputs(self, empty: Allocator, needs: Needs) -> Losses:
        x, tokens = self.x, self.x.shape[0]
        return Losses(
            losses=empty.wide(x, tokens),
            log_sums=empty.wide(x, tokens),
            grad_x=empty(x) if "x" in needs else None,
        )

    def run(self, out: Losses, backend: str) -> None:
        (rows, labels), weight = self._counted(), self._readable(self.weight)
        for output in tensors_in(out):
            output.zero_()
        for block in self._blocks(len(rows), weight.shape[0]):
            x = self.x[rows[block]]
            losses, log_sums = out.losses.new_empty(2, len(x))
            logits = self._logits(x, weight, self.bias, backend)
            ones = None if out.grad_x is None else torch.ones_like(losses)
            call = CrossEntropy(logits=logits, labels=labels[block], weights=ones, scoring=self.scoring)
            scored = Scored(losses=losses, log_sums=log_sums, grad_logits=None if ones is None else logits)
            run_kernel(call, scored, select(backend, x))
            out.losses[rows[block]], out.log_sums[rows[block]] = losses, log_sums
            if out.grad_x is not None:
                self._replace_by_gradient(x, weight, logits, backend)
                out.grad_x[rows[block]] = x
            del logits, call, scored

    def save_for_backward(self, out: Losses, needs: Needs) -> object:
        return self.labels, out.grad_x, (self, out.log_sums) if "weight" in needs or "bias" in needs else None

    def backward(self, out: Losses, grad: Losses, needs: Needs, backend: str) -> LinearGradients:
        # A mean over no labels sends an infinite gradient to the ignored ones.
        weights = grad.losses.masked_fill(self.labels == self.scoring.ignore_index, 0)
        grads = LinearGradients()
        if "weight" in needs or "bias" in needs:
            grads = HeadLossBackward(**vars(self), log_sums=out.log_sums, grad_losses=weights).apply(backend)
        if "x" in needs:
            grads.grad_x = (weights[:, None] * require_saved(out.grad_x, self.name)).to(self.x.dtype)
        return grads


class HeadLossBackward(HeadCall[LinearGradients]):
    name = "head_loss_backward"

    log_sums: Tensor
    grad_losses: Tensor

    def outputs(self, empty: Allocator, needs: Needs) -> LinearGradients:
        return LinearGradients(
            grad_weight=empty(self.weight) if isinstance(self.weight, Tensor) else None,
            grad_bias=None if self.bias is None else empty(self.bias),
        )

    def run(self, out: LinearGradients, backend: str) -> None:
        rows, labels = self._counted()
        x, weights, log_sums = self.x[rows], self.grad_losses[rows], self.log_sums[rows]
        by_row = isinstance(self.weight, Tensor) or self.weight.block[0] == 1
        for block in self._blocks(self.weight.shape[0], len(rows)) if by_row else [slice(0, None)]:
            weight = self._readable(self.weight[block])
            logits = self._logits(x, weight, None if self.bias is None else self.bias[block], backend)
            call = CrossEntropy(
                logits=logits,
                labels=labels - block.start,
                log_sums=log_sums,
                weights=weights,
                scoring=self.scoring,
            )
            run_kernel(call, Scored(grad_logits=logits), select(backend, x))
            if out.grad_weight is not None and isinstance(weight, Tensor):
                grads = LinearGradients(grad_weight=out.grad_weight[block])
                self._multiply(LinearBackward(x=x, weight=weight, grad_y=logits), grads, backend)
            if out.grad_bias is not None:
                out.grad_bias[block] = logits.sum(0, dtype=log_sums.dtype)
            del logits, call
