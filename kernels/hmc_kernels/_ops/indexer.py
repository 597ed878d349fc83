"""The lightning indexer. Its score of entry j is the sum over h of weights[h] * relu(<q[h], k[j]>)."""

import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.compare import Error, choices, measure
from hmc_kernels._core.dispatch import run_kernel, select
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.kernel import Kernel, Out
from hmc_kernels._core.keys import Keys, Queries
from hmc_kernels._core.operator import Needs, Operator
from hmc_kernels._core.records import Masked, NoGrad, Record, Tokens
from hmc_kernels._core.size_classes import FEW_QUERIES, is_decoding
from hmc_kernels._core.strides import Allocator
from hmc_kernels._ops.sparse_checks import CAUSAL, Batch, by_query
from hmc_kernels._options import Layout, require_counts
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.selection import Selection, chunks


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
    require_counts(top_k=top_k)
    out = LightningIndexer(
        q=q, k=k, weights=weights, top_k=top_k, scored=bool(return_scores), layout=layout
    ).apply(backend)
    return (out.picks, out.scores) if return_scores else out.picks


def dense_lightning_indexer_softmax_lse(
    q: Tensor, k: Tensor, weights: Tensor, *, layout: Layout = CAUSAL, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Each query's largest visible score, and the sum of exp(score - that): two float32 [B, S].

    Their log-sum-exp is the first plus the log of the second. A query that sees nothing gives (-inf, 0).
    """
    out = LightningIndexer(q=q, k=k, weights=weights, layout=layout).apply(backend)
    assert out.largest is not None and out.mass is not None
    return out.largest, out.mass


def check_indexer(q: Tensor, k: Tensor, weights: Tensor, layout: Layout, suffix: str) -> Batch:
    batch = Batch(f"q{suffix}", q, layout)
    batch.keys(f"k{suffix}", k, q.shape[-1])
    batch.by_query("weights", weights, "H", q.shape[-2])
    return batch


def scores_of(part: Selection, heads: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's ReLU [t, H, n], and their weighted sum [t, n] with -inf for what is not read."""
    by_head = part.scores(heads).relu_()
    return by_head, (weights.to(heads.dtype)[:, None] @ by_head)[:, 0].masked_fill_(~part.valid, -math.inf)


def statistics(scores: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    largest = functional.pad(scores, (0, 1), value=-math.inf).amax(1)
    return largest, (scores - largest[:, None]).exp().masked_fill_(~valid, 0).sum(1)


class Picks(Record):
    picks: Tokens[Tensor | None] = None  # [T, top_k] int32
    scores: Tokens[Masked[Tensor | None]] = None
    #: Of the softmax over each query's entries, [T].
    largest: Tokens[Masked[Tensor | None]] = None
    mass: Tokens[Tensor | None] = None


class IndexerCall(Kernel[Out]):
    task_tokens = 128

    q: Tokens[Tensor]  # [T, H, d]
    keys: Keys
    weights: Tokens[Tensor]  # [T, H]

    def _sample(self, draw: Draw, tokens: int, decoding: bool = False) -> Self:
        weights = draw.like(self.weights, tokens, self.q.shape[1], size=self.q.shape[1] ** -0.5)
        return draw.record(self, tokens, keys=draw.keys(self.keys, tokens, decoding), weights=weights)


class Indexer(IndexerCall[Picks]):
    name = "indexer"

    @without_autocast
    def reference(self, out: Picks) -> None:
        for chunk in chunks(self.q, self.keys):
            part = Selection(self.keys, chunk)
            _, summed = scores_of(part, widened(self.q[chunk]), self.weights[chunk])
            if out.largest is not None and out.mass is not None:
                out.largest[chunk], out.mass[chunk] = statistics(summed, part.valid)
            if out.picks is None:
                continue
            # A visible key whose score is -inf still ranks above a hidden one.
            ranks = summed.clamp(min=torch.finfo(summed.dtype).min).masked_fill_(~part.valid, -math.inf)
            order = ranks.argsort(dim=1, descending=True, stable=True)[:, : out.picks.shape[1]]
            local = (part.rows - self.keys.spans[chunk, :1]).masked_fill_(~part.valid, -1)
            spare = (0, out.picks.shape[1] - order.shape[1])
            out.picks[chunk] = functional.pad(local.gather(1, order), spare, value=-1)
            if out.scores is not None:
                out.scores[chunk] = functional.pad(summed.gather(1, order), spare, value=-math.inf)

    def sample_sizes(self) -> tuple[int, bool, torch.Size]:
        tokens = TOKENS if len(self.q) <= FEW_QUERIES else FEW_QUERIES + 4
        return tokens, is_decoding(self.keys), self.q.shape[1:]

    def sample(self, out: Picks, draw: Draw) -> tuple[Self, Picks]:
        tokens, decoding, _ = self.sample_sizes()
        picks, scores = draw.like(out.picks, tokens, 8), draw.like(out.scores, tokens, 8)
        return self._sample(draw, tokens, decoding), draw.record(out, tokens, picks=picks, scores=scores)

    def choice_errors(self, got: Picks, want: Picks, allowed: float) -> dict[str, Error]:
        """Entries count in any order. A choice is a near tie if their true scores are as good as the best."""
        if got.picks is None or want.picks is None:
            return {}

        def true_scores(indices: Tensor) -> Tensor:
            scores = torch.empty(indices.shape, dtype=torch.float64)
            call = replace(self, keys=self.keys._replace(indices=indices))
            call.reference(Picks(picks=torch.empty_like(indices), scores=scores))
            return scores

        picks, true_picks = got.picks.cpu().sort(1).values, want.picks.sort(1).values
        scores, best = true_scores(picks), true_scores(true_picks)
        margin = allowed * best.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        near = ((scores == best) | ((scores - best).abs() <= margin)).all(1)
        near &= ~((picks.diff(dim=1) == 0) & (picks[:, 1:] >= 0)).any(1)
        near &= (picks == -1).sum(1) == (true_picks == -1).sum(1)
        return {"picks": choices((picks != true_picks).any(1), near)}

    def sample_errors(self, got: Picks, want: Picks, allowed: float) -> list[Error]:
        """The best must come first, so each slot is judged by its entry's true score."""
        if got.picks is None or want.picks is None:
            return []
        rows, base = widened(self.keys.rows), self.keys.spans[:, :1]
        scores = (widened(self.weights)[:, None] @ (widened(self.q) @ rows.T).relu())[:, 0]
        own, true = (
            scores.gather(1, (base + picks).clamp(0, len(rows) - 1)).masked_fill(picks < 0, -math.inf)
            for picks in (got.picks, want.picks)
        )
        return [measure([own], [true], allowed, masked=True)]


class LightningIndexer(Operator[Picks]):
    """Without a `top_k`, it finds the statistics of the softmax."""

    name = "lightning_indexer"

    q: NoGrad[Tensor]
    k: NoGrad[Tensor]
    weights: NoGrad[Tensor]
    top_k: int | None = None
    scored: bool = False
    layout: Layout

    def check(self) -> None:
        check_indexer(self.q, self.k, self.weights, self.layout, "")

    def outputs(self, empty: Allocator, needs: Needs) -> Picks:
        q, queries = self.q, self.q.shape[:-2]
        if self.top_k is None:
            return Picks(largest=empty.wide(q, *queries), mass=empty.wide(q, *queries))
        shape = (*queries, self.top_k)
        return Picks(
            picks=empty(q, shape, torch.int32), scores=empty.wide(q, *shape) if self.scored else None
        )

    def run(self, out: Picks, backend: str) -> None:
        q, keys = self.q, Queries(self.q, self.layout).compressed(self.k, "indices", None)
        call = Indexer(q=by_query(q, q), keys=keys, weights=by_query(q, self.weights))
        run_kernel(call, by_query(q, out), select(backend, q))
