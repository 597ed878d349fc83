"""Launches the dense attention kernels."""

import functools

import torch
from torch import Tensor

from hmc_kernels._cpu.abi import AttentionArgs, Operands
from hmc_kernels._cpu.library import launch


def _launch(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    out: Tensor,
    log_sums: Tensor,
    *grads: Tensor,
) -> None:
    operands = Operands()
    heads = [operands.heads(tensor) for tensor in (q, k, v, out, *grads)]
    args = AttentionArgs(
        *q.shape, *v.shape[1:], causal, scale, operands.array(log_sums, torch.float32), *heads
    )
    if mask is not None:
        mask = mask if mask.stride(2) == 1 else mask.contiguous()
        args.mask = operands.address(mask)
        args.mask_batch_stride, args.mask_row_stride = mask.stride()[:2]
    launch(kernel, args)


attention = functools.partial(_launch, "hmc_attention_forward")
attention_backward = functools.partial(_launch, "hmc_attention_backward")
