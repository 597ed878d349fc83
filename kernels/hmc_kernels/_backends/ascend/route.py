"""The gate. torch_npu's operator scores and chooses, on float32 logits so that a bias keeps its precision."""

import math

import torch

from hmc_kernels._backends.ascend.common import NpuKernel, not_empty, unless
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._ops.route import Route, RouteBackward, RouteGradients, Routes
from hmc_kernels._options import Routing

_MOST_EXPERTS = 2048


def _groups(routing: Routing) -> tuple[int, int]:
    """All the groups, and those that are kept."""
    return (routing.groups, routing._kept_groups) if routing._kept_groups < routing.groups else (1, 1)


def _is_its_own(routing: Routing) -> bool:
    """The operator always normalises a sigmoid, and never a softmax."""
    return routing.score == "sigmoid" and routing.normalize and not routing.min_sum


def _unsupported_reason(npu: Npu, call: Route, out: Routes) -> str | None:
    logits, bias, routing = call.logits, call.bias, call.routing
    groups, _ = _groups(routing)
    size, steered = logits.shape[1] // groups, bias is not None or groups > 1
    # Scores rise with the logits, so without steering either gives the order. A sigmoid saturates, though.
    rounds = routing.round_scores and logits.dtype != torch.float32 and steered
    on_logits = routing.select_on_logits and (steered or routing.score == "sigmoid")
    fill_loses = routing.group_fill == -math.inf or (bias is None and routing.group_fill <= 0)
    vision = call.vision_bias is not None and call.vision_mask is not None
    return unless(
        (routing.score != "sqrtsoftplus", "torch_npu's gate has no sqrt-softplus score"),
        (call.hash_table is None, "routing by a hash table makes no choice for torch_npu's gate"),
        (not vision, "torch_npu's gate takes one bias for all tokens"),
        (not rounds, "torch_npu's gate does not round its scores to 16 bits before it chooses"),
        (not on_logits, "torch_npu's gate chooses by scores, not by logits"),
        (groups == 1 or routing.group_top <= 2, "torch_npu's gate rates a group by its best one or two"),
        (groups == 1 or fill_loses, "torch_npu's gate never chooses from a dropped group"),
        (size > 2, "torch_npu's gate needs more than 2 experts in a group"),
        (groups * -(-size // 32) * 32 <= _MOST_EXPERTS, "torch_npu's gate takes at most 2048 experts"),
        not_empty(logits),
    )


def _route(npu: Npu, call: Route, out: Routes) -> None:
    routing = call.routing
    (groups, kept), whole = _groups(routing), _is_its_own(routing)
    weights, indices, scores = npu.npu_moe_gating_top_k(
        call.logits.float().contiguous(),
        routing.top_k,
        bias=None if call.bias is None else call.bias.float().contiguous(),
        k_group=kept,
        group_count=groups,
        group_select_mode=int(groups > 1 and routing.group_top == 2),
        norm_type=int(routing.score == "sigmoid"),
        out_flag=not whole,
        routed_scaling_factor=routing.scale if whole else 1.0,
        eps=routing.epsilon,
    )
    out.indices.copy_(indices)
    if not whole:
        weights = scores.gather(1, out.indices)
        if routing.normalize:
            weights /= (weights.sum(-1, keepdim=True) + routing.epsilon).clamp(min=routing.min_sum)
        weights *= routing.scale
    out.weights.copy_(weights)


def _backward_unsupported_reason(npu: Npu, call: RouteBackward, out: RouteGradients) -> str | None:
    return unless(
        (_is_its_own(call.routing), "torch_npu's gate has a backward only for a normalised sigmoid"),
        (2 <= call.logits.shape[1] <= _MOST_EXPERTS, "torch_npu's gate takes 2 to 2048 experts"),
        not_empty(call.logits),
    )


def _backward(npu: Npu, call: RouteBackward, out: RouteGradients) -> None:
    operands = call.logits.float().sigmoid(), call.grad_weights.float(), call.indices.int()
    options = {"norm_type": 1, "routed_scaling_factor": call.routing.scale, "eps": call.routing.epsilon}
    out.grad_logits.copy_(npu.npu_moe_gating_top_k_backward(*(t.contiguous() for t in operands), **options))


KERNELS = (
    NpuKernel(Route, ("npu_moe_gating_top_k",), _route, _unsupported_reason),
    NpuKernel(RouteBackward, ("npu_moe_gating_top_k_backward",), _backward, _backward_unsupported_reason),
)
