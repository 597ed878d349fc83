"""Sparse flash MLA, forward and backward, on flat queries [T, H, d]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hmc_kernels._keys import Keys
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.selection import Selection, chunks


def _finite(log_sums: Tensor) -> Tensor:
    """A query with no keys and no sink has -inf, which cannot be subtracted."""
    return log_sums.masked_fill(log_sums == -math.inf, 0)


@without_autocast
def mla(
    q: Tensor,
    original: Keys | None,
    compressed: Keys | None,
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    for chunk in chunks(q, original, compressed):
        heads = widened(q[chunk]) * scale
        parts = [Selection(keys, chunk) for keys in (original, compressed) if keys is not None]
        scores = [part.hide(part.scores(heads), -math.inf) for part in parts]
        total = log_sums[chunk].fill_(-math.inf) if sinks is None else log_sums[chunk].copy_(sinks)
        for by_head in scores:
            torch.logaddexp(total, by_head.logsumexp(2), out=total)
        result = torch.zeros_like(heads)
        for part, by_head in zip(parts, scores, strict=True):
            result += part.weigh(by_head.sub_(_finite(total)[..., None]).exp_())
        out[chunk] = result


@without_autocast
def mla_backward(
    q: Tensor,
    out: Tensor,
    grad: Tensor,
    grad_q: Tensor,
    log_sums: Tensor,
    parts: Sequence[Keys | None],
    sinks: Tensor | None,
    scale: float,
    grad_keys: Sequence[Tensor | None],
    shares: Sequence[Tensor | None],
    grad_sinks: Tensor,
) -> None:
    totals = [None if keys is None else widened(keys.rows.new_zeros(keys.rows.shape)) for keys in parts]
    grad_sinks.zero_()
    for chunk in chunks(q, *parts):
        heads, grads, shift = widened(q[chunk]) * scale, widened(grad[chunk]), _finite(log_sums[chunk])
        means, result = (grads * out[chunk]).sum(2), torch.zeros_like(heads)
        if sinks is not None:
            grad_sinks -= ((sinks - shift).exp() * means).sum(0)
        for keys, total, mean_shares in zip(parts, totals, shares, strict=True):
            if keys is None or total is None:
                continue
            part = Selection(keys, chunk)
            share = part.hide(part.scores(heads).sub_(shift[..., None]), -math.inf).exp_()
            grad_scores = part.scores(grads).sub_(means[..., None]).mul_(share)
            result += part.weigh(grad_scores)
            part.add_to(total, torch.cat((grad_scores, share), dim=1), torch.cat((heads, grads), dim=1))
            if mean_shares is not None:
                mean_shares[chunk] = share.mean(1)
        grad_q[chunk] = result * scale
    for target, total in zip(grad_keys, totals, strict=True):
        if target is not None and total is not None:
            target.copy_(total)
