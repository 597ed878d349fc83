"""Dense attention, forward and backward. It holds all the scores, so patched models use torch's own."""

import torch
from torch import Tensor

from hmc_kernels._reference.common import widened


def _for_each_query_head(q: Tensor, x: Tensor) -> Tensor:
    return widened(x).repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = widened(q) @ _for_each_query_head(q, k).mT * scale
    if causal:
        scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores if mask is None else scores.masked_fill_(~mask[:, None], -torch.inf)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    scores = _scores(q, k, mask, causal, scale)
    sums = scores.logsumexp(-1)
    log_sums.copy_(sums.masked_fill(sums == -torch.inf, 0))
    out.copy_((scores - log_sums[..., None]).exp() @ _for_each_query_head(q, v))


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    out: Tensor,
    log_sums: Tensor,
    grad: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    shares, grad = (_scores(q, k, mask, causal, scale) - log_sums[..., None]).exp(), widened(grad)
    grad_scores = scale * shares * (grad @ _for_each_query_head(q, v).mT - (grad * out).sum(-1, keepdim=True))
    grad_q.copy_(grad_scores @ _for_each_query_head(q, k))
    grad_k.copy_((grad_scores.mT @ widened(q)).unflatten(1, (k.shape[1], -1)).sum(2))
    grad_v.copy_((shares.mT @ grad).unflatten(1, (k.shape[1], -1)).sum(2))
