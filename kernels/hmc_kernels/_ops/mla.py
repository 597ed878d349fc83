"""Sparse flash MLA: attention whose keys have one head and are their own values."""

import math
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import check
from hmc_kernels._core.dispatch import run_kernel, select
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.kernel import Kernel, Out
from hmc_kernels._core.keys import Keys, Queries
from hmc_kernels._core.operator import Needs, Operator
from hmc_kernels._core.records import Masked, Parameter, Record, Reduction, Tokens, map_tensors
from hmc_kernels._core.size_classes import FEW_QUERIES
from hmc_kernels._core.strides import Allocator
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.sparse_checks import CAUSAL, Batch, by_query, same_under_autocast
from hmc_kernels._options import Layout, require
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.selection import Selection, chunks


def sparse_flash_mla(
    q: Tensor,
    ori_kv: Tensor | None,
    cmp_kv: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    window: tuple[int, int] = (-1, 0),
    scale: float | None = None,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attend to original keys, compressed keys and a sink under one softmax.

    q [B, S, H, d], ori_kv [B, Sk, d], cmp_kv [B, Sc, d] -> out [B, S, H, d], lse [B, S, H] in float32.
    A packed batch, which `layout` describes, has no B. Either kind of key may be None.

    A query reads the original keys that `ori_sparse_indices` [B, S, K] names, or else those from `window[0]`
    before it to `window[1]` after it, where -1 is no bound. It reads the compressed keys that `layout` makes
    visible: all, or those among `cmp_sparse_indices`. Indices count within the sequence, and -1 is a slot
    that is not used. `sinks` [H] are unscaled logits with no value. `scale` is d^-½ by default.

    A query with no keys gives zeros, and its sink or -inf as lse. Gradients reach q, the keys and the sinks
    from `out`; lse has none.
    """
    q, ori_kv, cmp_kv = same_under_autocast(q, ori_kv, cmp_kv)
    out = SparseFlashMla(
        q=q,
        original=ori_kv,
        compressed=cmp_kv,
        sinks=sinks,
        original_indices=ori_sparse_indices,
        compressed_indices=cmp_sparse_indices,
        window=window,
        scale=scale,
        layout=layout,
    ).apply(backend)
    return out.out, out.log_sums


def latent_attention(
    q: Tensor, kv: Tensor, indices: Tensor, values: int, *, sinks: Tensor | None, scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    """`sparse_flash_mla` in which only the first `values` columns of a key are its value."""
    q, kv = same_under_autocast(q, kv)
    out = SparseFlashMla(
        q=q, original=kv, sinks=sinks, original_indices=indices, values=values, scale=scale, layout=CAUSAL
    ).apply(backend)
    return out.out[..., :values], out.log_sums


def sparse_flash_mla_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    ori_kv: Tensor | None,
    cmp_kv: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    window: tuple[int, int] = (-1, 0),
    scale: float | None = None,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The backward of `sparse_flash_mla` without autograd, from the gradient of `out` and both results.

    Returns (dq, d_ori_kv, d_cmp_kv, d_sinks, ori_softmax_l1_norm, cmp_softmax_l1_norm). The last two are
    float32 and shaped like their indices. They hold each slot's probability, averaged over the heads and not
    renormalised. A result whose input is absent is empty.
    """
    call = SparseFlashMlaBackward(
        q=q,
        original=ori_kv,
        compressed=cmp_kv,
        sinks=sinks,
        original_indices=ori_sparse_indices,
        compressed_indices=cmp_sparse_indices,
        window=window,
        scale=scale,
        layout=layout,
        forward=Attended(out=out, log_sums=lse),
        grad_out=grad,
        shares=True,
    )
    with torch.no_grad():
        grads = call.apply(backend)
    d_ori, d_cmp = (q.new_empty(0) if t is None else t for t in (grads.grad_original, grads.grad_compressed))
    d_sinks, ori_shares, cmp_shares = (
        widened(q.new_empty(0)) if t is None else t
        for t in (grads.grad_sinks, grads.original_shares, grads.compressed_shares)
    )
    return grads.grad_q, d_ori, d_cmp, d_sinks, ori_shares, cmp_shares


def _finite(log_sums: Tensor) -> Tensor:
    """A query with no keys and no sink has -inf, which cannot be subtracted."""
    return log_sums.masked_fill(log_sums == -math.inf, 0)


class MlaGradients(Record):
    grad_q: Tokens[Tensor]
    grad_original: Reduction[Tensor | None] = None
    grad_compressed: Reduction[Tensor | None] = None
    grad_sinks: Reduction[Tensor | None] = None
    #: Each slot's probability, averaged over the heads.
    original_shares: Tokens[Tensor | None] = None
    compressed_shares: Tokens[Tensor | None] = None


class MlaCall(Kernel[Out]):
    task_tokens = 128

    q: Tokens[Tensor]  # [T, H, d]
    original: Keys | None
    compressed: Keys | None = None
    sinks: Parameter[Masked[Tensor | None]] = None
    scale: float

    def parts(self) -> list[Keys]:
        return [keys for keys in (self.original, self.compressed) if keys is not None]

    def unused(self, stored: str, outputs: Collection[str]) -> object:
        values = self.original and self.original.values
        return (..., slice(values, None)) if stored == "out" and values else None

    def sample_sizes(self) -> Hashable:
        return self.q.shape[1:], len(self.q) > FEW_QUERIES

    def _sample(self, draw: Draw) -> Self:
        """Many queries list most of their keys, as they do in a short sequence."""
        queries, slots = (FEW_QUERIES + 2, 32) if len(self.q) > FEW_QUERIES else (TOKENS, 8)
        original, compressed = (
            keys and draw.keys(keys, queries, slots=slots) for keys in (self.original, self.compressed)
        )
        return draw.record(self, queries, original=original, compressed=compressed, scale=1.0)


class Mla(MlaCall[Attended]):
    name = "mla"

    @without_autocast
    def reference(self, out: Attended) -> None:
        for chunk in chunks(self.q, *self.parts()):
            heads, total = widened(self.q[chunk]) * self.scale, out.log_sums[chunk]
            parts = [Selection(keys, chunk) for keys in self.parts()]
            scores = [part.hide(part.scores(heads), -math.inf) for part in parts]
            total[:] = -math.inf if self.sinks is None else self.sinks
            for by_head in scores:
                torch.logaddexp(total, by_head.logsumexp(2), out=total)
            result = torch.zeros_like(heads)
            for part, by_head in zip(parts, scores, strict=True):
                result += part.weigh(by_head.sub_(_finite(total)[..., None]).exp_())
            out.out[chunk] = result

    def sample(self, out: Attended, draw: Draw) -> tuple[Self, Attended]:
        call = self._sample(draw)
        return call, draw.record(out, len(call.q))


class MlaBackward(MlaCall[MlaGradients]):
    name = "mla_backward"

    forward: Attended
    grad_out: Tokens[Tensor]

    @without_autocast
    def reference(self, out: MlaGradients) -> None:
        sides = (
            (self.original, out.grad_original, out.original_shares),
            (self.compressed, out.grad_compressed, out.compressed_shares),
        )
        parts = [
            (keys, widened(torch.zeros_like(keys.rows)), grad, shares)
            for keys, grad, shares in sides
            if keys is not None
        ]
        if out.grad_sinks is not None:
            out.grad_sinks.zero_()
        for chunk in chunks(self.q, *self.parts()):
            heads, grads = widened(self.q[chunk]) * self.scale, widened(self.grad_out[chunk])
            shift, means = _finite(self.forward.log_sums[chunk]), (grads * self.forward.out[chunk]).sum(2)
            result = torch.zeros_like(heads)
            if self.sinks is not None and out.grad_sinks is not None:
                out.grad_sinks -= ((self.sinks - shift).exp() * means).sum(0)
            for keys, total, _, shares in parts:
                part = Selection(keys, chunk)
                share = part.hide(part.scores(heads).sub_(shift[..., None]), -math.inf).exp_()
                grad_scores = part.scores(grads).sub_(means[..., None]).mul_(share)
                result += part.weigh(grad_scores)
                part.add_to(total, torch.cat((grad_scores, share), dim=1), torch.cat((heads, grads), dim=1))
                if shares is not None:
                    shares[chunk] = share.mean(1)
            out.grad_q[chunk] = result * self.scale
        for _, total, grad, _ in parts:
            if grad is not None:
                grad.copy_(total)

    def sample(self, out: MlaGradients, draw: Draw) -> tuple[Self, MlaGradients]:
        return self._sample(draw).with_forward(out, draw)

    def with_forward(self, out: MlaGradients, draw: Draw) -> tuple[Self, MlaGradients]:
        """Completes a sample whose queries and keys are drawn."""
        call = replace(self, forward=draw.record(self.forward, len(self.q)))
        call.cast_to(Mla).reference(call.forward)
        if call.original and call.original.values:
            call.grad_out[..., call.original.values :] = 0
        given: dict[str, Any] = {}
        for name, keys in (("original", call.original), ("compressed", call.compressed)):
            if keys is not None:
                given[f"grad_{name}"] = draw.like(keys.rows, *keys.rows.shape)
            if keys is not None and keys.indices is not None:
                given[f"{name}_shares"] = draw.like(getattr(out, f"{name}_shares"), *keys.indices.shape)
        return call, draw.record(out, len(call.q), **given)


class SparseFlashMlaCall(Operator[Out]):
    """The kernel's call, before its layout has been reduced to spans."""

    q: Tensor
    original: Tensor | None
    compressed: Tensor | None = None
    sinks: Tensor | None = None
    original_indices: Tensor | None = None
    compressed_indices: Tensor | None = None
    values: int | None = None
    window: tuple[int, int] = (-1, 0)
    scale: float | None = None
    layout: Layout = CAUSAL

    def check(self) -> None:
        q, window, batch = self.q, self.window, Batch("q", self.q, self.layout)
        for part, keys, indices in (
            ("ori", self.original, self.original_indices),
            ("cmp", self.compressed, self.compressed_indices),
        ):
            if keys is not None:
                batch.keys(f"{part}_kv", keys, q.shape[-1])
            require(keys is not None or indices is None, f"{part}_sparse_indices needs {part}_kv")
            batch.indices(f"{part}_sparse_indices", indices)
        if self.sinks is not None:
            check("sinks", self.sinks, "H", q.shape[-2:-1], q)
        valid = isinstance(window, tuple | list) and len(window) == 2
        if not valid or not all(isinstance(side, int) and side >= -1 for side in window):
            raise ValueError(f"window must be two integers of at least -1, not {window!r}")
        if self.scale is not None and not -math.inf < self.scale < math.inf:
            raise ValueError(f"scale must be finite, not {self.scale}")

    def _kernel(self) -> Mla:
        queries, original, compressed = Queries(self.q, self.layout), None, None
        if self.original is not None:
            original = queries.original(self.original, self.original_indices, *self.window)
            original = original._replace(values=self.values)
        if self.compressed is not None:
            tokens = None if self.original is None else self.original.shape[-2]
            compressed = queries.compressed(
                self.compressed, "cmp_sparse_indices", self.compressed_indices, tokens
            )
        scale = self.q.shape[-1] ** -0.5 if self.scale is None else self.scale
        return Mla(
            q=self.q.flatten(0, -3), original=original, compressed=compressed, sinks=self.sinks, scale=scale
        )


class SparseFlashMla(SparseFlashMlaCall[Attended]):
    name = "sparse_flash_mla"

    def outputs(self, empty: Allocator, needs: Needs) -> Attended:
        return Attended(out=empty(self.q), log_sums=empty.wide(self.q, *self.q.shape[:-1]))

    def run(self, out: Attended, backend: str) -> None:
        run_kernel(self._kernel(), by_query(self.q, out), select(backend, self.q))

    def save_for_backward(self, out: Attended, needs: Needs) -> object:
        return self, out

    def backward(self, out: Attended, grad: Attended, needs: Needs, backend: str) -> MlaGradients:
        return SparseFlashMlaBackward(**vars(self), forward=out, grad_out=grad.out).apply(backend)


class SparseFlashMlaBackward(SparseFlashMlaCall[MlaGradients]):
    name = "sparse_flash_mla_backward"

    forward: Attended
    grad_out: Tensor
    shares: bool = False

    def check(self) -> None:
        super().check()
        q, batch = self.q, Batch("q", self.q, self.layout)
        for name, tensor in (("grad", self.grad_out), ("out", self.forward.out)):
            batch.by_query(name, tensor, "H, d", *q.shape[-2:], dtypes=(q.dtype,))
        batch.by_query("lse", self.forward.log_sums, "H", q.shape[-2])

    def outputs(self, empty: Allocator, needs: Needs) -> MlaGradients:
        def wide(like: Tensor | None) -> Tensor | None:
            return None if like is None else empty.wide(self.q, *like.shape)

        return MlaGradients(
            grad_q=empty(self.q),
            grad_original=None if self.original is None else empty(self.original),
            grad_compressed=None if self.compressed is None else empty(self.compressed),
            grad_sinks=wide(self.sinks),
            original_shares=wide(self.original_indices if self.shares else None),
            compressed_shares=wide(self.compressed_indices if self.shares else None),
        )

    def run(self, out: MlaGradients, backend: str) -> None:
        q = self.q
        call = MlaBackward(
            **vars(self._kernel()), forward=by_query(q, self.forward), grad_out=by_query(q, self.grad_out)
        )
        flat = map_tensors(
            lambda t: t.flatten(0, q.ndim - 3) if t.numel() else None, replace(out, grad_sinks=None)
        )
        flat.grad_q, flat.grad_sinks = by_query(q, out.grad_q), out.grad_sinks
        run_kernel(call, flat, select(backend, q))
