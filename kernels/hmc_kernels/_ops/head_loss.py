"""An output head and its cross-entropy, a block of logits at a time.

Forward takes blocks of tokens, and finds x's gradient while it has their logits. On an accelerator it also
finds the weight's, if the losses are summed: three products in all. Otherwise a weight that trains gets its
gradient from blocks of the vocabulary, whose logits backward computes again. On a CPU that costs no more than
summing a float32 gradient over the token blocks would, and needs no room for one.
"""

from dataclasses import replace
from typing import Annotated, Self, TypeVar

import torch
from torch import Tensor

from hmc_kernels._core import dispatch
from hmc_kernels._core.checks import INTEGERS, check, check_rank, check_weight
from hmc_kernels._core.deferred import refuse_later
from hmc_kernels._core.dispatch import BACKENDS, choose_for, run_kernel, select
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

#: The most logits held at once on a CPU. Elsewhere there are 8 times as many, to fill the device, and 32
#: times where each block reads and writes the weight's whole gradient.
BLOCK_LOGITS = 1 << 24
#: Each block rounds the weight's gradient to x's dtype. After this many, it is added to one in float32.
_MOST_ROUNDINGS = 8
R = TypeVar("R", bound=Record)
_LEAST_ROWS = 128  # fewer would spend their time reading the weight


def head_loss(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    labels: Tensor,
    scoring: Scoring,
    *,
    summed: bool = False,
    int8_activations: bool = False,
    backend: str = "auto",
) -> Tensor:
    """x [T, H], weight [V, H], bias [V], labels [T] -> each token's loss [T], or their sum.

    It is in at least float32. A token with the ignored label has a loss of 0, and a CPU skips its logits.
    """
    if not 0 <= scoring.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {scoring.label_smoothing}")
    if isinstance(weight, Tensor):
        check_rank("weight", weight, "V, H")
    scoring = replace(scoring, vocabulary=weight.shape[0])
    call = HeadLoss(
        x=x,
        weight=weight,
        bias=bias,
        labels=labels,
        scoring=scoring,
        summed=summed,
        int8_activations=int8_activations,
    )
    out = call.apply(backend)
    return differentiable_once(out.losses, "head_loss")


class Scored(Record):
    losses: Tokens[Tensor | None] = None
    log_sums: Tokens[Masked[Tensor | None]] = None
    grad_logits: Annotated[Tokens[Masked[Tensor | None]], Stored("logits")] = None  # it may be the logits


class CrossEntropy(Kernel[Scored]):
    """Finds `losses`, their `log_sums`, and the gradient of their sum under `weights`, which default to 1.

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
        if out.grad_logits is not None:
            grad = (scores - log_sums[:, None]).exp_()
            grad.scatter_add_(1, places, (places == self.labels[:, None]).to(grad.dtype) * (smoothing - 1))
            if smoothing:
                grad -= smoothing / self.scoring.vocabulary
            if cap:
                grad *= scores.div_(cap).square_().neg_().add_(1)
            torch.mul(
                grad, scale if self.weights is None else self.weights[:, None] * scale, out=out.grad_logits
            )

    def sample(self, out: Scored, draw: Draw) -> tuple[Self, Scored]:
        labels = draw.integers(self.labels, self.logits.shape[1], TOKENS)
        return draw.record(self, labels=labels), draw.record(out)


class Losses(Record):
    losses: Tensor
    log_sums: NoGrad[Tensor | None]  # if backward computes the logits again
    grad_x: NoGrad[Tensor | None]  # of each loss, for its own row
    grad_weight: NoGrad[Tensor | None]  # of their sum


class HeadCall(Operator[Out]):
    x: Tensor
    weight: Weight
    bias: Tensor | None
    labels: Tensor
    scoring: Scoring
    summed: bool = False
    int8_activations: bool = False

    def check(self) -> None:
        x, weight = check_rank("x", self.x, "T, H"), self.weight
        shape = max(1, weight.shape[0]), max(1, x.shape[1])
        check_weight("weight", weight, "V, H", shape, x, (x.dtype, torch.float32))
        check("labels", self.labels, "T", x.shape[:1], x, INTEGERS)
        if self.bias is not None:
            check("bias", self.bias, "V", weight.shape[:1], x)

    def _is_on_host(self) -> bool:
        return dispatch.served_by(self.x) == "cpu"

    def _ignored(self) -> Tensor:
        return self.labels == self.scoring.ignore_index

    def _counted(self) -> tuple[Tensor, Tensor]:
        """The tokens whose logits are computed, and their labels.

        On an accelerator that is all of them, since the host would have to wait to learn which are ignored.
        """
        labels, last, ignored = self.labels.long(), self.weight.shape[0] - 1, self._ignored()
        wrong = ((labels < 0) | (labels > last)) & ~ignored
        fault = f"is out of range: labels run from 0 to {last}, and {self.scoring.ignore_index} is ignored"
        if not labels.is_cpu:
            refuse_later(wrong, f"a label {fault}")
        elif wrong.any():
            raise IndexError(f"label {int(labels[wrong][0])} {fault}")
        if not self._is_on_host():
            return torch.arange(len(labels), device=labels.device), labels.clamp(0, last)
        rows = (~ignored).nonzero()[:, 0]
        return rows, labels[rows]

    def _inputs(self, rows: Tensor) -> Tensor:
        """A copy. An ignored token's is zero, and so adds nothing to the weight's gradient."""
        return (
            self.x[rows] if self._is_on_host() else self.x[rows].masked_fill_(self._ignored()[rows, None], 0)
        )

    def _blocks(self, count: int, other: int, accumulates: bool = False) -> list[slice]:
        """`count` rows or columns of logits, in blocks of like size."""
        logits = BLOCK_LOGITS * (1 if self._is_on_host() else 32 if accumulates else 8)
        most = max(_LEAST_ROWS, logits // max(1, other))
        step = max(1, count_blocks(count, max(1, count_blocks(count, most))))
        step = step if self._is_on_host() else 16 * count_blocks(step, 16)  # as tensor cores want them
        return [slice(start, start + step) for start in range(0, count, step)]

    def _multiply(self, call: Kernel[R], out: R, backend: str) -> None:
        """Where torch's matmul is as fast as ours, taking it is no fallback."""
        matmul: Matmul | None = "dense" if isinstance(self.weight, Tensor) else None
        name = choose_for(backend, self.x, matmul).name
        name = "reference" if matmul and not BACKENDS[name].has_kernel(call.name) else name
        with torch.autocast(self.x.device.type, enabled=False):
            run_kernel(call, out, name)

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


