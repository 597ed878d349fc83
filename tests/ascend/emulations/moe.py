"""Gating, token permutation and SwiGLU."""

import torch
import torch.nn.functional as F

from .common import CHIPS, FLOATS, absent, check, chip, garbage, one_of, require, top_k, within
from .dispatch import emulates

_IDS = (torch.int32, torch.int64)
_MOST_SLOTS = 16777215


def _select(choice, k, k_group, group_count, group_select_mode):
    groups = choice.unflatten(1, (group_count, -1))
    ratings = groups.topk(1 + group_select_mode).values.sum(-1)
    kept = torch.zeros_like(ratings, dtype=torch.bool).scatter_(1, top_k(ratings, k_group), True)
    return top_k(groups.where(kept[..., None], -torch.inf).flatten(1), k)


@emulates(*CHIPS)
def npu_moe_gating_top_k(
    x,
    k,
    bias,
    input_ids,
    tid2eid,
    k_group,
    group_count,
    group_select_mode,
    renorm,
    norm_type,
    out_flag,
    routed_scaling_factor,
    eps,
):
    check("x", x, FLOATS, (None, None))
    tokens, experts = x.shape
    require(1 <= k_group <= group_count, "k_group must be from 1 to group_count")
    size, remainder = divmod(experts, group_count)
    require(not remainder and size > 2, "the groups must be equal, with more than 2 experts each")
    require(group_count * -(-size // 32) * 32 <= 2048, "at most 2048 experts, with groups padded to 32")
    require(1 <= k <= k_group * size, f"k must be from 1 to {k_group * size}")
    one_of("group_select_mode", group_select_mode, 0, 1)
    one_of("renorm", renorm, 0)
    one_of("norm_type", norm_type, 0, 1)
    if bias is not None:
        check("bias", bias, x.dtype, (experts,))
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    if input_ids is None and tid2eid is None:
        ids = _select(scores if bias is None else scores + bias, k, k_group, group_count, group_select_mode)
    else:
        check("input_ids", input_ids, _IDS, (tokens,))
        check("tid2eid", tid2eid, _IDS, (None, k))
        within("input_ids", input_ids, 0, len(tid2eid))
        ids = tid2eid[input_ids].long()
        within("tid2eid", ids, 0, experts)
    weights = scores.gather(1, ids).double()
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (routed_scaling_factor * weights).to(x.dtype), ids.int(), scores if out_flag else garbage(x.shape)


@emulates(*CHIPS, meta=lambda x_norm, grad_y, ids, **_: grad_y.new_empty(x_norm.shape))
def npu_moe_gating_top_k_backward(x_norm, grad_y, expertIdx, renorm, norm_type, routed_scaling_factor, eps):
    check("x_norm", x_norm, torch.float32, (None, None))
    check("grad_y", grad_y, FLOATS, (len(x_norm), None), contiguous=True)
    check("expertIdx", expertIdx, torch.int32, grad_y.shape, contiguous=True)
    experts = x_norm.shape[1]
    require(2 <= experts <= 2048 and grad_y.shape[1] <= experts, "2 to 2048 experts, and at least k")
    within("expertIdx", expertIdx, 0, experts)
    one_of("renorm", renorm, 0)
    require(norm_type == 1, "only sigmoid (norm_type=1) has a backward")
    scores, ids, grad = x_norm.double(), expertIdx.long(), routed_scaling_factor * grad_y.double()
    chosen = scores.gather(1, ids)
    total = chosen.sum(-1, keepdim=True) + eps
    grad_chosen = (grad - (grad * chosen / total).sum(-1, keepdim=True)) / total
    grad_scores = torch.zeros_like(scores).scatter_add_(1, ids, grad_chosen)
    return (grad_scores * scores * (1 - scores)).to(grad_y.dtype)


def _slots_per_token(tokens, indices, padded_mode):
    one_of("padded_mode", padded_mode, False)
    check("tokens", tokens, FLOATS, (None, None), empty=True)
    check("indices", indices, _IDS, (len(tokens), None)[: max(indices.dim(), 1)], empty=True)
    require(indices.numel() < _MOST_SLOTS, f"indices must have fewer than {_MOST_SLOTS} entries")
    within("indices", indices, 0, _MOST_SLOTS)
    return indices.shape[1] if indices.dim() == 2 else 1


def _in_slot_order(rows, sorted_indices, k):
    """[T, k, H] in float64."""
    check("sorted_indices", sorted_indices, torch.int32, (len(rows),))
    is_permutation = (sorted_indices.sort().values == torch.arange(len(rows))).all()
    require(is_permutation, "sorted_indices must name each row once")
    require(k <= 512 or chip() == "A5", "k must be at most 512")
    return rows[sorted_indices].double().unflatten(0, (-1, k))


@emulates(*CHIPS)
def npu_moe_token_permute(tokens, indices, num_out_tokens, padded_mode):
    k = _slots_per_token(tokens, indices, padded_mode)
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // k], order.argsort().int()


@emulates(*CHIPS)
def npu_moe_token_permute_grad(tokens, grad_permuted_tokens, indices, sorted_indices, padded_mode):
    k = _slots_per_token(tokens, indices, padded_mode)
    check("grad_permuted_tokens", grad_permuted_tokens, tokens.dtype, (indices.numel(), tokens.shape[1]))
    return _in_slot_order(grad_permuted_tokens, sorted_indices, k).sum(1).to(tokens.dtype)


def _rows_and_weights(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape):
    one_of("padded_mode", padded_mode, False)
    absent(restore_shape=restore_shape)
    check("permuted_tokens", permuted_tokens, FLOATS, (None, None))
    if probs is None:
        probs = torch.ones(len(permuted_tokens), 1, dtype=torch.float32)
    check("probs", probs, FLOATS, (None, None))
    require(probs.numel() == len(permuted_tokens), "probs must have an entry for each row")
    return _in_slot_order(permuted_tokens, sorted_indices, probs.shape[1]), probs.double()[..., None]


@emulates(*CHIPS)
def npu_moe_token_unpermute(permuted_tokens, **rest):
    rows, weights = _rows_and_weights(permuted_tokens, **rest)
    return (rows * weights).sum(1).to(permuted_tokens.dtype)


@emulates(*CHIPS)
def npu_moe_token_unpermute_grad(permuted_tokens, grad_unpermuted_tokens, sorted_indices, probs, **rest):
    rows, weights = _rows_and_weights(permuted_tokens, sorted_indices, probs, **rest)
    check("grad_unpermuted_tokens", grad_unpermuted_tokens, permuted_tokens.dtype, rows[:, 0].shape)
    grad = grad_unpermuted_tokens.double()[:, None]
    grad_rows = (grad * weights).flatten(0, 1)[sorted_indices.argsort()].to(permuted_tokens.dtype)
    return grad_rows, None if probs is None else (grad * rows).sum(-1).to(probs.dtype)


def _halves(x, dim, interleaved=False):
    check("the input", x, FLOATS, contiguous=True)
    require(-x.dim() <= dim < x.dim() and x.shape[dim] % 2 == 0, "the input needs an even size on dim")
    dim %= x.dim()
    if interleaved:
        return x.double().unflatten(dim, (-1, 2)).unbind(dim + 1)
    return x.double().chunk(2, dim)


@emulates(*CHIPS)
def npu_swiglu(self, dim):
    gate, up = _halves(self, dim)
    return (F.silu(gate) * up).to(self.dtype)


@emulates(*CHIPS)
def npu_swiglu_backward(grad_output, self, dim):
    gate, up = _halves(self, dim)
    check("grad_output", grad_output, self.dtype, gate.shape, contiguous=True)
    grad, sigmoid = grad_output.double(), gate.sigmoid()
    grad_gate = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([grad_gate, grad * gate * sigmoid], dim).to(self.dtype)


@emulates("A2", "A3")
def npu_clipped_swiglu(x, group_index, dim, alpha, limit, bias, interleaved):
    absent(group_index=group_index)
    require(x.dim() >= 2, "x must have 2 or more dimensions")
    gate, up = _halves(x, dim, interleaved)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * (alpha * gate).sigmoid() * (up + bias)).to(x.dtype)
