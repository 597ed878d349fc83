"""Dense attention. Its reference holds all the scores, so where ours is not fused, models use torch's own."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import check, check_rank
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.kernel import Matmul, Out
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.records import Masked, NoGrad, Parameter, Record, Reduction, Tokens, map_tensors
from hmc_kernels._core.strides import Allocator
from hmc_kernels._options import require
from hmc_kernels._reference.common import widened

#: Up to this many, the CPU's kernel reads the keys where they lie: kFewQueries in attention.h.
FEW_QUERIES = 16


def attention_size(queries: int) -> Matmul:
    return "few" if queries <= FEW_QUERIES else "many"


class Attended(Record):
    out: Tokens[Tensor]
    log_sums: Tokens[Masked[NoGrad[Tensor]]]  # of each query's softmax


class AttentionGradients(Record):
    grad_q: Tokens[Tensor]
    grad_k: Reduction[Tensor]
    grad_v: Reduction[Tensor]


class AttentionCall(KernelOperator[Out]):
    """softmax(scale * q kᵀ) v, as torch's `scaled_dot_product_attention` has it with grouped queries.

    `causal` lets query i see keys 0 to i. A query that sees nothing gives zeros. A sink is one more score,
    with no value.
    """

    q: Tokens[Tensor]  # [B, N, Q, D]
    k: Tensor  # [B, M, S, D], where M divides N
    v: Tensor  # [B, M, S, V]
    mask: Tokens[Tensor | None] = None  # bool [B, Q, S]
    sinks: Parameter[Masked[NoGrad[Tensor | None]]] = None  # [N]
    causal: bool
    scale: float

    def check(self) -> None:
        q, v = check_rank("q", self.q, "B, N, Q, D"), check_rank("v", self.v, "B, M, S, V")
        (batch, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
        check("k", self.k, "B, M, S, D", (batch, key_heads, keys, width), q, (q.dtype,))
        check("v", v, "B, M, S, V", (batch, key_heads, keys, value_width), q, (q.dtype,))
        require(q.numel() and v.numel(), "attention needs at least one query and one key")
        require(heads % key_heads == 0, f"{heads} query heads do not split among {key_heads} key heads")
        if self.mask is not None:
            check("mask", self.mask, "B, Q, S", (batch, queries, keys), q, (torch.bool,))
        if self.sinks is not None:
            check("sinks", self.sinks, "N", (heads,), q)

    def matmul(self) -> Matmul:
        return attention_size(self.q.shape[2])

    def _for_each_query_head(self, x: Tensor) -> Tensor:
        return widened(x).repeat_interleave(self.q.shape[1] // x.shape[1], dim=1)

    def _scores(self) -> Tensor:
        scores = widened(self.q) @ self._for_each_query_head(self.k).mT * self.scale
        if self.causal:
            scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
        return scores if self.mask is None else scores.masked_fill_(~self.mask[:, None], -torch.inf)

    def sample(self, out: Out, draw: Draw) -> tuple[Self, Out]:
        by_head = (replace(self, mask=None, sinks=None), out)
        call, out = map_tensors(lambda x: draw.like(x, 2, x.shape[1], TOKENS, *x.shape[3:]), by_head)
        sinks = draw.like(self.sinks, self.q.shape[1])
        return replace(call, mask=draw.like(self.mask, 2, TOKENS, TOKENS), sinks=sinks), out


class Attention(AttentionCall[Attended]):
    name = "attention"

    def outputs(self, empty: Allocator, needs: Needs) -> Attended:
        return Attended(
            out=empty.heads(self.q, self.v.shape[3]), log_sums=empty.wide(self.q, *self.q.shape[:3])
        )

    def reference(self, out: Attended) -> None:
        scores = self._scores()
        sums = scores.logsumexp(-1)
        if self.sinks is not None:
            sums = sums.logaddexp(self.sinks[:, None].to(sums))
        out.log_sums.copy_(sums.masked_fill(sums == -torch.inf, 0))
        out.out.copy_((scores - out.log_sums[..., None]).exp() @ self._for_each_query_head(self.v))

    def save_for_backward(self, out: Attended, needs: Needs) -> object:
        return self, out

    def backward(self, out: Attended, grad: Attended, needs: Needs, backend: str) -> AttentionGradients:
        return AttentionBackward(**vars(self), forward=out, grad_out=grad.out).apply(backend)


class AttentionBackward(AttentionCall[AttentionGradients]):
    name = "attention_backward"

    forward: Attended
    grad_out: Tokens[Tensor]

    def outputs(self, empty: Allocator, needs: Needs) -> AttentionGradients:
        return AttentionGradients(
            grad_q=empty.heads(self.q), grad_k=empty.heads(self.k), grad_v=empty.heads(self.v)
        )

    def reference(self, out: AttentionGradients) -> None:
        shares, grad = (self._scores() - self.forward.log_sums[..., None]).exp(), widened(self.grad_out)
        means = (grad * self.forward.out).sum(-1, keepdim=True)
        grad_scores = self.scale * shares * (grad @ self._for_each_query_head(self.v).mT - means)
        out.grad_q.copy_(grad_scores @ self._for_each_query_head(self.k))
        out.grad_k.copy_((grad_scores.mT @ widened(self.q)).unflatten(1, (self.k.shape[1], -1)).sum(2))
        out.grad_v.copy_((shares.mT @ grad).unflatten(1, (self.k.shape[1], -1)).sum(2))

    def sample(self, out: AttentionGradients, draw: Draw) -> tuple[Self, AttentionGradients]:
        call, out = super().sample(out, draw)
        call.cast_to(Attention).reference(call.forward)
        return call, out
