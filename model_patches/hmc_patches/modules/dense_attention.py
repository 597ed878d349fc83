"""Ordinary attention layers: their rotary embedding, and their call to torch's fused attention.

Every family writes this layer a little differently, so it is not restated. The patched class runs the stock
class's own code, in a copy of its namespace where two names mean our operators.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hmc_kernels._backends import matmul_size
from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._ops.attention import attention
from hmc_kernels._ops.operator import needs_gradient
from hmc_kernels._ops.rotary import fits, rotary
from hmc_patches.core import probe
from hmc_patches.core.forwards import globals_of, with_names
from hmc_patches.core.state import Patch, UnsupportedError, has_global_hooks, is_fused, is_readable
from hmc_patches.core.swap import check_swappable, stock_class

_ROTARY, _INTERFACE = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS"
#: Too many queries to stream the keys past them, and too few to repay packing the keys.
_TORCH_QUERIES = range(5, 48)
#: Arguments that transformers' sdpa function acts on and our operator does not.
_UNSERVED = ("softcap", "position_bias", "cache")


def recognises(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(stock_class(module).forward), "__code__", None)
    return code is not None and _INTERFACE in code.co_names


def _plain(*tensors: Tensor) -> bool:
    return all(map(is_readable, tensors))


def _fused_rotary(stock: Callable[..., Any], backend: str) -> Callable[..., Any]:
    @repeatable
    def turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if (
            _plain(q, k, cos, sin)
            and is_fused(backend, q)
            and fits(q, k, cos, sin)
            and not needs_gradient(cos, sin)
        ):
            return rotary(q, k, cos, sin, backend=backend)
        return stock(q, k, cos, sin)

    def apply(*args: Any, **kwargs: Any) -> Any:
        fuses = len(args) == 4 and not kwargs and not has_global_hooks()  # stock's calls modules of its own
        return turn(*args) if fuses else stock(*args, **kwargs)

    return apply


def _has_kernel_for(queries: int) -> bool:
    return queries < _TORCH_QUERIES.start or queries >= _TORCH_QUERIES.stop  # `in` would fix a symbolic size


def _serves(q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]) -> bool:
    if (
        kwargs.get("dropout")
        or kwargs.get("output_attentions")
        or any(kwargs.get(name) is not None for name in _UNSERVED)
    ):
        return False
    if mask is not None and not (_plain_mask(mask) and mask.shape[3] == k.shape[2]):
        return False
    return _plain(q, k, v) and q.numel() > 0 and k.shape[:3] == v.shape[:3] and k.shape[0] == q.shape[0]


def _plain_mask(mask: Any) -> bool:
    """Booleans that are the same for every head."""
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1] == 1


class _Interface:
    """Stands for transformers' registry of attention functions, and answers "sdpa" with ours."""

    def __init__(self, stock: Any, backend: str) -> None:
        self.stock, self.backend = stock, backend

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function = self.stock.get_interface(name, default)
        return self.sdpa if function is sdpa_attention_forward else function

    def sdpa(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        if len(args) == 4 and _has_kernel_for(args[0].shape[2]) and _serves(*args, kwargs):
            q, k, v, mask = args
            if q.is_cpu and q.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
                q, k, v = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (q, k, v))
            if q.dtype == k.dtype == v.dtype and is_fused(self.backend, q, matmul_size(q.shape[2])):
                return _attend(module, q, k, v, mask, kwargs, self.backend), None
        return sdpa_attention_forward(module, *args, **kwargs)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any], backend: str
) -> Tensor:
    causal, scale = kwargs.get("is_causal"), kwargs.get("scaling")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if mask is not None:
        mask = mask[:, 0].expand(q.shape[0], q.shape[2], -1)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return attention(
        q, k, v, mask, causal=bool(causal and mask is None and q.shape[2] > 1), scale=scale, backend=backend
    ).transpose(1, 2)


def build(stock: Any, patch: Patch) -> Callable[..., Any]:
    namespace = globals_of(stock)
    names: dict[str, Any] = {_INTERFACE: _Interface(namespace[_INTERFACE], patch.backend)}
    if patch.detail:
        names[_ROTARY] = _fused_rotary(namespace[_ROTARY], patch.backend)
    return with_names(stock.forward, names)


def _rotary_matches(stock: Callable[..., Any]) -> bool:
    try:
        with probe.probing():
            q, k = probe.random(2, 4, 3, 8), probe.random(2, 2, 3, 8)
            cos, sin = torch.randn(2, 2, 3, 8, dtype=torch.float32)
            ours = lambda: rotary(q, k, cos, sin, backend="reference")  # noqa: E731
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


def plan(module: nn.Module, backend: str, probed: dict[Any, Any]) -> Patch:
    check_swappable(module)
    stock = stock_class(module)
    if stock not in probed:
        function = inspect.unwrap(stock.forward)
        source = function.__code__.co_names
        if "get_interface" not in source or _INTERFACE not in function.__globals__:
            raise UnsupportedError(
                f"with {probe.version()} it looks its attention up in a way that we do not know"
            )
        if _probe_sdpa not in probed:
            with probe.probing():
                _probe_sdpa()
            probed[_probe_sdpa] = True
        fuse_rotary = _ROTARY in source and _rotary_matches(function.__globals__.get(_ROTARY))
        patch = Patch(backend, fuse_rotary)
        build(stock, patch)
        probed[stock] = patch
    return probed[stock]


def remark(module: Any, patch: Patch) -> str | None:
    """Which half of the layer stays stock, if one does."""
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    parts = (
        [] if implementation == "sdpa" else [f"its attention is {implementation!r}, and only 'sdpa' is fused"]
    )
    if not patch.detail:
        parts.append("it has no rotary embedding of the form that is fused")
    return "; ".join(parts) or None
