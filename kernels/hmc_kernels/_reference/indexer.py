"""The lightning indexer and its KL loss, on flat queries [T, H, d]."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._keys import Keys, MainAttention
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.selection import Selection, chunks


def _scores(part: Selection, heads: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's ReLU [t, H, n], and their weighted sum [t, n] with -inf for what is not read."""
    by_head = part.scores(heads).relu_()
    return by_head, (weights.to(heads.dtype)[:, None] @ by_head)[:, 0].masked_fill_(~part.valid, -math.inf)


def _statistics(scores: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    largest = functional.pad(scores, (0, 1), value=-math.inf).amax(1)
    return largest, (scores - largest[:, None]).exp().masked_fill_(~valid, 0).sum(1)


@without_autocast
def indexer(
    q: Tensor,
    keys: Keys,
    weights: Tensor,
    picks: Tensor | None = None,
    scores: Tensor | None = None,
    largest: Tensor | None = None,
    mass: Tensor | None = None,
) -> None:
    for chunk in chunks(q, keys):
        part = Selection(keys, chunk)
        _, summed = _scores(part, widened(q[chunk]), weights[chunk])
        if largest is not None and mass is not None:
            largest[chunk], mass[chunk] = _statistics(summed, part.valid)
        if picks is None:
            continue
        # A visible key whose score is -inf still ranks above a hidden one.
        ranks = summed.clamp(min=torch.finfo(summed.dtype).min).masked_fill_(~part.valid, -math.inf)
        order = ranks.argsort(dim=1, descending=True, stable=True)[:, : picks.shape[1]]
        local = (part.rows - keys.spans[chunk, :1]).masked_fill_(~part.valid, -1)
        spare = (0, picks.shape[1] - order.shape[1])
        picks[chunk] = functional.pad(local.gather(1, order), spare, value=-1)
        if scores is not None:
            scores[chunk] = functional.pad(summed.gather(1, order), spare, value=-math.inf)


def _rebuild_target(part: Selection, main: MainAttention, chunk: slice) -> Tensor:
    heads, shift = widened(main.q[chunk]) * main.scale, main.log_sums[chunk, :, None]
    target = heads.new_zeros(part.valid.shape)
    for member in range(main.keys_per_entry):
        keys = part.take(main.keys, part.rows * main.keys_per_entry + member)
        target += (heads @ keys.mT).sub_(shift).exp_().sum(1)
    total = target.masked_fill_(~part.valid, 0).sum(1, keepdim=True)
    return target / total.masked_fill(total == 0, 1)


@without_autocast
def indexer_kl(
    q: Tensor,
    keys: Keys,
    weights: Tensor,
    target: Tensor | MainAttention,
    largest: Tensor | None,
    mass: Tensor | None,
    grad_q: Tensor,
    grad_keys: Tensor,
    grad_weights: Tensor,
    loss: Tensor,
    shares: Tensor | None,
) -> None:
    totals = widened(torch.zeros_like(grad_keys))
    loss.zero_()
    larger = q if isinstance(target, Tensor) else max(q, target.q, key=Tensor.numel)
    for chunk in chunks(larger, keys):
        part, heads = Selection(keys, chunk), widened(q[chunk])
        by_head, scores = _scores(part, heads, weights[chunk])
        if isinstance(target, Tensor):
            goal = target[chunk].to(heads.dtype).masked_fill(~part.valid, 0)
        else:
            goal = _rebuild_target(part, target, chunk)
        top, rest = (
            _statistics(scores, part.valid)
            if largest is None or mass is None
            else (largest[chunk], mass[chunk])
        )
        log_shares = scores - (top + rest.log())[:, None]
        share, total = log_shares.exp().masked_fill_(~part.valid, 0), goal.sum(1, keepdim=True)
        loss += (goal * ((goal / total).log() - log_shares)).masked_fill_(goal == 0, 0).sum()
        grad_scores = total * share - goal
        grad_weights[chunk] = (by_head @ grad_scores[..., None])[..., 0]
        grad_by_head = (grad_scores[:, None] * weights[chunk, :, None].to(heads.dtype)).masked_fill_(
            by_head == 0, 0
        )
        grad_q[chunk] = part.weigh(grad_by_head)
        part.add_to(totals, grad_by_head, heads)
        if shares is not None:
            shares[chunk] = share
    grad_keys.copy_(totals)
