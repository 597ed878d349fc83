"""The gate, forward and backward."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._options import Routing
from hmc_kernels._reference.common import check_ids, widened


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.score == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if routing.score == "sigmoid" else functional.softplus(logits).sqrt()


def _best(values: Tensor, count: int) -> Tensor:
    """A stable sort, because `topk` has no rule for ties."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def _limit_to_groups(choice: Tensor, routing: Routing) -> Tensor:
    grouped = choice.unflatten(1, (routing.groups, -1))  # [T, groups, size]
    ratings = grouped.topk(routing.group_top).values.sum(-1)
    dropped = torch.ones_like(ratings, dtype=torch.bool).scatter_(
        1, _best(ratings, routing._kept_groups), False
    )
    return grouped.masked_fill(dropped[..., None], routing.group_fill).flatten(1)


def route(
    logits: Tensor,
    bias: Tensor | None,
    vision_bias: Tensor | None,
    vision_mask: Tensor | None,
    hash_table: Tensor | None,
    token_ids: Tensor | None,
    dtype: torch.dtype,
    routing: Routing,
) -> tuple[Tensor, Tensor]:
    scores = _scores(widened(logits), routing)
    if hash_table is not None and token_ids is not None:
        check_ids("token id", token_ids, len(hash_table))
        indices = hash_table[token_ids].long()
        check_ids("hash_table's expert id", indices, logits.shape[1])
    else:
        if routing.round_scores:
            choice = logits if routing.select_on_logits else _scores(logits, routing)
        else:
            choice = widened(logits) if routing.select_on_logits else scores
        if vision_bias is not None and vision_mask is not None:
            bias = torch.where(vision_mask[:, None], vision_bias, 0 if bias is None else bias)
        if bias is not None:
            choice = choice + bias
        if routing._kept_groups < routing.groups:
            choice = _limit_to_groups(choice, routing)
        indices = _best(choice, routing.top_k)
    weights = scores.gather(1, indices)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.epsilon).clamp(min=routing.min_sum)
    return (weights * routing.scale).to(dtype), indices


def route_backward(grad: Tensor, logits: Tensor, indices: Tensor, routing: Routing) -> Tensor:
    z = widened(logits)
    scores = _scores(z, routing)
    grad = grad.to(z.dtype) * routing.scale
    if routing.normalize:
        picked = scores.gather(1, indices)
        total = picked.sum(-1, keepdim=True) + routing.epsilon
        divisor = total.clamp(min=routing.min_sum)
        # Dividing twice, because the divisor's square can underflow.
        shared = (grad * (picked / divisor)).sum(-1, keepdim=True).masked_fill(total < routing.min_sum, 0)
        grad = (grad - shared) / divisor
    grad = torch.zeros_like(scores, memory_format=torch.contiguous_format).scatter_add_(1, indices, grad)
    if routing.score == "softmax":
        grad = (grad - (grad * scores).sum(-1, keepdim=True)) * scores
    elif routing.score == "sigmoid":
        grad = grad * scores * (-z).sigmoid()
    else:  # where the score underflows to 0, autograd would give NaN
        grad = (grad * (z.sigmoid() / (2 * scores))).masked_fill(scores == 0, 0)
    return grad.to(logits.dtype).contiguous()
