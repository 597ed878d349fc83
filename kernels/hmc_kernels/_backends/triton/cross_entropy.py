"""Cross-entropy. It reads a row of logits once for its loss, and once more to write their gradient."""

import triton
import triton.language as tl

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.activation import capped
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._ops.head_loss import CrossEntropy, Scored


@triton.jit
def _scores(logits, rows, row_mask, first, width, scale, CAP: tl.constexpr, SIZE: tl.constexpr):
    """And their slope in the logits."""
    scores = read(logits, 0, None, rows, row_mask, first, width, None, SIZE, tl.float32) * scale
    if CAP is None:
        return scores, scale
    else:
        scores, slope = capped(scores, CAP)
        return scores, slope * scale


@triton.jit(do_not_specialize=["count"])
def _cross_entropy(
    losses, log_sums, grad_logits, logits, labels, weights, count, width, scale, smoothing, even,
    CAP: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """It writes `log_sums` with the losses, and reads them without."""
    rows, row_mask = span(tl.program_id(0).to(tl.int64) * ROWS, count, None, ROWS, 1)
    label = tl.load(labels + rows, row_mask, 0)[:, None]
    if losses is None:
        log_sum = numbers.widen(tl.load(log_sums + rows, row_mask, 0.0))
    else:
        largest = tl.full((ROWS,), float("-inf"), tl.float32)
        mass, target = (tl.full((ROWS,), 0, tl.float32),) * 2
        for first in range(0, width, SIZE):
            columns, mask = span(first, width, None, SIZE, 1)
            scores = _scores(logits, rows, row_mask, first, width, scale, CAP, SIZE)[0]
            if smoothing is None:
                target += tl.sum(tl.where(columns[None, :] == label, scores, 0.0), 1)
            else:
                target += tl.sum(tl.where(columns[None, :] == label, 1 - smoothing + even, even) * scores, 1)
            scores = tl.where(mask[None, :], scores, float("-inf"))
            larger = tl.maximum(largest, tl.max(scores, 1))
            shift = tl.where(larger == float("-inf"), 0.0, larger)
            mass = mass * tl.exp(largest - shift) + tl.sum(tl.exp(scores - shift[:, None]), 1)
            largest = larger
        log_sum = largest + tl.log(mass)
        tl.store(losses + rows, largest - target + tl.log(mass), row_mask)
        if log_sums is not None:
            tl.store(log_sums + rows, log_sum, row_mask)
    if grad_logits.data is not None:
        weight = 1.0 if weights is None else numbers.widen(tl.load(weights + rows, row_mask, 0.0))[:, None]
        for first in range(0, width, SIZE):
            columns, mask = span(first, width, None, SIZE, 1)
            scores, slope = _scores(logits, rows, row_mask, first, width, scale, CAP, SIZE)
            if smoothing is None:
                wanted = tl.where(columns[None, :] == label, 1.0, 0.0)
            else:
                wanted = tl.where(columns[None, :] == label, 1 - smoothing + even, even)
            grad = (tl.exp(scores - log_sum[:, None]) - wanted) * slope * weight
            write(grad_logits, 0, rows, row_mask, columns, mask, grad)


def cross_entropy(call: CrossEntropy, out: Scored) -> None:
    (count, width), scoring, device = call.logits.shape, call.scoring, call.logits.device
    log_sums = out.log_sums if call.log_sums is None else call.log_sums.contiguous()
    rows, size = (64, 512) if launch.properties(device).interpreted else (1, 8192)
    smoothing = float(scoring.label_smoothing)
    launch.launch(
        _cross_entropy,
        (triton.cdiv(count, rows),),
        *(out.losses, log_sums, describe(out.grad_logits), describe(call.logits), call.labels.contiguous()),
        *(None if call.weights is None else call.weights.contiguous(), count, width, float(scoring.scale)),
        *(smoothing or None, smoothing / scoring.vocabulary),
        **{"CAP": scoring.cap or None, "ROWS": rows, "SIZE": size, "num_warps": 16},
    )


KERNELS = {CrossEntropy.name: DeviceKernel(cross_entropy)}
