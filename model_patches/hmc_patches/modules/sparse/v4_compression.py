"""DeepSeek-V4's compressor and indexer."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import build_selection_mask

from hmc_kernels import Layout, lightning_indexer
from hmc_kernels._interface import PairRotary, apply_and_bind, launch_bound, spans_follow_from
from hmc_patches.core.children import can_fuse, child_unsupported_reason
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import globals_of, restating
from hmc_patches.core.state import Forward, Patch, global_unsupported_reason, patch_of, warn_stock
from hmc_patches.core.swap import is_hooked
from hmc_patches.modules.sparse import indexer_loss, v4_packing
from hmc_patches.modules.sparse.common import has_our_keywords, same_dtype, tokens_up_to

if TYPE_CHECKING:
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Compressor, DeepseekV4Indexer

#: Asks a compressor for its picks, or None where all visible entries count, in place of a mask.
WANTS_PICKS = "hmc_wants_picks"


def pair_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, *, inverse: bool = False, epsilon: float | None = None, backend: str
) -> Tensor:
    if out := launch_bound(PairRotary, None, guard := (backend, inverse, epsilon), x, cos, sin):
        return out.out
    call = PairRotary(x=x, cos=cos, sin=sin, inverse=inverse, epsilon=epsilon)
    return apply_and_bind(call, backend, None, guard, x, cos, sin).out


def visible_entries(counts: Tensor, queries: int, ratio: int, kwargs: dict[str, Any]) -> Layout:
    packing = kwargs.get(v4_packing.KEYWORD)
    return (
        Layout(visible=tokens_up_to(counts, queries) // ratio) if packing is None else packing.layout(ratio)
    )


def entry_mask(layout: Any, picks: Tensor | None, entries: int) -> Tensor:
    """[B, S, entries], true where the query reads the entry."""
    if picks is not None:
        return build_selection_mask(picks, entries)
    numbers = torch.arange(entries, device=layout.visible.device)
    seen = numbers < layout.visible[..., None]
    return seen if layout.first is None else seen & (numbers >= layout.first[..., None])


def _is_decoding(x: Tensor, cache: Cache | None) -> bool:
    """Whether this is one token for a cache, in a call that may choose its work by its values."""
    plain = not torch.compiler.is_compiling() and not torch.is_grad_enabled() and type(x) is Tensor
    return plain and cache is not None and x.is_cpu and x.shape[1] == 1


def _ends_a_group(counts: Tensor, ratio: int) -> bool:
    pairs = counts[..., -2:].reshape(-1, 2).tolist()
    return any(before // ratio != after // ratio for before, after in pairs)


def _entries(
    module: "DeepseekV4Compressor | DeepseekV4Indexer",
    stream: str,
    stock: Mapping[str, Forward],
    backend: str,
    x: Tensor,
    position_ids: Tensor,
    counts: Tensor,
    cache: Cache | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """The compressed keys [B, Sc, d], after those that the cache holds under the name `stream`."""
    overlap, packing = getattr(module, "overlap_groups", 1), kwargs.get(v4_packing.KEYWORD)
    projected = (module.kv_proj(x), module.gate_proj(x), module.position_bias)
    ratio, positions = module.compress_rate, None
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=stream)
    if packing is not None:
        kv, starts = packing.compress(*projected, bool(overlap))
        positions = position_ids[:, starts]
    elif _is_decoding(x, cache) and not _ends_a_group(counts, ratio) and not is_hooked(module.kv_norm):
        # No query sees an unfinished group's entry, and the next token replaces it. Zeros hold its place.
        groups, tail = stock["prepare_compression_groups"](
            torch.cat(projected[:2], dim=-1), counts, group_size=ratio, overlap_groups=overlap, tail=tail
        )
        kv = groups.new_zeros(len(x), 1, groups.shape[-1] // (4 if overlap else 2))
    else:
        kv, positions, tail, groups = stock["compress_kv"](
            *projected, counts, tail=tail, overlap_groups=overlap
        )
    kv = module.kv_norm(kv)
    if positions is not None:
        kv = rotated(module, kv[:, :, None], positions, backend)[:, :, 0]
    if cache is None:
        return kv
    history = {"group_size": ratio, "name": stream, "tail": tail, "groups": groups}
    return cache.update_compressed_states(kv, module.layer_idx, counts, x.shape[1], **history)


def rotated(
    module: "DeepseekV4Compressor | DeepseekV4Indexer", x: Tensor, positions: Tensor, backend: str
) -> Tensor:
    """x [B, S, N, d]"""
    return pair_rotary(
        x, *module.rotary_emb(x, position_ids=positions, layer_type="compress"), backend=backend
    )


def project_queries(
    indexer: "DeepseekV4Indexer", x: Tensor, q_residual: Tensor, position_ids: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """The queries, and the heads' weights."""
    q, scorer = indexer.q_b_proj(q_residual).unflatten(2, (-1, indexer.head_dim)), indexer.scorer
    q = rotated(indexer, q, position_ids, backend)
    return q, scorer.weights_proj(x).float() * (scorer.weights_scaling * scorer.softmax_scale)


