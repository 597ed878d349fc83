"""Samples of the gate."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._device.draw import Draw
from hmc_kernels._device.operands import map_tensors
from hmc_kernels._device.samples.common import Sample, Sampler
from hmc_kernels._options import Routing

_TOKENS = 12


def _route(
    logits: Tensor,
    bias: Any,
    vision_bias: Any,
    mask: Any,
    table: Any,
    ids: Any,
    dtype: torch.dtype,
    routing: Routing,
) -> Sample:
    draw, experts, tokens = Draw(), logits.shape[1], 4 * _TOKENS
    logits, mask = draw.like(logits, tokens, experts), draw.integers(mask, 2, tokens)
    biases = [draw.like(one, experts, size=0.1) for one in (bias, vision_bias)]
    table, ids = draw.integers(table, experts, 9, routing.top_k), draw.integers(ids, 9, tokens)

    def by_expert(result: tuple[Tensor, Tensor], *_: Any) -> list[Tensor]:
        return [torch.zeros(tokens, experts).scatter_add_(1, result[1], result[0].float())]

    # A token whose choice changes with the order of the experts has a tie, which a device may break its way.
    args = (logits, *biases, mask, table, ids, dtype, routing)
    flipped = map_tensors(lambda tensor: tensor.flip(-1), args[:3]) + args[3:]
    one, other = (by_expert(_reference.route(*each))[0] > 0 for each in (args, flipped))
    clear = (one == other.flip(1)).all(1) | (table is not None)
    tolerance = 2e-2 if dtype != torch.float32 else 0
    return Sample(args, {}, lambda result, *_: [by_expert(result)[0][clear]], tolerance)


def _route_backward(grad: Tensor, logits: Tensor, indices: Tensor, routing: Routing) -> Sample:
    draw, experts = Draw(), logits.shape[1]
    indices = draw.like(logits, _TOKENS, experts).argsort(1)[:, : routing.top_k].contiguous()
    indices[0, -1] = indices[0, 0]  # a hash table may name an expert twice
    return Sample((draw.like(grad, *indices.shape), draw.like(logits, _TOKENS, experts), indices, routing))


SAMPLERS = {
    "route": Sampler(_route, lambda logits, *_: logits.shape[1]),
    "route_backward": Sampler(_route_backward, lambda grad, logits, *_: logits.shape[1]),
}
