"""Indexers and DeepSeek-V4's attention, as stages. They share their projections with the patched modules."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._interface import Compress, Indexer, Keys, Moving, NoStageError, Picks, Recorder
from hmc_patches.core import probe
from hmc_patches.core.children import child_unsupported_reason
from hmc_patches.core.forwards import by_name, globals_of, parameters_of
from hmc_patches.core.state import Forward, backend_of
from hmc_patches.core.swap import stock_class
from hmc_patches.decoding.attention import attend_sparsely, cached_keys
from hmc_patches.decoding.cache import Entries, KeysAndValues, RecordedCache, Rows
from hmc_patches.decoding.step import Step
from hmc_patches.families.architectures import SPARSE
from hmc_patches.modules.sparse import indexers, v4_attention, v4_compression
from hmc_patches.modules.sparse.common import call_unsupported_reason


def _require_recorded(cache: object) -> RecordedCache:
    if not isinstance(cache, RecordedCache):
        raise NoStageError("its attention is not given the cache")
    return cache


def _append(cache: RecordedCache, index: int, name: str, ratio: int, new: Tensor) -> Keys:
    entries = cache.add(Entries, index, name, ratio, new)
    rows = entries.append(cache.recorder, cache.step, new)
    return Keys(rows, cache.integers(entries.spans), None, math.ceil(cache.step.total / ratio))


def _pick(cache: RecordedCache, q: Tensor, keys: Keys, weights: Tensor, top_k: int) -> Tensor:
    """[B * Q, top_k] int32"""
    call = Indexer(q=q.to(keys.rows.dtype).flatten(0, 1), keys=keys, weights=weights.flatten(0, 1))
    picks = q.new_empty(len(call.q), top_k, dtype=torch.int32)
    cache.recorder.run(call, Picks(picks=picks))
    return picks


def index_tokens(indexer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The forward of an indexer that has a key for each real token."""
    stock = stock_class(indexer)
    given, row = by_name(parameters_of(stock.forward), args, kwargs), SPARSE[stock.__name__]
    if row.keys != "token":
        raise NoStageError("its indexer pools its keys")
    values: list[Any] = [given.get(name) for name in indexers.Call._fields]
    call, cache = indexers.Call(*values), _require_recorded(given.get("cache"))
    q, k, weights = indexers.project_tokens(indexer, row, globals_of(stock), call)
    keys = _append(cache, indexer.layer_idx, "indexer", 1, k)
    picks = _pick(cache, q, keys, weights, indexer.index_topk).unflatten(0, q.shape[:2])
    padding = cache.integers(lambda step: [[[pad]] for pad in step.padding], "padding")
    return (picks + (picks + 1).clamp(max=1) * padding).int()  # an unused slot stays -1


class Tail(Rows):
    """The tokens of a compressor's last groups. As in stock, each step makes a new tensor of them."""

    def __init__(
        self, recorder: Recorder, step: Step, index: int, name: str, ratio: int, like: Tensor
    ) -> None:
        super().__init__(recorder, step, index, 2)
        self._name, self._ratio, self._form = name, ratio, (like.shape, like.dtype)
        self.window = like

    def prepare(self, step: Step, variables: list[int]) -> bool:
        tail = getattr(self.layer(step), "compression_tails", {}).get(self._name)
        if type(tail) is not Tensor or not tail.is_cpu or (tail.shape, tail.dtype) != self._form:
            return False
        tails = step.values[self] = tail.contiguous(), tail.new_empty(tail.shape)
        variables[self._variables.start : self._variables.stop] = map(Tensor.data_ptr, tails)
        return True

    def tails(self, recorder: Recorder, step: Step) -> list[Tensor]:
        return [
            recorder.add_moving(x, Moving(at))
            for x, at in zip(step.values[self], self._variables, strict=True)
        ]

    def commit(self, step: Step) -> None:
        layer, tail = self.layer(step), step.values[self][1]
        layer.compression_tails[self._name] = tail
        if layer.record_past:  # for `crop`
            counts = torch.tensor(
                [range(step.past - pad, step.total - pad + 1) for pad in step.padding], device="cpu"
            )
            groups = self.window.unfold(1, tail.shape[1], self._ratio).mT[:, :-1]
            layer.compression_history[self._name].append(
                (self._ratio, counts, torch.cat((groups, tail[:, None]), 1))
            )


