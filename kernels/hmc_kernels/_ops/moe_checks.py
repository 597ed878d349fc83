"""Checks the operands of the mixture-of-experts feed-forward."""

import torch
from torch import Tensor

from hmc_kernels._low_rank import LowRank, Updates
from hmc_kernels._ops.checks import FLOATS, INTEGERS, check, check_packed, check_rank
from hmc_kernels._options import Activation
from hmc_kernels._packed import Packed


def check_stack(
    name: str,
    stack: Tensor | Packed,
    letters: str,
    shape: tuple[int, ...],
    x: Tensor,
    dtypes: tuple[torch.dtype, ...],
) -> None:
    if not isinstance(stack, Packed):
        return check(name, stack, letters, shape, x, dtypes)
    check_packed(name, stack, x)
    if stack.shape != shape:
        raise ValueError(f"{name} has shape {list(stack.shape)}, but must be [{letters}] = {list(shape)}")


def _check_update(name: str, update: LowRank, stack: Tensor | Packed, x: Tensor) -> None:
    (experts, outputs, inputs), dtypes = stack.shape, FLOATS if x.dtype == torch.float64 else FLOATS[:3]
    check_rank(f"the first factor of {name}", update.inward, "E, rank, inputs")
    rank = max(1, update.inward.shape[1])
    check(f"the first factor of {name}", update.inward, "E, rank, inputs", (experts, rank, inputs), x, dtypes)
    check(
        f"the second factor of {name}",
        update.outward,
        "E, rank, outputs",
        (experts, rank, outputs),
        x,
        dtypes,
    )


def check_operands(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    updates: Updates,
    activation: Activation,
) -> None:
    stored = (x.dtype, torch.float32)
    check_rank("indices", indices, "T, K", INTEGERS)
    (tokens, hidden), top_k, (experts, _, width) = x.shape, indices.shape[1], down.shape
    if 0 in (hidden, top_k, experts, width):
        raise ValueError(f"only T may be 0, but H, K, E, I are {hidden}, {top_k}, {experts}, {width}")
    projected, letters = activation._inputs * width, "2I" if activation._inputs == 2 else "I"
    check("indices", indices, "T, K", (tokens, top_k), x, INTEGERS)
    check("weights", weights, "T, K", (tokens, top_k), x, FLOATS if x.dtype == torch.float64 else FLOATS[:3])
    check_stack("down", down, "E, H, I", (experts, hidden, width), x, stored)
    check_stack("gate_up", gate_up, f"E, {letters}, H", (experts, projected, hidden), x, stored)
    if gate_up_bias is not None:
        check("gate_up_bias", gate_up_bias, f"E, {letters}", (experts, projected), x, stored)
    if down_bias is not None:
        check("down_bias", down_bias, "E, H", (experts, hidden), x, stored)
    for name, update, stack in zip(("gate_up", "down"), updates, (gate_up, down), strict=True):
        if update is not None:
            _check_update(name, update, stack, x)
