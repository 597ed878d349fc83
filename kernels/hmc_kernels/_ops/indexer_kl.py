"""The KL loss that trains an indexer towards the main attention.

The loss is a sum over queries of KL(target ‖ softmax of the indexer's scores), and one pass gives it with its
three gradients. Shapes are those of `lightning_indexer` and `sparse_flash_mla`.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from hmc_kernels._core.dispatch import run_kernel, select
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.first_derivative import differentiable_once
from hmc_kernels._core.keys import MainAttention, Queries
from hmc_kernels._core.operator import Needs, Operator
from hmc_kernels._core.records import Masked, NoGrad, Record, Reduction, Tokens, map_tensors
from hmc_kernels._core.strides import EMPTY, Allocator
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.indexer import Indexer, IndexerCall, Picks, check_indexer, scores_of, statistics
from hmc_kernels._ops.mla import Mla
from hmc_kernels._ops.sparse_checks import CAUSAL, Batch, by_query
from hmc_kernels._options import Layout, require, require_counts
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.selection import Selection, chunks


def indexer_kl_loss(
    q: Tensor,
    k: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    lse: Tensor,
    *,
    scale: float,
    indices: Tensor | None = None,
    keys_per_entry: int = 1,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> Tensor:
    """The loss with autograd, over `indices` or else over all visible entries.

    The target is the main attention of q to k with this `lse`, summed over its heads and scaled to sum to 1.
    An entry of the indexer stands for `keys_per_entry` neighbouring rows of k. Gradients reach `q_index`,
    `k_index` and `weights` only.
    """
    batch = check_indexer(q_index, k_index, weights, layout, "_index")
    batch.indices("indices", indices)
    require_counts(keys_per_entry=keys_per_entry)
    _check_main(batch, q, k, k_index.shape[-2] * keys_per_entry, lse=lse)
    main = MainAttention(q, k, lse, scale, keys_per_entry)
    call = IndexerKlLoss(q=q_index, keys=k_index, weights=weights, indices=indices, main=main, layout=layout)
    return differentiable_once(call.apply(backend).loss, "indexer_kl")


def dense_lightning_indexer_grad_kl_loss(
    q: Tensor,
    k: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    index_max: Tensor,
    index_sum: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Over all visible entries: (d_q_index, d_k_index, d_weights, loss).

    `softmax_max` and `softmax_sum` [B, S, H] are the main attention's; its lse and ones do as well.
    `index_max` and `index_sum` come from `dense_lightning_indexer_softmax_lse`.
    """
    batch = check_indexer(q_index, k_index, weights, layout, "_index")
    batch.by_query("index_max", index_max, "")
    batch.by_query("index_sum", index_sum, "")
    with torch.no_grad():
        main = _main(batch, q, k, q_rope, k_rope, softmax_max, softmax_sum, k_index.shape[-2], scale)
        out = IndexerKlLoss(
            q=q_index,
            keys=k_index,
            weights=weights,
            main=main,
            largest=index_max,
            mass=index_sum,
            layout=layout,
        ).apply(backend)
    return out.grad_q, out.grad_keys, out.grad_weights, out.loss


