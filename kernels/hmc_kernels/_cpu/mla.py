"""Launches the sparse attention kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._cpu.abi import KeysArgs, MlaArgs, Operands
from hmc_kernels._cpu.library import launch
from hmc_kernels._keys import Keys


def keys_args(
    operands: Operands, keys: Keys | None, grad: Tensor | None = None, shares: Tensor | None = None
) -> Any:
    if keys is None:
        return KeysArgs()
    rows, spans, indices = keys[:3]
    selection = (operands.array(indices, torch.int32), 0 if indices is None else indices.shape[1])
    outputs = (operands.floats(shares), operands.view(grad))
    return KeysArgs(operands.view(rows), len(rows), operands.array(spans), *selection, *outputs)


def mla(
    q: Tensor,
    original: Keys | None,
    compressed: Keys | None,
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    operands = Operands()
    parts = [keys_args(operands, keys) for keys in (original, compressed)]
    by_head = (operands.floats(sinks), operands.floats(log_sums))
    launch(
        "hmc_mla_forward", MlaArgs(*q.shape, scale, operands.view(q), operands.view(out), *parts, *by_head)
    )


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
    operands = Operands()
    args = MlaArgs(
        *q.shape,
        scale,
        *map(operands.view, (q, out)),
        *(keys_args(operands, *part) for part in zip(parts, grad_keys, shares, strict=True)),
        *map(operands.floats, (sinks, log_sums)),
        *map(operands.view, (grad, grad_q)),
        operands.floats(grad_sinks),
    )
    launch("hmc_mla_backward", args)
