"""DeepSeek-V4's attention, of all three layer types."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import build_selection_mask

from hmc_kernels import sparse_flash_mla
from hmc_patches.compat.transformers import ATTENTION
from hmc_patches.core.children import can_fuse
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import REGISTRY, by_name, globals_of, parameters_of, restating
from hmc_patches.core.state import Forward, Patch, warn_stock
from hmc_patches.core.swap import is_watched
from hmc_patches.modules.linears import project
from hmc_patches.modules.sparse import indexer_loss
from hmc_patches.modules.sparse.common import call_unsupported_reason, has_our_keywords
from hmc_patches.modules.sparse.v4_compression import WANTS_PICKS, entry_mask, pair_rotary, visible_entries
from hmc_patches.modules.sparse.v4_model import is_window

if TYPE_CHECKING:
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
        DeepseekV4Attention,
        DeepseekV4GroupedLinear,
    )


def _queries(
    attention: "DeepseekV4Attention", q_residual: Tensor, tables: tuple[Tensor, Tensor], backend: str
) -> Tensor:
    q, norm = attention.q_b_proj(q_residual).unflatten(2, (-1, attention.head_dim)), attention.q_b_norm
    if can_fuse(norm, q, "q_b_norm"):
        return pair_rotary(q, *tables, epsilon=norm.variance_epsilon, backend=backend)
    return pair_rotary(norm(q.transpose(1, 2)).transpose(1, 2), *tables, backend=backend)


def _project_groups(projection: "DeepseekV4GroupedLinear", grouped: Tensor, backend: str) -> Tensor:
    """On a CPU, stock's batched product spends most of its time copying its operands into other layouts."""
    if not (grouped.is_cpu and can_fuse(projection, grouped, "o_a_proj")):
        return projection(grouped).flatten(2)
    pairs = zip(grouped.flatten(0, 1).unbind(1), projection.weight.chunk(projection.n_groups), strict=True)
    return torch.cat([project(projection, x, weight, None, backend) for x, weight in pairs], dim=1).unflatten(
        0, grouped.shape[:2]
    )


def project_inputs(
    attention: "DeepseekV4Attention", x: Tensor, tables: tuple[Tensor, Tensor], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The low-rank query, the queries [B, S, H, d] and the keys [B, 1, S, d]."""
    q_residual = attention.q_a_norm(attention.q_a_proj(x))
    q = _queries(attention, q_residual, tables, backend)
    kv = pair_rotary(attention.kv_norm(attention.kv_proj(x))[:, :, None], *tables, backend=backend)
    return q_residual, q, kv.transpose(1, 2)


def project_output(
    attention: "DeepseekV4Attention", out: Tensor, tables: tuple[Tensor, Tensor], backend: str
) -> Tensor:
    """Keys are their own values, so the result is rotated too, and is rotated back."""
    grouped = pair_rotary(out, *tables, inverse=True, backend=backend).view(
        *out.shape[:2], attention.config.o_groups, -1
    )
    return attention.o_b_proj(_project_groups(attention.o_a_proj, grouped, backend))


def _attend_densely(
    attention: "DeepseekV4Attention",
    stock: Mapping[str, Any],
    q: Tensor,
    keys: Tensor,
    sliding: Tensor,
    seen: Tensor | None,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`keys` [B, 1, N, d] ends with the compressed entries, of which `seen` is the mask."""
    if is_window(sliding):
        hidden = ~build_selection_mask(sliding, keys.shape[2] - (0 if seen is None else seen.shape[2]))[
            :, None
        ]
        sliding = q.new_zeros(hidden.shape).masked_fill(hidden, torch.finfo(q.dtype).min)
    if seen is not None:
        sliding = torch.cat(
            (sliding, sliding.new_zeros(seen.shape).masked_fill(~seen, -math.inf)[:, None]), dim=-1
        )
    registry, name = stock[REGISTRY], getattr(attention.config, ATTENTION)
    options = {
        "scaling": attention.scaling,
        "sliding_window": attention.sliding_window,
        "s_aux": attention.sinks,
    }
    options["dropout"] = attention.attention_dropout if attention.training else 0.0
    function = registry.get_interface(name, stock["eager_attention_forward"])
    return function(attention, q.transpose(1, 2), keys, keys, sliding, **options, **kwargs)


def build(stock: ModuleClass, patch: Patch) -> Forward:
    namespace, names, backend = globals_of(stock), parameters_of(stock.forward), patch.backend

    def forward(
        self: "DeepseekV4Attention",
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, Any],
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        tables, sliding = position_embeddings[self.rope_layer_type], attention_mask["sliding_attention"]
        reason = call_unsupported_reason(self, kwargs) or (
            None if is_window(sliding) else "its mask is custom, or made for a static cache"
        )
        q_residual, q, kv = project_inputs(self, hidden_states, tables, backend)
        if cache is not None:
            kv = cache.update(kv, kv, self.layer_idx, kwargs=kwargs)[0]

        entries, picks, seen = None, None, None
        options = {
            "sinks": self.sinks,
            "ori_sparse_indices": sliding,
            "scale": self.scaling,
            "backend": backend,
        }
        if self.compressor is not None:
            counts, ask = attention_mask["compression"], {WANTS_PICKS: not is_watched(self.compressor)}
            options["layout"] = visible_entries(counts, q.shape[1], self.compressor.compress_rate, kwargs)
            entries, picks = self.compressor(
                hidden_states, q_residual, position_ids, counts, cache, **kwargs, **ask
            )
            if picks is not None and picks.dtype == torch.bool:
                seen, picks, reason = picks, None, reason or "its compressor has a hook, or is not patched"
            elif reason:
                seen = entry_mask(options["layout"], picks, entries.shape[2])
        keys = (kv[:, 0].to(q.dtype), None if entries is None else entries[:, 0].to(q.dtype))

        if reason:
            warn_stock(self, reason)
            joined = kv if entries is None else torch.cat((kv, entries), dim=2)
            (out, weights), lse = _attend_densely(self, namespace, q, joined, sliding, seen, kwargs), None
        else:
            chosen = None if picks is None else picks.int()
            (out, lse), weights = sparse_flash_mla(q, *keys, cmp_sparse_indices=chosen, **options), None

        loss_context = kwargs.get(indexer_loss.KEYWORD)
        if loss_context is not None and (indexer_inputs := loss_context.take_indexer_inputs()) is not None:
            if not is_window(sliding):
                raise ValueError(
                    "indexer training cannot follow a custom mask: pass a 2-D mask or cu_seq_lens_q"
                )
            if loss_context.dense or lse is None:
                with torch.no_grad():
                    _, lse = sparse_flash_mla(
                        q,
                        *keys,
                        cmp_sparse_indices=None if loss_context.dense else indexer_inputs.picks,
                        **options,
                    )
            out = loss_context.add_kl_loss(self, indexer_inputs, q, keys[1], lse, out, backend)

        return project_output(self, out, tables, backend), weights

    def only_ours(args: Any, kwargs: dict[str, Any]) -> bool:
        masks = by_name(names, args, kwargs)["attention_mask"]
        return has_our_keywords(args, kwargs) or is_window(masks["sliding_attention"])

    return restating(stock, forward, only_ours)
