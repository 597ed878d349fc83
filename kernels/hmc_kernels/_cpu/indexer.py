"""Launches the indexer's kernels."""

import torch
from torch import Tensor

from hmc_kernels._cpu.abi import IndexerArgs, Operands
from hmc_kernels._cpu.library import launch
from hmc_kernels._cpu.mla import keys_args
from hmc_kernels._keys import Keys, MainAttention


def indexer(
    q: Tensor,
    keys: Keys,
    weights: Tensor,
    picks: Tensor | None = None,
    scores: Tensor | None = None,
    largest: Tensor | None = None,
    mass: Tensor | None = None,
) -> None:
    operands = Operands()
    inputs = (*q.shape, operands.view(q), operands.floats(weights), keys_args(operands, keys))
    best = (
        0 if picks is None else picks.shape[1],
        operands.array(picks, torch.int32),
        operands.floats(scores),
    )
    launch("hmc_indexer", IndexerArgs(*inputs, operands.floats(largest), operands.floats(mass), *best))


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
    operands = Operands()
    inputs = (
        *q.shape,
        operands.view(q),
        operands.floats(weights),
        keys_args(operands, keys, grad_keys, shares),
    )
    args = IndexerArgs(*inputs, operands.floats(largest), operands.floats(mass), grad_q=operands.view(grad_q))
    args.grad_weights, args.loss = operands.floats(grad_weights), operands.floats(loss)
    if isinstance(target, Tensor):
        args.target = operands.floats(target)
    else:
        args.main_heads, args.main_width = target.q.shape[1:]
        args.main_q, args.main_keys = operands.view(target.q), operands.view(target.keys)
        args.log_sums = operands.floats(target.log_sums)
        args.scale, args.keys_per_entry = target.scale, target.keys_per_entry
    launch("hmc_indexer_kl", args)