def build_indexer(stock: ModuleClass, patch: Patch) -> Forward:
    namespace, backend = globals_of(stock), patch.backend

    def forward(
        self: "DeepseekV4Indexer",
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        x, loss_context, scorer = hidden_states.detach(), kwargs.get(indexer_loss.KEYWORD), self.scorer
        layout = visible_entries(attention_mask, x.shape[1], self.compress_rate, kwargs)
        with torch.set_grad_enabled(loss_context is not None and torch.is_grad_enabled()):
            k = _entries(self, "indexer", namespace, backend, x, position_ids, attention_mask, cache, kwargs)
            q, weights = project_queries(self, x, q_residual.detach(), position_ids, backend)
            operands = (*same_dtype(q, k), weights)
        if reason := child_unsupported_reason("scorer", scorer) or global_unsupported_reason():
            warn_stock(scorer, reason)
            scores = scorer(q, k, x).detach().masked_fill(~entry_mask(layout, None, k.shape[1]), -math.inf)
            picks = namespace["select_topk_indices"](scores, self.index_topk)
        else:
            packing, top_k = kwargs.get(v4_packing.KEYWORD), min(self.index_topk, k.shape[1])
            with spans_follow_from(
                attention_mask if packing is None else packing.offsets, self.compress_rate
            ):
                picks = lightning_indexer(*operands, top_k, layout=layout, backend=backend)
        if loss_context is not None:
            loss_context.indexer_inputs = indexer_loss.IndexerInputs(*operands, picks, layout)
        return picks.long()

    return restating(stock, forward, has_our_keywords)


def _picks_all(
    indexer: "DeepseekV4Indexer | None",
    x: Tensor,
    entries: Tensor,
    cache: Cache | None,
    kwargs: dict[str, Any],
) -> bool:
    """Whether the indexer has room for every entry, so that it need only keep its keys for later tokens."""
    if indexer is None or not _is_decoding(x, cache) or indexer_loss.KEYWORD in kwargs:
        return False
    return entries.shape[1] <= indexer.index_topk and patch_of(indexer) is not None and can_fuse(indexer, x)


def build_compressor(stock: ModuleClass, patch: Patch) -> Forward:
    namespace = globals_of(stock)

    def forward(
        self: "DeepseekV4Compressor",
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        place, picks = (position_ids, attention_mask, cache), None
        kv = _entries(self, "compressor", namespace, patch.backend, hidden_states, *place, kwargs)
        if kwargs.get(WANTS_PICKS) and _picks_all(self.indexer, hidden_states, kv, cache, kwargs):
            _entries(self.indexer, "indexer", namespace, patch.backend, hidden_states, *place, kwargs)
        elif self.indexer is not None:
            picks = self.indexer(hidden_states, q_residual, *place, **kwargs)
        if kwargs.get(WANTS_PICKS):
            return kv[:, None], picks
        layout = visible_entries(attention_mask, hidden_states.shape[1], self.compress_rate, kwargs)
        return kv[:, None], entry_mask(layout, picks, kv.shape[1])

    return restating(stock, forward, has_our_keywords)
