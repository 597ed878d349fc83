"""Latent attention over an indexer's picks.

The families differ in all that surrounds the attention itself, so the patched class runs stock's own forward,
with three steps replaced: the latent keys are not expanded, the picks become no mask, and the attention
absorbs `kv_b_proj` into its queries and its result.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from hmc_kernels import Layout, sparse_flash_mla
from hmc_kernels._interface import latent_attention
from hmc_patches.compat.accelerate import hook_setting
from hmc_patches.core import probe
from hmc_patches.core.children import can_fuse
from hmc_patches.core.copies import ModuleClass, shallow_clone
from hmc_patches.core.forwards import (
    REGISTRY,
    AttentionRegistry,
    globals_of,
    parameters_of,
    require_names,
    with_globals,
)
from hmc_patches.core.state import (
    Forward,
    Patch,
    Probed,
    UnsupportedError,
    global_unsupported_reason,
    warn_stock,
)
from hmc_patches.core.swap import has_forward_override, is_hooked, stock_class, swap
from hmc_patches.core.weights import quantization_of, values_of
from hmc_patches.modules.sparse.common import call_unsupported_reason, other_implementation
from hmc_patches.modules.sparse.indexer_loss import KEYWORD, IndexerInputs, IndexerLossContext

MASK, EXPAND = "build_attention_mask_from_topk", "expand_kv"
_WRAPPED = "kv_b_proj has an adapter or a hook, or is offloaded, so it cannot be absorbed"
_PROBE_TOKENS = 24


class _Unexpanded:
    """Stands for the module in stock's forward."""

    __slots__ = ("module",)

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> object:
        if name == "module":  # torch.compile looks into an instance before `__init__` has run
            raise AttributeError(name)
        return getattr(self.module, name)

    def expand_kv(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """They travel in the places of the keys and the values."""
        return latent, rotated


def _keep_picks(config: PreTrainedConfig, topk_indices: Tensor, **_: object) -> Tensor:
    return topk_indices


def _is_absorbable(module: Any, x: Tensor) -> bool:
    projection = module.kv_b_proj
    if EXPAND in vars(module):
        return False
    if quantization_of(projection):
        watched = is_hooked(projection) or has_forward_override(projection)
        return (
            type(projection).__base__ is nn.Linear
            and projection.bias is None
            and not watched
            and projection.weight.device == x.device
        )
    return stock_class(projection) is nn.Linear and projection.bias is None and can_fuse(projection, x)


def _saves_work(module: Any, queries: int, keys: int, picks: int) -> bool:
    """An absorbed key is several times as wide, so on a short prompt stock's form does less work."""
    latent, rotated = module.kv_lora_rank, module.qk_rope_head_dim
    own = module.qk_nope_head_dim + module.v_head_dim
    absorbed = queries * (min(picks, keys - queries // 2) * 2 * (latent + rotated) + latent * own)
    return absorbed <= keys * (queries * (own + rotated) + latent * own)


def _absorb(module: Any, q: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [B, S, H, latent + rotated] for the latent keys, and each head's matrix for the values."""
    own = module.qk_nope_head_dim
    for_keys, for_values = weight.unflatten(0, (q.shape[1], -1)).split([own, module.v_head_dim], dim=1)
    absorbed = torch.einsum("bhsn,hnl->bshl", q[..., :own], for_keys)
    return torch.cat((absorbed, q[..., own:].transpose(1, 2).to(absorbed.dtype)), dim=-1), for_values


def _attend(
    backend: str,
    build_mask: Forward,
    stock: Forward,
    caller: _Unexpanded,
    q: Tensor,
    latent: Tensor,
    rotated: Tensor,
    picks: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    module = caller.module
    loss_context = kwargs.pop(KEYWORD, None)
    indexer_inputs = None if loss_context is None else loss_context.take_indexer_inputs()
    options = {"sinks": kwargs.get("s_aux"), "scale": kwargs["scaling"], "backend": backend}
    reason = (
        call_unsupported_reason(module, kwargs)
        or global_unsupported_reason()
        or (None if _is_absorbable(module, q) else _WRAPPED)
    )
    worthwhile = backend != "auto" or _saves_work(module, q.shape[2], latent.shape[2], picks.shape[2])
    absorbs = not reason and (worthwhile or indexer_inputs is not None)
    absorbed, lse, weights = None, None, None
    if absorbs or indexer_inputs is not None:
        kv = torch.cat((latent, rotated.to(latent.dtype)), dim=-1)[:, 0]
    if absorbs:
        absorbed, for_values = _absorb(module, q, values_of(module.kv_b_proj, "weight", q.dtype))
        out, lse = latent_attention(absorbed, kv.to(absorbed.dtype), picks, module.kv_lora_rank, **options)
        out = torch.einsum("bshl,hvl->bshv", out, for_values)
    else:
        if reason:
            warn_stock(module, reason)
        mask = build_mask(module.config, topk_indices=picks, query_states=q, kv_length=latent.shape[2])
        out, weights = stock(module, q, *module.expand_kv(latent, rotated), mask, **kwargs)
    if indexer_inputs is not None:
        with torch.no_grad():
            target = _target(module, loss_context, indexer_inputs, q, absorbed, kv, picks, lse, options)
        out = loss_context.add_kl_loss(module, indexer_inputs, *target, out, backend)
    return out, weights


def _target(
    module: Any,
    loss_context: IndexerLossContext,
    indexer_inputs: IndexerInputs,
    q: Tensor,
    absorbed: Tensor | None,
    kv: Tensor,
    picks: Tensor,
    lse: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, the keys in the indexer's order, and the lse of the attention that it learns from."""
    if absorbed is None:  # a linear map, however it is wrapped, shows its matrix on the identity
        identity = torch.eye(module.kv_lora_rank, dtype=kv.dtype, device=kv.device)
        absorbed, _ = _absorb(module, q, module.kv_b_proj(identity).T)
    kv = kv.to(absorbed.dtype)
    keys = kv.gather(
        1, indexer_inputs.tokens.long().clamp(0, kv.shape[1] - 1)[..., None].expand(-1, -1, kv.shape[2])
    )
    if loss_context.dense:
        layout = Layout(first=indexer_inputs.seen[0], visible=indexer_inputs.seen[1])
        _, lse = sparse_flash_mla(absorbed, None, keys, layout=layout, **options)
    elif lse is None:
        _, lse = latent_attention(absorbed, kv, picks, module.kv_lora_rank, **options)
    return absorbed, keys, lse


def build(stock: ModuleClass, patch: Patch) -> Forward:
    attend = functools.partial(_attend, patch.backend, globals_of(stock)[MASK])
    sparse = with_globals(stock.forward, {REGISTRY: AttentionRegistry(stock, attend), MASK: _keep_picks})

    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        return sparse(_Unexpanded(self), *args, **kwargs)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return forward


def _probe(module: Any) -> None:
    stock = stock_class(module)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 12}
    sizes |= {"q_lora_rank": 10, "index_topk": 4 * getattr(module.config, "index_kpool", 1)}
    config = probe.small_config(module.config.per_layer_config[module.layer_idx], **sizes)
    with torch.device("meta"):
        layers = (stock(config, index) for index in range(config.num_hidden_layers))
        built = next(
            m for m in layers if m.indexer is not None and not getattr(m, "is_kv_shared_layer", False)
        )
    small, x = probe.randomized(built, probe.draw_like), probe.random(2, _PROBE_TOKENS, config.hidden_size)
    ours = shallow_clone(small, stock, {})  # with the same parameters
    swap(ours, build, Patch("reference"))
    real = torch.arange(_PROBE_TOKENS) >= torch.tensor([[0], [3]])
    inputs = {
        "position_embeddings": tuple(torch.randn(2, 2, _PROBE_TOKENS, small.qk_rope_head_dim)),
        "attention_mask": functional.pad(real.cumsum(1), (1, 0)),
        "position_ids": torch.arange(_PROBE_TOKENS).expand(2, -1),
        "shared_kv_states": {},
    }
    inputs = {name: value for name, value in inputs.items() if name in parameters_of(stock.forward)}
    probe.compare(
        small,
        lambda: [small.forward(x, **inputs)[0][real]],
        lambda: [ours.forward(x, **inputs)[0][real]],
        [x],
    )


def plan(module: Any, backend: str, probed: Probed) -> Patch:
    stock = stock_class(module)
    if reason := other_implementation(module.config):
        raise UnsupportedError(reason)
    require_names(stock, MASK, REGISTRY, EXPAND, "get_interface")
    probe.once(probed, stock, _probe, module)
    return Patch(backend)


def remark(module: Any) -> str | None:
    projection = module.kv_b_proj
    weight = next(projection.parameters(), torch.empty(0))
    if hook_setting(projection, "offload") or not _is_absorbable(module, weight):
        return _WRAPPED
    return other_implementation(module.config)
