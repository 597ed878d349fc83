"""The lightning indexer. Its score of entry j is the sum over h of weights[h] * relu(<q[h], k[j]>)."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._keys import Queries
from hmc_kernels._ops.operator import Operator
from hmc_kernels._ops.sparse_checks import CAUSAL, Batch, new_wide
from hmc_kernels._options import Layout, require_count


def lightning_indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    return_scores: bool = False,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> Any:
    """Each query's `top_k` visible entries with the largest scores, best first.

    q [B, S, H, d], k [B, Sc, d], weights [B, S, H] -> indices [B, S, top_k] int32, and on request their
    float32 scores. A packed batch has no B. Slots that are left over hold -1 and -inf. Ties go to the lower
    index, and NaN ranks first. It has no gradient, and never stores the scores of each head.
    """
    check_indexer(q, k, weights, layout, backend, names="")
    require_count("top_k", top_k)
    indices, scores = _top_k(q.detach(), k.detach(), weights.detach(), top_k, return_scores, backend, layout)
    return (indices, scores) if return_scores else indices


def dense_lightning_indexer_softmax_lse(
    q: Tensor, k: Tensor, weights: Tensor, *, layout: Layout = CAUSAL, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Each query's largest visible score, and the sum of exp(score - that): two float32 [B, S].

    Their log-sum-exp is the first plus the log of the second. A query that sees nothing gives (-inf, 0).
    """
    check_indexer(q, k, weights, layout, backend, names="")
    return _softmax(q.detach(), k.detach(), weights.detach(), backend, layout)


def check_indexer(q: Tensor, k: Tensor, weights: Tensor, layout: Layout, backend: str, names: str) -> Batch:
    batch = Batch(f"q{names}", q, layout, backend)
    batch.keys(f"k{names}", k, q.shape[-1])
    batch.by_query("weights", weights, "H", q.shape[-2])
    return batch


def _launch(
    outputs: dict[str, Tensor], q: Tensor, k: Tensor, weights: Tensor, backend: str, layout: Layout
) -> None:
    keys = Queries(q, layout).compressed(k, "indices", None)
    flat = {name: tensor.flatten(0, q.ndim - 3) for name, tensor in outputs.items()}
    select(backend, q).indexer(q.flatten(0, -3), keys, weights.flatten(0, -2), **flat)


def _fake_top_k(
    q: Tensor, k: Tensor, weights: Tensor, top_k: int, scored: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = (*q.shape[:-2], top_k)
    return q.new_empty(shape, dtype=torch.int32), new_wide(q, *(shape if scored else [0]))


def _run_top_k(
    q: Tensor, k: Tensor, weights: Tensor, top_k: int, scored: bool, *args: Any
) -> tuple[Tensor, Tensor]:
    picks, scores = _fake_top_k(q, k, weights, top_k, scored)
    _launch({"picks": picks, "scores": scores} if scored else {"picks": picks}, q, k, weights, *args)
    return picks, scores


def _fake_softmax(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return new_wide(q, *q.shape[:-2]), new_wide(q, *q.shape[:-2])


def _run_softmax(*args: Any) -> tuple[Tensor, Tensor]:
    largest, mass = _fake_softmax(*args)
    _launch({"largest": largest, "mass": mass}, *args)
    return largest, mass


_INPUTS, _PAIR = "Tensor q, Tensor k, Tensor weights", "(Tensor, Tensor)"
_top_k = Operator(
    "lightning_indexer",
    f"{_INPUTS}, int top_k, bool scored, str backend",
    Layout,
    _PAIR,
    _run_top_k,
    _fake_top_k,
)
_softmax = Operator("indexer_softmax", f"{_INPUTS}, str backend", Layout, _PAIR, _run_softmax, _fake_softmax)
