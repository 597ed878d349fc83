"""Launches the gate megakernel."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._cpu.abi import DTYPES, Operands, RouteArgs
from hmc_kernels._cpu.library import launch
from hmc_kernels._options import SCORES, Routing


def _args(operands: Operands, logits: Tensor, weights: Tensor, indices: Tensor, routing: Routing) -> Any:
    return RouteArgs(
        *logits.shape,
        routing.top_k,
        SCORES.index(routing.score),
        bool(routing.normalize),
        routing.scale,
        routing.epsilon,
        routing.min_sum,
        operands.view(logits),
        operands.view(weights),
        operands.array(indices),
        routing.groups,
        routing._kept_groups,
        routing.group_top,
        routing.group_fill,
        bool(routing.select_on_logits),
    )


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
    shape, operands = (logits.shape[0], routing.top_k), Operands()
    weights, indices = logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)
    args = _args(operands, logits, weights, indices, routing)
    if vision_mask is None:
        vision_bias = None
    if routing.round_scores:
        args.score_precision = DTYPES[logits.dtype]
        if all(tensor is None or tensor.dtype == logits.dtype for tensor in (bias, vision_bias)):
            args.choice_precision = args.score_precision
    args.bias, args.vision_bias = operands.view(bias), operands.view(vision_bias)
    args.vision_mask = operands.array(vision_mask, torch.bool)
    if hash_table is not None:
        args.hash_table, args.token_ids = operands.array(hash_table), operands.array(token_ids)
        args.vocabulary = len(hash_table)
    launch("hmc_route_forward", args)
    return weights, indices


def route_backward(grad: Tensor, logits: Tensor, indices: Tensor, routing: Routing) -> Tensor:
    operands, grad_logits = Operands(), logits.new_empty(logits.shape)
    args = _args(operands, logits, grad, indices, routing)
    args.grad_logits = operands.view(grad_logits)
    launch("hmc_route_backward", args)
    return grad_logits
