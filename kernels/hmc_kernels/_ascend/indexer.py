"""The lightning indexer and the statistics of its softmax. Heads and widths are filled up with zeros."""

import math
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._ascend.recipes import Recipe, fitting, is_half, not_empty, padded, unless
from hmc_kernels._ascend.runs import Runs, runs_of
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._keys import Keys

WIDTH = 128
STATISTICS = "npu_dense_lightning_indexer_softmax_lse"
_HEADS, _CAUSAL, _UNMASKED = (8, 16, 32, 64), 3, 0


def operands(q: Tensor, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """`dtype` is that of the weights."""
    heads = fitting(q.shape[1], _HEADS)
    return [padded(q, heads, WIDTH), padded(rows[:, None], WIDTH), padded(weights.to(dtype), heads)]


def operands_in(runs: Runs, q: Tensor, keys: Keys, weights: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return operands(runs.of_queries(q), runs.of_keys(keys.rows), runs.of_queries(weights), dtype)


def lengths(runs: Runs) -> dict[str, Any]:
    """The keywords of the operators for training, which take their lengths as lists."""
    runs.require_trainable()
    return {"actual_seq_qlen": runs.query_ends, "actual_seq_klen": runs.key_ends, "layout": "TND"}


def _top_k(npu: Npu, q: Tensor, keys: Keys, weights: Tensor, picks: Tensor, scores: Tensor | None) -> None:
    top_k, plain = picks.shape[1], keys.sequences
    dtype = q.dtype if npu.chip == "A5" else torch.float32
    count = top_k if top_k <= 2048 else -(-top_k // 1024) * 1024
    options: dict[str, Any] = {"sparse_count": count, "return_value": scores is not None}
    options["sparse_mode"] = _UNMASKED if plain and not plain.causal else _CAUSAL
    runs, ends = Runs([], [], picks), None
    if plain and not plain.offsets:
        given = [t.unflatten(0, (plain.count, -1)) for t in operands(q, keys.rows, weights, dtype)]
    elif plain and plain.offsets:
        # The lengths must not start with 0, so a sequence of one token goes before any empty one.
        given = [torch.cat((torch.zeros_like(t[:1]), t)) for t in operands(q, keys.rows, weights, dtype)]
        ends = (torch.stack(plain.offsets) + 1).int()
    else:
        runs = runs_of(keys)
        given, ends = operands_in(runs, q, keys, weights, dtype), runs.ends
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


def _indexer(npu: Npu, q: Tensor, keys: Keys, weights: Tensor, **outputs: Tensor) -> None:
    if "picks" in outputs:
        _top_k(npu, q, keys, weights, outputs["picks"], outputs.get("scores"))
        return
    runs = runs_of(keys)
    options = lengths(runs)
    largest, mass = getattr(npu, STATISTICS)(*operands_in(runs, q, keys, weights, torch.float32), **options)
    runs.put(largest.flatten(), outputs["largest"], -math.inf)
    runs.put(mass.flatten(), outputs["mass"], 0)


def limit(npu: Npu, q: Tensor, keys: Keys, weights: Tensor, **outputs: Tensor) -> str | None:
    return unless(
        is_half(q),
        not_empty(q, keys.rows),
        (q.shape[1] <= 64 and q.shape[2] <= WIDTH, "torch_npu's indexer takes up to 64 heads of 128 values"),
        ("picks" not in outputs or outputs["picks"].shape[1] <= 8192, "torch_npu picks at most 8192 keys"),
    ) or (npu.lacks(STATISTICS) if "largest" in outputs else None)


RECIPES = {"indexer": Recipe(("npu_lightning_indexer",), _indexer, limit)}