@functools.cache
def _check_compression(compress_kv: Forward, overlap: int) -> None:
    """Raises unless our kernel leaves the entries and the tail that stock's function does."""
    with probe.probing(), torch.no_grad():
        (kv, gate), bias = torch.randn(2, 1, 11, 4), torch.randn(3, 4)
        tail = compress_kv(kv[:, :2], gate[:, :2], bias, torch.arange(3)[None], overlap_groups=overlap)[2]
        for start, end in ((2, 7), (7, 11)):
            new, counts = (kv[:, start:end], gate[:, start:end]), torch.arange(end + 1)[None]
            call = Compress(kv=new[0], gate=new[1], position_bias=bias, counts=counts[:, start], tail=tail)
            call.reference(out := call.outputs())
            entries, positions, tail, groups = compress_kv(
                *new, bias, counts, tail=tail, overlap_groups=overlap
            )
            complete = end // 3 - start // 3
            got = (
                out.entries[:, :complete],
                out.next_tail,
                out.window.unfold(1, tail.shape[1], 3).mT[:, :-1],
            )
            same = map(
                functools.partial(torch.allclose, atol=1e-5), got, (entries[:, :complete], tail, groups)
            )
            if not all(same) or positions[0, 0] != start // 3 * 3:
                raise probe.mismatch()


def _entries(cache: RecordedCache, module: Any, name: str, x: Tensor) -> Keys:
    """Of a compressor or its indexer."""
    recorder, ratio, overlap = cache.recorder, module.compress_rate, getattr(module, "overlap_groups", 1)
    with recorder.paused():
        _check_compression(globals_of(stock_class(module))["compress_kv"], overlap)
    kv, gate = module.kv_proj(x), module.gate_proj(x)
    like = kv.new_empty(len(kv), (1 + overlap) * ratio, 2 * kv.shape[2])
    source = cache.add(Tail, module.layer_idx, name, ratio, like)
    tail, next_tail = source.tails(recorder, cache.step)
    call = Compress(
        kv=kv, gate=gate, position_bias=module.position_bias, counts=cache.counts()[:, 0], tail=tail
    )
    call.check()
    out = call.outputs()
    out.next_tail, source.window = next_tail, recorder.add_input(out.window)
    entries, count = module.kv_norm(recorder.run(call, out).entries), out.entries.shape[1]

    def first_tokens(step: Step) -> list[list[int]]:
        return [[((step.past - pad) // ratio + e) * ratio for e in range(count)] for pad in step.padding]

    positions = cache.integers(first_tokens, ("first tokens", ratio))
    entries = v4_compression.rotated(module, entries[:, :, None], positions, backend_of(module))[:, :, 0]
    return _append(cache, module.layer_idx, name, ratio, entries)


def _window_spans(rows: KeysAndValues, window: int, step: Step) -> list[tuple[int, int, int]]:
    capacity, read = rows.extent(step)
    first = step.total - read
    return [
        (b * capacity, max(pad, position - window + 1, first) - first, position + 1 - first)
        for b, pad in enumerate(step.padding)
        for position in range(step.past, step.total)
    ]


def attend_v4(
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: object,
    cache: object = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    cache, backend, compressor = _require_recorded(cache), backend_of(attention), attention.compressor
    if reason := call_unsupported_reason(attention, kwargs):
        raise NoStageError(reason)
    if not getattr(attention.config, "is_causal", True):
        raise NoStageError("it is not causal")
    tables, compressed = position_embeddings[attention.rope_layer_type], None
    q_residual, q, kv = v4_attention.project_inputs(attention, hidden_states, tables, backend)
    keys, _ = cache.update(kv, kv, attention.layer_idx)
    spans = functools.partial(_window_spans, keys.rows, attention.config.sliding_window)
    original = cached_keys(keys, kv.shape[3], spans)
    if compressor is not None:
        compressed = _entries(cache, compressor, "compressor", hidden_states)
        if (indexer := compressor.indexer) is not None:
            if reason := child_unsupported_reason("scorer", indexer.scorer):
                raise NoStageError(reason)
            index_keys = _entries(cache, indexer, "indexer", hidden_states)
            index_q, weights = v4_compression.project_queries(
                indexer, hidden_states, q_residual, position_ids, backend
            )
            compressed = compressed._replace(
                indices=_pick(cache, index_q, index_keys, weights, indexer.index_topk)
            )
    if any(part is not None and part.rows.dtype != q.dtype for part in (original, compressed)):
        raise NoStageError("its queries and keys differ in their dtypes")
    out = attend_sparsely(cache, q, original, compressed, sinks=attention.sinks, scale=attention.scaling)
    return v4_attention.project_output(attention, out, tables, backend), None
