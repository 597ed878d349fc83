"""Indexers that pick tokens, as in DeepSeek-V3.2, or groups of tokens, as in GLM and Qwen4."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache

from hmc_kernels import Layout, lightning_indexer
from hmc_kernels._interface import spans_follow_from
from hmc_patches.compat.torch import own_children
from hmc_patches.core import probe
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import by_name, globals_of, parameters_of, restating
from hmc_patches.core.state import Forward, Patch, Probed, UnsupportedError
from hmc_patches.core.swap import stock_class, unwrapped
from hmc_patches.families.architectures import SPARSE
from hmc_patches.families.specs import Indexer
from hmc_patches.modules.sparse.common import checked_offsets, has_our_keywords, same_dtype, tokens_seen
from hmc_patches.modules.sparse.indexer_loss import KEYWORD, IndexerInputs

_PROBE_TOKENS = 64


class Call(NamedTuple):
    """The arguments of forward, of which each family has some."""

    hidden_states: Tensor
    q_resid: Tensor | None
    position_embeddings: Any
    position_ids: Tensor | None
    attention_mask: Tensor
    cache: Cache | None

    def detached(self) -> "Call":
        """The indexer's loss must reach nothing else, and even the rotary tables may be learned."""
        tables = self.position_embeddings and tuple(table.detach() for table in self.position_embeddings)
        q_resid = None if self.q_resid is None else self.q_resid.detach()
        return Call(
            self.hidden_states.detach(), q_resid, tables, self.position_ids, self.attention_mask, self.cache
        )


class _Operands(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    budget: int  # in tokens
    group: int = 1
    with_tail: bool = False  # the unfinished group is always picked


def _head_weights(indexer: Any, hidden_states: Tensor) -> Tensor:
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype))
    return weights.float() * (indexer.n_heads**-0.5 * indexer.softmax_scale)


