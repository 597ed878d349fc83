"""Latent attention without expanding the cache: `kv_b_proj` goes into the queries and into the result."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hmc_kernels._interface import BatchedLinear, NoStageError, Projected, QuantizedWeight, Recorder
from hmc_patches.compat.torch import CHILDREN
from hmc_patches.core.copies import shallow_clone
from hmc_patches.core.state import patch_of
from hmc_patches.core.swap import base_layer_of, stock_class
from hmc_patches.core.weights import quantization_of, unquantized_class, weight_of
from hmc_patches.modules import linear_adapters

_REFUSAL = "its kv_b_proj is no plain linear layer with plain LoRA, so it cannot be absorbed"


def _by_head(
    recorder: Recorder, x: Tensor, weight: Tensor | QuantizedWeight, heads: int, rows: slice, transposed: bool
) -> Tensor:
    """x [H, T, inputs] times these rows of each head's part of the weight, or times their transpose."""
    stack = (
        weight.unflatten(0, (heads, -1))[:, rows]
        if isinstance(weight, Tensor)
        else weight.by_head(heads, rows)
    )
    if stack is None:
        raise NoStageError("the blocks of its kv_b_proj reach across its heads")
    stack = stack.mT if transposed else stack
    out = Projected(y=x.new_empty(*x.shape[:2], stack.shape[1]))
    return recorder.run(BatchedLinear(x=x, weight=stack), out).y


def _factors(projection: Any, x: Tensor) -> Iterator[tuple[Tensor, Tensor, float]]:
    """lora_a, lora_b and the scale of each adapter that applies."""
    if projection is not base_layer_of(projection):
        adapters = linear_adapters.plain_adapters(projection, x)
        if adapters is None or projection.base_layer is not base_layer_of(projection):
            raise NoStageError(_REFUSAL)
        for name in adapters:
            yield projection.lora_A[name].weight, projection.lora_B[name].weight, projection.scaling[name]


def _weight(module: Any, dtype: torch.dtype) -> Tensor | QuantizedWeight:
    base: Any = base_layer_of(module.kv_b_proj)
    cls, patch = unquantized_class(base) if quantization_of(base) else stock_class(base), patch_of(base)
    if cls is not nn.Linear or base.bias is not None or (patch and patch.mxfp8):
        raise NoStageError(_REFUSAL)
    return weight_of(base, "weight", dtype)


def _check_expansion(module: Any, heads: int, widths: tuple[int, int]) -> None:
    """Raises unless `expand_kv` only cuts the projection's result, and appends the rotated key to each."""
    own, value = module.qk_nope_head_dim, module.v_head_dim
    sizes = (*widths, heads * (own + value))
    latent, rotated, projected = (
        torch.arange(2.0 * size, device="cpu").view(1, 1, 2, size) for size in sizes
    )
    children = {
        CHILDREN: {"kv_b_proj": lambda x: projected if torch.equal(x.view_as(latent), latent) else -projected}
    }
    keys, values = shallow_clone(module, type(module), children).expand_kv(latent, rotated)
    by_head = projected.view(1, 2, heads, -1).transpose(1, 2)
    want = torch.cat((by_head[..., :own], rotated.expand(-1, heads, -1, -1)), 3)
    if not (torch.equal(keys, want) and torch.equal(values, by_head[..., own:])):
        raise NoStageError("it expands its latent keys in another way than we know")


def into_queries(recorder: Recorder, module: Any, q: Tensor, widths: tuple[int, int]) -> Tensor:
    """[B, H, Q, own + rotated] -> [B, H, Q, latent + rotated]"""
    (batch, heads, queries, _), rows = q.shape, slice(module.qk_nope_head_dim)
    with recorder.paused():
        _check_expansion(module, heads, widths)
    x = q[..., rows].transpose(0, 1).flatten(1, 2)
    absorbed = _by_head(recorder, x, _weight(module, q.dtype), heads, rows, True)
    for lora_a, lora_b, scale in _factors(module.kv_b_proj, q):
        absorbed = (
            absorbed + _by_head(recorder, x.to(lora_b.dtype), lora_b, heads, rows, True) @ lora_a * scale
        )
    absorbed = absorbed.to(q.dtype).unflatten(1, (batch, queries)).transpose(0, 1)
    return torch.cat((absorbed, q[..., rows.stop :]), 3)


def into_values(recorder: Recorder, module: Any, out: Tensor) -> Tensor:
    """[B, Q, H, latent] -> [B, Q, H, value]"""
    (batch, queries, heads, _), rows = out.shape, slice(module.qk_nope_head_dim, None)
    x = out.flatten(0, 1).transpose(0, 1)
    values = _by_head(recorder, x, _weight(module, out.dtype), heads, rows, False)
    for lora_a, lora_b, scale in _factors(module.kv_b_proj, out):
        hidden = x.to(lora_a.dtype).contiguous() @ lora_a.T
        values = values + _by_head(recorder, hidden, lora_b, heads, rows, False) * scale
    return values.to(out.dtype).transpose(0, 1).unflatten(0, (batch, queries)).contiguous()