class _WeightGradient:
    """Sums the products of blocks of tokens into `out`."""

    def __init__(self, out: Tensor, dtype: torch.dtype) -> None:
        self._out, self._terms = out, 0
        self._recent = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
        self._earlier: Tensor | None = None

    def add(self, grad_logits: Tensor, x: Tensor) -> None:
        if self._terms == _MOST_ROUNDINGS and self._recent.element_size() == 2:
            self._earlier = (
                self._recent.float() if self._earlier is None else self._earlier.add_(self._recent)
            )
            self._terms = 0
        torch.addmm(self._recent, grad_logits.T, x, beta=min(self._terms, 1), out=self._recent)
        self._terms += 1

    def finish(self) -> None:
        if not self._terms:
            self._out.zero_()
        elif self._earlier is not None:
            torch.add(self._earlier, self._recent, out=self._out)
        elif self._recent is not self._out:
            self._out.copy_(self._recent)


class HeadLoss(HeadCall[Losses]):
    name = "head_loss"

    def outputs(self, empty: Allocator, needs: Needs) -> Losses:
        x, tokens, weight = self.x, self.x.shape[0], self.weight
        # In float16 the sum could overflow before the mean's factor reaches it.
        accumulates = self.summed and not self._is_on_host() and x.dtype != torch.float16
        accumulates = accumulates and "weight" in needs and "bias" not in needs
        recomputes = not accumulates and ("weight" in needs or "bias" in needs)
        return Losses(
            losses=empty.wide(x) if self.summed else empty.wide(x, tokens),
            log_sums=empty.wide(x, tokens) if recomputes else None,
            grad_x=empty(x) if "x" in needs else None,
            grad_weight=empty(weight) if accumulates and isinstance(weight, Tensor) else None,
        )

    def run(self, out: Losses, backend: str) -> None:
        (rows, labels), weight = self._counted(), self._readable(self.weight)
        losses = out.losses.new_empty(len(self.x)) if self.summed else out.losses
        total = None if out.grad_weight is None else _WeightGradient(out.grad_weight, self.x.dtype)
        for output in tensors_in((out.log_sums, out.grad_x)) if len(rows) < len(self.x) else ():
            output.zero_()
        for block in self._blocks(len(rows), weight.shape[0], total is not None):
            x = self._inputs(rows[block])
            logits = self._logits(x, weight, self.bias, backend)
            scored = Scored(
                losses=losses.new_empty(len(x)),
                log_sums=None if out.log_sums is None else losses.new_empty(len(x)),
                grad_logits=None if out.grad_x is None and total is None else logits,
            )
            call = CrossEntropy(logits=logits, labels=labels[block], scoring=self.scoring)
            run_kernel(call, scored, select(backend, x))
            for whole, part in ((losses, scored.losses), (out.log_sums, scored.log_sums)):
                if whole is not None and part is not None:
                    whole[rows[block]] = part
            if total is not None:
                total.add(logits, x)
            if out.grad_x is not None:
                self._replace_by_gradient(x, weight, logits, backend)
                out.grad_x[rows[block]] = x
            del logits, call, scored
        if total is not None:
            total.finish()
        losses.masked_fill_(self._ignored(), 0)
        if self.summed:
            torch.sum(losses, 0, out=out.losses)

    def save_for_backward(self, out: Losses, needs: Needs) -> object:
        return (
            self.labels,
            out.grad_x,
            out.grad_weight,
            None if out.log_sums is None else (self, out.log_sums),
        )

    def backward(self, out: Losses, grad: Losses, needs: Needs, backend: str) -> LinearGradients:
        # A mean over no labels sends an infinite gradient to the ignored ones.
        weights, grads = torch.where(self._ignored(), 0, grad.losses), LinearGradients()
        if out.grad_weight is not None:
            factor = torch.where(self._ignored().all(), 0, grad.losses)
            grads.grad_weight = _scaled(out.grad_weight, factor.expand(1, 1))
        elif "weight" in needs or "bias" in needs:
            log_sums = require_saved(out.log_sums, self.name)
            grads = HeadLossBackward(**vars(self), log_sums=log_sums, grad_losses=weights).apply(backend)
        if "x" in needs:
            grads.grad_x = _scaled(require_saved(out.grad_x, self.name), weights[:, None])
        return grads


def _scaled(grad: Tensor, factor: Tensor) -> Tensor:
    """Rounded once, and with no wider copy unless autograd or a compiler has to follow it."""
    if factor.requires_grad or torch.compiler.is_compiling():
        return (grad * factor).to(grad.dtype)
    return torch.mul(grad, factor, out=torch.empty_like(grad))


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
        x, weights, log_sums = self._inputs(rows), self.grad_losses[rows], self.log_sums[rows]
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
