"""The lightning indexer and the statistics of its softmax. Heads and widths are filled up with zeros.

The reference keeps weights and scores in float32. The operator returns its scores in the queries' dtype, and
on A5 takes the weights in that dtype too, so that a near tie there may fall the other way.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import NpuKernel, fitting, is_half, not_empty, padded, unless
from hmc_kernels._backends.ascend.lists import round_up
from hmc_kernels._backends.ascend.runs import Runs, runs_of
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._core.kernel import Out
from hmc_kernels._ops.indexer import Indexer, IndexerCall, Picks

WIDTH = 128
STATISTICS = "npu_dense_lightning_indexer_softmax_lse"
_HEADS, _CAUSAL, _UNMASKED = (8, 16, 32, 64), 3, 0


def _operands(q: Tensor, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """`dtype` is that of the weights."""
    heads = fitting(q.shape[1], _HEADS)
    return [padded(q, heads, WIDTH), padded(rows[:, None], WIDTH), padded(weights.to(dtype), heads)]


def operands_in(runs: Runs, call: IndexerCall[Out], dtype: torch.dtype) -> list[Tensor]:
    return _operands(
        runs.of_queries(call.q), runs.of_keys(call.keys.rows), runs.of_queries(call.weights), dtype
    )


def lengths(runs: Runs) -> dict[str, Any]:
    """The keywords of the operators for training, which take their lengths as lists."""
    runs.require_trainable()
    return {"actual_seq_qlen": runs.query_ends, "actual_seq_klen": runs.key_ends, "layout": "TND"}


def _top_k(npu: Npu, call: Indexer, picks: Tensor, scores: Tensor | None) -> None:
    q, keys, top_k, plain = call.q, call.keys, picks.shape[1], call.keys.sequences
    dtype = q.dtype if npu.chip == "A5" else torch.float32
    count = top_k if top_k <= 2048 else round_up(top_k)
    options: dict[str, Any] = {"sparse_count": count, "return_value": scores is not None}
    options["sparse_mode"] = _UNMASKED if plain and not plain.causal else _CAUSAL
    runs, ends = Runs([], [], picks), None
    if plain and plain.query_offsets is None:
        given = [t.unflatten(0, (plain.count, -1)) for t in _operands(q, keys.rows, call.weights, dtype)]
    elif plain and plain.query_offsets is not None and plain.row_offsets is not None:
        # The lengths must not start with 0, so a sequence of one token goes before any empty one.
        given = [
            torch.cat((torch.zeros_like(t[:1]), t)) for t in _operands(q, keys.rows, call.weights, dtype)
        ]
        ends = (torch.stack((plain.query_offsets, plain.row_offsets)) + 1).int()
    else:
        runs = runs_of(keys)
        given, ends = operands_in(runs, call, dtype), runs.ends
    if ends is not None:
        options |= {"actual_seq_lengths_query": ends[0], "actual_seq_lengths_key": ends[1]}
        options |= {"layout_query": "TND", "layout_key": "TND"}
    results = npu.npu_lightning_indexer(*given, **options)
    _, begin, end = keys.spans[..., None].unbind(1)
    spare = torch.arange(top_k, device=q.device) >= end - begin
    for result, target, idle in zip(results, (picks, scores), (-1, -math.inf), strict=True):
        if target is not None:
            runs.put(result.reshape(-1, count)[-len(q) :, :top_k], target, idle)
            (target.add_(begin) if target is picks else target).masked_fill_(spare, idle)


def _indexer(npu: Npu, call: Indexer, out: Picks) -> None:
    if out.picks is not None:
        _top_k(npu, call, out.picks, out.scores)
    if out.largest is not None and out.mass is not None:
        options = lengths(runs := runs_of(call.keys))
        largest, mass = getattr(npu, STATISTICS)(*operands_in(runs, call, torch.float32), **options)
        runs.put(largest.flatten(), out.largest, -math.inf)
        runs.put(mass.flatten(), out.mass, 0)


def unsupported_operands(call: IndexerCall[Out]) -> str | None:
    _, heads, width = call.q.shape
    return unless(
        is_half(call.q),
        not_empty(call.q, call.keys.rows),
        (heads <= 64 and width <= WIDTH, "torch_npu's indexer takes up to 64 heads of 128 values"),
    )


def _unsupported_reason(npu: Npu, call: Indexer, out: Picks) -> str | None:
    return (
        unsupported_operands(call)
        or unless((out.picks is None or out.picks.shape[1] <= 8192, "torch_npu picks at most 8192 keys"))
        or (None if out.largest is None else npu.lacks(STATISTICS))
    )


KERNELS = (NpuKernel(Indexer, ("npu_lightning_indexer",), _indexer, _unsupported_reason),)