def project_tokens(
    indexer: Any, row: Indexer, stock: Mapping[str, Forward], call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, the new tokens' keys, and the heads' weights."""
    x = call.hidden_states
    q = indexer.wq_b(indexer.q_input_norm(x) if row.own_query else call.q_resid).unflatten(
        2, (-1, indexer.head_dim)
    )
    if row.own_query:
        q = indexer.softmax_scaling(q, call.position_ids, head_dim_first=False)
    k = indexer.wk(x)
    if row.rotates_tail:
        k = indexer.k_norm(k.to(indexer.k_norm.weight.dtype)).to(x.dtype)
    else:
        k = indexer.k_norm(k)
    if getattr(indexer, "use_rope", True):
        sizes = [indexer.qk_rope_head_dim, indexer.head_dim - indexer.qk_rope_head_dim]
        at = int(row.rotates_tail)
        q_parts, k_parts = (list(t.split(sizes[:: 1 - 2 * at], dim=-1)) for t in (q, k[:, :, None]))
        q_parts[at], k_parts[at] = stock[row.rotary](
            q_parts[at], k_parts[at], *call.position_embeddings, unsqueeze_dim=2
        )
        q, k = torch.cat(q_parts, dim=-1), torch.cat(k_parts, dim=-1)[:, :, 0]
    return q, k, _head_weights(indexer, x)


def _by_token(indexer: Any, row: Indexer, stock: Mapping[str, Forward], call: Call) -> _Operands:
    q, k, weights = project_tokens(indexer, row, stock, call)
    k = stock["prepare_indexer_keys"](k, call.attention_mask)
    if call.cache is not None:
        k = call.cache.update_compressed_states(k, indexer.layer_idx, call.attention_mask, q.shape[1])
    return _Operands(q, k, weights, indexer.index_topk)


def _pooled(
    indexer: Any,
    stock: Mapping[str, Forward],
    call: Call,
    states: Tensor,
    group: int,
    pool: Callable[..., Tensor],
) -> Tensor:
    """`pool` of each group of `states`, after those that the cache holds."""
    cache, counts = call.cache, call.attention_mask
    tail = None if cache is None else cache.get_compression_tail(indexer.layer_idx)
    groups, tail = stock["prepare_compression_groups"](states, counts, group_size=group, tail=tail)
    if cache is None:
        return pool(groups)
    history = {"group_size": group, "tail": tail, "groups": groups}
    return cache.update_compressed_states(pool(groups), indexer.layer_idx, counts, states.shape[1], **history)


def _by_gated_sum(indexer: Any, row: Indexer, stock: Mapping[str, Forward], call: Call) -> _Operands:
    def pool(groups: Tensor) -> Tensor:
        keys, gates = groups.chunk(2, dim=-1)
        return ((gates.float() + indexer.index_kpool_compress_ape).softmax(2).to(keys.dtype) * keys).sum(2)

    x, group = call.hidden_states, indexer.index_kpool
    q = indexer.wq_b(call.q_resid).unflatten(2, (-1, indexer.head_dim))
    states = torch.cat(
        (indexer.k_norm(indexer.wk(x)), functional.linear(x, indexer.index_kpool_compress_gate)), dim=-1
    )
    k = _pooled(indexer, stock, call, states, group, pool)
    return _Operands(
        q, k, _head_weights(indexer, x), indexer.index_topk, group, indexer.index_kpool_always_select_tail
    )


def _by_mean(indexer: Any, row: Indexer, stock: Mapping[str, Forward], call: Call) -> _Operands:
    cos, sin = call.position_embeddings
    width, rotate = indexer.index_head_dim, stock["apply_rotary_pos_emb"]
    heads = indexer.index_qk_proj(call.hidden_states).unflatten(2, (-1, width))
    q, k = heads.split([indexer.index_n_heads, 1], dim=2)

    def pool(groups: Tensor) -> Tensor:
        """A group is rotated as its first token is."""
        mean = indexer.k_layernorm(groups[..., :width].float().mean(2).to(k.dtype))
        first_cos, first_sin = groups[:, :, 0, width:].chunk(2, dim=-1)
        return rotate(mean[:, :, None], cos=first_cos, sin=first_sin, unsqueeze_dim=2)[:, :, 0]

    q = rotate(indexer.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)
    states = torch.cat((k[:, :, 0], *(table.expand(len(k), -1, -1) for table in (cos, sin))), dim=-1)
    keys = _pooled(indexer, stock, call, states, indexer.compress_ratio, pool)
    weights = q.new_full(q.shape[:3], width**-0.5, dtype=torch.float32)
    return _Operands(q, keys, weights, indexer.token_budget, indexer.compress_ratio, with_tail=True)


_OPERANDS = {"token": _by_token, "gated": _by_gated_sum, "mean": _by_mean}


def _token_places(counts: Tensor, tokens: int) -> Tensor:
    """[B, 1 + tokens]: -1, and then where each real token lies among the attention's keys."""
    counts = torch.atleast_2d(counts)
    numbers = torch.arange(-1, tokens, device=counts.device).expand(len(counts), -1).contiguous()
    return (torch.searchsorted(counts, numbers, right=True) - 1 + counts[0, 0]).int()


def _pick(operands: _Operands, counts: Tensor, backend: str) -> tuple[Tensor, IndexerInputs]:
    q, k, weights, budget, group, with_tail = operands
    q, k = same_dtype(q, k)
    first, seen = tokens_seen(counts, q.shape[1])
    layout = Layout(first=first // group, visible=seen // group)
    with spans_follow_from(counts, group):
        picks = tokens = lightning_indexer(q, k, weights, budget // group, layout=layout, backend=backend)
    if group > 1:
        members = torch.arange(group, device=q.device)
        tokens = functional.pad(
            (picks[..., None] * group + members).flatten(2).clamp(min=-1), (0, budget % group), value=-1
        )
        if with_tail:
            tail = (seen - seen % group)[..., None] + members[:-1]
            tokens = torch.cat((tokens, tail.masked_fill(tail >= seen[..., None], -1)), dim=2)
    places = _token_places(counts, (k.shape[1] + 1) * group)
    indexer_inputs = IndexerInputs(q, k, weights, picks, layout, places[:, 1:-group], (first, seen))
    return places.gather(1, tokens.flatten(1) + 1).view(tokens.shape), indexer_inputs


def build(stock: ModuleClass, patch: Patch) -> Forward:
    row, names, namespace = SPARSE[stock.__name__], parameters_of(stock.forward), globals_of(stock)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        given = by_name(names, args, kwargs)
        values: list[Any] = [given.get(name) for name in Call._fields]
        call, loss_context = Call(*values).detached(), given.get(KEYWORD)
        if given.get("cu_seq_lens_q") is not None:
            checked_offsets(given["cu_seq_lens_q"], call.hidden_states.shape[0] * call.hidden_states.shape[1])
        with torch.set_grad_enabled(loss_context is not None and torch.is_grad_enabled()):
            places, indexer_inputs = _pick(
                _OPERANDS[row.keys](self, row, namespace, call), call.attention_mask, patch.backend
            )
        if loss_context is not None:
            loss_context.indexer_inputs = indexer_inputs
        return places

    return restating(stock, forward, has_our_keywords)


def _group(indexer: Any) -> int:
    return getattr(indexer, "index_kpool", getattr(indexer, "compress_ratio", 1))


def _plain(child: Any) -> nn.Module:
    """Whatever wraps a projection is called as it is, so it is not under test."""
    child = unwrapped(child)
    if hasattr(child, "in_features"):
        child = nn.Linear(child.in_features, child.out_features, bias=False, device="meta")
    return probe.randomized(child, probe.draw_like)


def _probe(indexer: Any) -> None:
    stock, group = stock_class(indexer), _group(indexer)
    small = probe.randomized(
        indexer, probe.draw_like, {name: _plain(child) for name, child in own_children(indexer).items()}
    )
    small.index_topk = small.token_budget = 2 * group
    length = max(_PROBE_TOKENS, 12 * group)
    real = torch.arange(length) >= torch.tensor([[0], [3]])
    rotated = getattr(small, "qk_rope_head_dim", None) or getattr(small, "index_head_dim", 0) // 4 * 2
    hidden = (small.wk if hasattr(small, "wk") else small.index_qk_proj).in_features
    inputs = {
        "hidden_states": torch.randn(2, length, hidden),
        "q_resid": torch.randn(2, length, small.wq_b.in_features) if hasattr(small, "wq_b") else None,
        "position_embeddings": tuple(torch.randn(2, 2, length, rotated)),
        "position_ids": torch.arange(length).expand(2, -1) * 997,
        "attention_mask": functional.pad(real.cumsum(1), (1, 0)),
    }
    inputs = {name: value for name, value in inputs.items() if name in parameters_of(stock.forward)}
    want, got = stock.forward(small, **inputs), build(stock, Patch("reference"))(small, **inputs)
    # torch breaks ties as it likes, and with few heads several scores can be zero.
    same_form = (got.shape, got.dtype) == (want.shape, want.dtype)
    if not same_form or (got.sort().values == want.sort().values).all(2).float().mean() < 0.9:
        raise probe.mismatch()


def plan(indexer: Any, backend: str, probed: Probed) -> Patch:
    stock = stock_class(indexer)
    if unknown := set(parameters_of(stock.forward)) - {*Call._fields, "kwargs"}:
        raise probe.changed(f"its forward takes {min(unknown)}, which we do not know")
    if getattr(indexer, "index_topk", getattr(indexer, "token_budget", 0)) < _group(indexer):
        raise UnsupportedError("its budget is less than one group of tokens")
    probe.once(probed, (stock, getattr(indexer, "use_rope", True)), _probe, indexer)
    return Patch(backend)
