"""Ordinary attention layers: their rotary embedding, their call to torch's fused attention, and their gate.

Every family writes this layer a little differently, so it is not restated. The patched class runs the stock
class's own code, in a copy of its namespace where a few names mean our operators.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hmc_kernels._interface import (
    FEW_QUERIES,
    Attention,
    Rotary,
    apply_and_bind,
    attention_size,
    fits,
    launch_bound,
    needs_gradient,
)
from hmc_patches.compat.torch import has_global_hooks
from hmc_patches.compat.transformers import ATTENTION
from hmc_patches.core import probe
from hmc_patches.core.copies import Members, ModuleClass
from hmc_patches.core.forwards import REGISTRY, AttentionRegistry, globals_of, uses, with_globals
from hmc_patches.core.state import (
    Forward,
    Patch,
    Probed,
    UnsupportedError,
    is_fused,
    is_fused_elementwise,
    is_readable,
)
from hmc_patches.core.swap import check_swappable, stock_class
from hmc_patches.modules.sigmoid_gates import fused_gates

_ROTARY = "apply_rotary_pos_emb"
#: Too many queries to stream the keys past them, and too few to repay packing the keys.
_TORCH_QUERIES = range(FEW_QUERIES + 1, 48)
#: Arguments that transformers' sdpa function acts on and our operator does not.
_UNSERVED = ("softcap", "position_bias", "cache")


def recognises(module: nn.Module) -> bool:
    return uses(stock_class(module), REGISTRY)


def _plain(*tensors: Tensor) -> bool:
    return all(map(is_readable, tensors))


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    out = apply_and_bind(Rotary(q=q, k=k, cos=cos, sin=sin), backend, None, backend, q, k, cos, sin)
    return out.q_out, out.k_out


def fused_rotary(cls: ModuleClass, backend: str) -> Members:
    """The name that its forward calls, with our function for it."""
    stock = globals_of(cls)[_ROTARY]

    def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if out := launch_bound(Rotary, None, backend, q, k, cos, sin):
            return out.q_out, out.k_out
        fused = _plain(q, k, cos, sin) and is_fused_elementwise(Rotary.name, backend, q)
        if fused and fits(q, k, cos, sin) and not needs_gradient(cos, sin):
            return _rotate(q, k, cos, sin, backend)
        return stock(q, k, cos, sin)

    def apply(*args: Any, **kwargs: Any) -> Any:
        fuses = len(args) == 4 and not kwargs and not has_global_hooks()  # stock's calls modules of its own
        return apply_rope(*args) if fuses else stock(*args, **kwargs)

    return {_ROTARY: apply}


def _has_kernel_for(queries: int) -> bool:
    return queries < _TORCH_QUERIES.start or queries >= _TORCH_QUERIES.stop  # `in` would fix a symbolic size


def _serves(kwargs: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    if (
        kwargs.get("dropout")
        or kwargs.get("output_attentions")
        or any(kwargs.get(name) is not None for name in _UNSERVED)
    ):
        return False
    if mask is not None and not (_plain_mask(mask) and mask.shape[3] == k.shape[2]):
        return False
    return _plain(q, k, v) and q.numel() > 0 and k.shape[:3] == v.shape[:3] and k.shape[0] == q.shape[0]


def _plain_mask(mask: object) -> bool:
    """Booleans that are the same for every head."""
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1] == 1


def _attention(
    backend: str, stock: Forward, module: nn.Module, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if stock is not sdpa_attention_forward or len(args) != 4:
        return stock(module, *args, **kwargs)
    q, k, v, mask = args
    # Continuous batching lays its requests end to end, and its additive mask only hides keys. We skip those.
    is_paged = "read_index" in kwargs and mask is not None and mask.is_cpu and mask.is_floating_point()
    mask = mask == 0 if is_paged else mask
    if (is_paged or _has_kernel_for(q.shape[2])) and _serves(kwargs, q, k, v, mask):
        if q.is_cpu and q.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
            q, k, v = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (q, k, v))
        if q.dtype == k.dtype == v.dtype and is_fused(Attention.name, backend, q, attention_size(q.shape[2])):
            return _attend(module, q, k, v, mask, kwargs, backend), None
    return stock(module, *args, **kwargs)


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kwargs: dict[str, Any],
    backend: str,
) -> Tensor:
    causal, scale = kwargs.get("is_causal"), kwargs.get("scaling")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if mask is not None:
        mask = mask[:, 0].expand(q.shape[0], q.shape[2], -1)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    causal = bool(causal and mask is None and q.shape[2] > 1)
    if out := launch_bound(Attention, None, guard := (backend, causal, scale), q, k, v, mask):
        return out.out.transpose(1, 2)
    call = Attention(q=q, k=k, v=v, mask=mask, causal=causal, scale=scale)
    return apply_and_bind(call, backend, None, guard, q, k, v, mask).out.transpose(1, 2)


def build(stock: ModuleClass, patch: Patch[bool]) -> Forward:
    names: Members = {REGISTRY: AttentionRegistry(stock, functools.partial(_attention, patch.backend))}
    names |= fused_gates(stock, patch.backend)
    return with_globals(stock.forward, names | (fused_rotary(stock, patch.backend) if patch.detail else {}))


def _rotary_matches(stock: Forward) -> bool:
    try:
        with probe.probing():
            q, k = probe.random(2, 4, 3, 8), probe.random(2, 2, 3, 8)
            cos, sin = torch.randn(2, 2, 3, 8, dtype=torch.float32)
            ours = lambda: _rotate(q, k, cos, sin, "reference")  # noqa: E731
            probe.compare(nn.Module(), lambda: stock(q, k, cos, sin), ours, [q, k])
    except UnsupportedError:
        return False
    return True


def _probe_sdpa() -> None:
    module: Any = nn.Module()
    module.num_key_value_groups = 2
    q, k, v = probe.random(2, 4, 5, 8), probe.random(2, 2, 7, 8), probe.random(2, 2, 7, 8)
    some = (torch.rand(2, 1, 5, 7) < 0.6) | (torch.arange(7) == 3)
    cases = [(5, None, {}), (1, None, {}), (5, None, {"is_causal": False, "scaling": 0.7}), (5, some, {})]
    probe.compare(
        module,
        lambda: [
            sdpa_attention_forward(module, q[:, :, :n], k, v, mask, **kwargs)[0] for n, mask, kwargs in cases
        ],
        lambda: [_attend(module, q[:, :, :n], k, v, mask, kwargs, "reference") for n, mask, kwargs in cases],
        [q, k, v],
    )


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch[bool]:
    check_swappable(module)
    stock = stock_class(module)
    if stock not in probed:
        if not uses(stock, "get_interface") or REGISTRY not in globals_of(stock):
            raise probe.changed("it looks its attention up in a way that we do not know")
        probe.once(probed, _probe_sdpa, _probe_sdpa)
        fuse_rotary = (
            _ROTARY in globals_of(stock)
            and uses(stock, _ROTARY)
            and _rotary_matches(globals_of(stock)[_ROTARY])
        )
        patch = Patch(backend, fuse_rotary)
        build(stock, patch)
        probed[stock] = patch
    return probed[stock]


def remark(module: nn.Module, patch: Patch[bool]) -> str | None:
    """Which half of the layer stays stock, if one does."""
    implementation = getattr(getattr(module, "config", None), ATTENTION, "sdpa")
    parts = (
        [] if implementation == "sdpa" else [f"its attention is {implementation!r}, and only 'sdpa' is fused"]
    )
    if not patch.detail:
        parts.append("it has no rotary embedding of the form that is fused")
    return "; ".join(parts) or None