def sparse_lightning_indexer_grad_kl_loss(
    q: Tensor,
    k: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Over the visible entries among `indices`: (d_q_index, d_k_index, d_weights, loss)."""
    batch = check_indexer(q_index, k_index, weights, layout, "_index")
    require(indices is not None, "the sparse loss needs indices")
    batch.indices("indices", indices)
    with torch.no_grad():
        main = _main(batch, q, k, q_rope, k_rope, softmax_max, softmax_sum, k_index.shape[-2], scale)
        out = IndexerKlLoss(
            q=q_index, keys=k_index, weights=weights, indices=indices, main=main, layout=layout
        ).apply(backend)
    return out.grad_q, out.grad_keys, out.grad_weights, out.loss


def sparse_lightning_indexer_kl_loss_grad(
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Towards a `target` for each slot: (d_q_index, d_k_index, d_weights, the indexer's softmax by slot).

    The target may sum to less than 1, as the `cmp_softmax_l1_norm` of `sparse_flash_mla_backward` does.
    """
    batch = check_indexer(q_index, k_index, weights, layout, "_index")
    require(indices is not None, "the sparse loss needs indices")
    batch.indices("indices", indices)
    batch.by_query("target", target, "K", indices.shape[-1])
    with torch.no_grad():
        out = IndexerKlLoss(
            q=q_index, keys=k_index, weights=weights, indices=indices, target=target, layout=layout
        ).apply(backend)
    assert out.shares is not None
    return out.grad_q, out.grad_keys, out.grad_weights, out.shares


def _check_main(batch: Batch, q: Tensor, k: Tensor, keys: int, **by_head: Tensor) -> None:
    batch.by_query("q", q, "H, d", None, None, dtypes=(batch.q.dtype,))
    require(q.shape[-2] > 0 and q.shape[-1] > 0, "q has no heads, or heads of width 0")
    batch.keys("k", k, q.shape[-1], keys)
    for name, tensor in by_head.items():
        batch.by_query(name, tensor, "H", q.shape[-2])


def _main(
    batch: Batch,
    q: Tensor,
    k: Tensor,
    q_rope: Tensor | None,
    k_rope: Tensor | None,
    largest: Tensor,
    mass: Tensor,
    keys: int,
    scale: float,
) -> MainAttention:
    _check_main(batch, q, k, keys, softmax_max=largest, softmax_sum=mass)
    if q_rope is not None or k_rope is not None:
        q_rope = batch.by_query("q_rope", q_rope, "H, r", q.shape[-2], None, dtypes=(q.dtype,))
        k_rope = batch.keys("k_rope", k_rope, q_rope.shape[-1], keys)
        q, k = torch.cat((q, q_rope), dim=-1), torch.cat((k, k_rope), dim=-1)
    return MainAttention(q, k, largest + mass.log(), scale, 1)


def _rebuild_target(part: Selection, main: MainAttention, chunk: slice) -> Tensor:
    heads, shift = widened(main.q[chunk]) * main.scale, main.log_sums[chunk, :, None]
    target = heads.new_zeros(part.valid.shape)
    for member in range(main.keys_per_entry):
        keys = part.take(main.keys, part.rows * main.keys_per_entry + member)
        target += (heads @ keys.mT).sub_(shift).exp_().sum(1)
    total = target.masked_fill_(~part.valid, 0).sum(1, keepdim=True)
    return target / total.masked_fill(total == 0, 1)


class KlOutputs(Record):
    grad_q: Tokens[NoGrad[Tensor]]
    grad_keys: Reduction[NoGrad[Tensor]]
    grad_weights: Tokens[NoGrad[Tensor]]
    loss: Reduction[Tensor]
    shares: Tokens[NoGrad[Tensor | None]] = None  # the indexer's softmax, by slot


class IndexerKl(IndexerCall[KlOutputs]):
    """It has a `target` for each slot, or rebuilds one from `main`. `largest` and `mass` save it a pass."""

    name = "indexer_kl"

    target: Tokens[Tensor | None] = None
    main: MainAttention | None = None
    largest: Tokens[Masked[Tensor | None]] = None
    mass: Tokens[Tensor | None] = None

    @without_autocast
    def reference(self, out: KlOutputs) -> None:
        totals = widened(torch.zeros_like(out.grad_keys))
        out.loss.zero_()
        widest = self.q if self.main is None else max(self.q, self.main.q, key=Tensor.numel)
        for chunk in chunks(widest, self.keys):
            part, heads = Selection(self.keys, chunk), widened(self.q[chunk])
            by_head, scores = scores_of(part, heads, self.weights[chunk])
            if self.target is not None:
                goal = self.target[chunk].to(heads.dtype).masked_fill(~part.valid, 0)
            else:
                assert self.main is not None
                goal = _rebuild_target(part, self.main, chunk)
            if self.largest is None or self.mass is None:
                largest, mass = statistics(scores, part.valid)
            else:
                largest, mass = self.largest[chunk], self.mass[chunk]
            log_shares = scores - (largest + mass.log())[:, None]
            share, total = log_shares.exp().masked_fill_(~part.valid, 0), goal.sum(1, keepdim=True)
            out.loss += (goal * ((goal / total).log() - log_shares)).masked_fill_(goal == 0, 0).sum()
            grad_scores = total * share - goal
            out.grad_weights[chunk] = (by_head @ grad_scores[..., None])[..., 0]
            grad_by_head = grad_scores[:, None] * self.weights[chunk, :, None].to(heads.dtype)
            out.grad_q[chunk] = part.weigh(grad_by_head.masked_fill_(by_head == 0, 0))
            part.add_to(totals, grad_by_head, heads)
            if out.shares is not None:
                out.shares[chunk] = share
        out.grad_keys.copy_(totals)

    def sample_sizes(self) -> Hashable:
        return self.q.shape[1:], self.main and self.main.q.shape[1:]

    def sample(self, out: KlOutputs, draw: Draw) -> tuple[Self, KlOutputs]:
        call = self._sample(draw, TOKENS)
        keys, slots = call.keys, () if call.keys.indices is None else call.keys.indices.shape
        if self.target is not None:
            call.target = draw.like(self.target, *slots).abs()
        if (main := self.main) is not None:
            q = draw.like(main.q, TOKENS, *main.q.shape[1:])
            rows = draw.like(main.keys, len(keys.rows) * main.keys_per_entry, q.shape[2])
            attended = Attended(out=torch.empty_like(q), log_sums=torch.empty(q.shape[:2]))
            first_of_each = keys._replace(rows=rows[:: main.keys_per_entry])
            Mla(q=q, original=first_of_each, scale=0.05).reference(attended)
            # As a window and sinks do, other keys take a share that differs from head to head.
            attended.log_sums += draw.like(attended.log_sums, *q.shape[:2]).abs()
            call.main = MainAttention(q, rows, attended.log_sums, 0.05, main.keys_per_entry)
        Indexer(q=call.q, keys=keys, weights=call.weights).reference(
            Picks(largest=call.largest, mass=call.mass)
        )
        grad_keys, shares = draw.like(out.grad_keys, *keys.rows.shape), draw.like(out.shares, *slots)
        return call, draw.record(out, grad_keys=grad_keys, shares=shares)


class IndexerKlLoss(Operator[KlOutputs]):
    """The kernel's call, before its layout has been reduced to spans. The public functions check it."""

    name = "indexer_kl"

    q: Tensor
    keys: Tensor
    weights: Tensor
    indices: Tensor | None = None
    target: NoGrad[Tensor | None] = None
    main: NoGrad[MainAttention | None] = None
    largest: NoGrad[Tensor | None] = None
    mass: NoGrad[Tensor | None] = None
    layout: Layout

    def outputs(self, empty: Allocator, needs: Needs) -> KlOutputs:
        return KlOutputs(
            grad_q=empty(self.q),
            grad_keys=empty(self.keys),
            grad_weights=empty(self.weights),
            loss=empty.wide(self.q),
            shares=None if self.target is None else empty.wide(self.q, *self.target.shape),
        )

    def run(self, out: KlOutputs, backend: str) -> None:
        q, wide = self.q, EMPTY.wide(self.q, *self.weights.shape)
        call = IndexerKl(
            q=by_query(q, q),
            keys=Queries(q, self.layout).compressed(self.keys, "indices", self.indices),
            weights=by_query(q, self.weights),
            target=by_query(q, self.target),
            main=by_query(q, self.main),
            largest=by_query(q, self.largest),
            mass=by_query(q, self.mass),
        )
        flat = KlOutputs(
            grad_q=by_query(q, out.grad_q),
            grad_keys=by_query(q, out.grad_keys),
            grad_weights=by_query(q, wide),
            loss=out.loss,
            shares=by_query(q, out.shares),
        )
        run_kernel(call, flat, select(backend, q))
        out.grad_weights.copy_(wide)

    def save_for_backward(self, out: KlOutputs, needs: Needs) -> object:
        return out.grad_q, out.grad_keys, out.grad_weights

    def backward(self, out: KlOutputs, grad: KlOutputs, needs: Needs, backend: str) -> KlOutputs:
        return map_tensors(lambda saved: saved * grad.loss, replace(out, shares=None))
