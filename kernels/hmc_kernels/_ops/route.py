"""The gate."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.checks import FLOATS, INTEGERS, check, check_rank, check_type
from hmc_kernels._core.compare import TOLERANCE, Error, choices, measure
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.records import Masked, NoGrad, Parameter, Record, Tokens
from hmc_kernels._core.strides import EMPTY, Allocator
from hmc_kernels._options import Routing, require
from hmc_kernels._reference.common import check_ids, widened

#: What a logit must move by to pass the rounding of a float32 score and its bias.
_LEAST_NUDGE = 1e-4
_SCORE_STAGES = dict.fromkeys(("softplus", "sigmoid", "softmax"), "logits")


def route(
    logits: Tensor,
    routing: Routing,
    *,
    bias: Tensor | None = None,
    vision_bias: Tensor | None = None,
    vision_mask: Tensor | None = None,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Pick each token's experts, and weigh them.

    logits [T, E] -> weights [T, K] in `dtype` (by default the logits'), indices [T, K] int64, best first.

    `bias` [E] steers the choice and never the weights. Where the bool `vision_mask` [T] is set, `vision_bias`
    [E] takes its place. With `hash_table` [vocabulary, K] and `token_ids` [T], the experts are looked up
    instead of chosen. Ties go to the lower expert id, and NaN ranks first, so ids are always valid and a NaN
    stays visible in the weights. T may be 0. Gradients reach `logits` only.
    """
    out = Route(
        logits=logits,
        bias=bias,
        vision_bias=vision_bias,
        vision_mask=vision_mask,
        hash_table=hash_table,
        token_ids=token_ids,
        dtype=dtype or check_rank("logits", logits, "T, E").dtype,
        routing=routing,
    ).apply(backend)
    return out.weights, out.indices


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.score == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if routing.score == "sigmoid" else functional.softplus(logits).sqrt()


def _best(values: Tensor, count: int) -> Tensor:
    """A stable sort, because `topk` has no rule for ties."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def _limit_to_groups(choice: Tensor, routing: Routing) -> Tensor:
    grouped = choice.unflatten(1, (routing.groups, -1))  # [T, groups, size]
    ratings = grouped.topk(routing.group_top).values.sum(-1)
    dropped = torch.ones_like(ratings, dtype=torch.bool).scatter_(
        1, _best(ratings, routing._kept_groups), False
    )
    return grouped.masked_fill(dropped[..., None], routing.group_fill).flatten(1)


class Routes(Record):
    weights: Tokens[Tensor]  # [T, K]
    indices: Tokens[NoGrad[Tensor]]


class RouteGradients(Record):
    grad_logits: Tokens[Tensor]


class Route(KernelOperator[Routes]):
    name = "route"
    task_tokens = 32  # kTokensPerTask in csrc/ops
    stages = {
        **_SCORE_STAGES,
        "sqrt": "",
        "add_bias": "bias vision_bias vision_mask",
        "hash": "hash_table token_ids | indices",
        **dict.fromkeys(("topk", "gather", "cast_index"), "indices"),
        **dict.fromkeys(("reduce_sum", "add_epsilon", "div"), ""),
        "mul_scale": "weights",
    }

    logits: Tokens[Masked[Tensor]]
    bias: Parameter[Masked[NoGrad[Tensor | None]]] = None
    vision_bias: Parameter[Masked[NoGrad[Tensor | None]]] = None
    vision_mask: Tokens[Tensor | None] = None
    hash_table: Parameter[Tensor | None] = None
    token_ids: Tokens[Tensor | None] = None
    dtype: torch.dtype
    routing: Routing

    def check(self) -> None:
        check_type("routing", self.routing, Routing)
        logits, table = check_rank("logits", self.logits, "T, E"), self.hash_table
        tokens, experts = logits.shape
        self.routing._check_fits(experts)
        if self.dtype not in FLOATS or (self.dtype == torch.float64 and logits.dtype != self.dtype):
            raise TypeError(
                f"dtype must be bfloat16, float16, float32 or that of the logits, not {self.dtype}"
            )
        for name, values in (("bias", self.bias), ("vision_bias", self.vision_bias)):
            if values is not None:
                check(name, values, "E", (experts,), logits)
                require(table is None, "hash routing makes no choice, so it takes no bias")
        if self.vision_mask is not None:
            check("vision_mask", self.vision_mask, "T", (tokens,), logits, (torch.bool,))
        require(
            (table is None) == (self.token_ids is None), "hash routing needs both hash_table and token_ids"
        )
        if table is not None:
            check_rank("hash_table", table, "vocabulary, K", INTEGERS)
            check("hash_table", table, "vocabulary, K", (len(table), self.routing.top_k), logits, INTEGERS)
            check("token_ids", self.token_ids, "T", (tokens,), logits, INTEGERS)

    def outputs(self, empty: Allocator, needs: Needs) -> Routes:
        shape = (self.logits.shape[0], self.routing.top_k)
        return Routes(
            weights=empty(self.logits, shape, self.dtype), indices=empty(self.logits, shape, torch.int64)
        )

    def _choose(self, scores: Tensor) -> Tensor:
        logits, routing, bias = self.logits, self.routing, self.bias
        if self.hash_table is not None and self.token_ids is not None:
            check_ids("token id", self.token_ids, len(self.hash_table))
            check_ids("hash_table's expert id", indices := self.hash_table[self.token_ids], logits.shape[1])
            return indices
        if routing.round_scores:
            choice = logits if routing.select_on_logits else _scores(logits, routing)
        else:
            choice = widened(logits) if routing.select_on_logits else scores
        if self.vision_bias is not None and self.vision_mask is not None:
            bias = torch.where(self.vision_mask[:, None], self.vision_bias, 0 if bias is None else bias)
        if bias is not None:
            choice = choice + bias
        if routing._kept_groups < routing.groups:
            choice = _limit_to_groups(choice, routing)
        return _best(choice, routing.top_k)

    def reference(self, out: Routes) -> None:
        routing, scores = self.routing, _scores(widened(self.logits), self.routing)
        weights = scores.gather(1, out.indices.copy_(self._choose(scores)))
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + routing.epsilon).clamp(min=routing.min_sum)
        torch.mul(weights, routing.scale, out=out.weights)

    def save_for_backward(self, out: Routes, needs: Needs) -> object:
        return self.logits, out.indices

    def backward(self, out: Routes, grad: Routes, needs: Needs, backend: str) -> RouteGradients:
        call = RouteBackward(
            logits=self.logits, indices=out.indices, grad_weights=grad.weights, routing=self.routing
        )
        return call.apply(backend)

    def sample(self, out: Routes, draw: Draw) -> tuple[Self, Routes]:
        tokens, experts = 4 * TOKENS, self.logits.shape[1]
        call = draw.record(
            self,
            tokens,
            bias=draw.like(self.bias, experts, size=0.1),
            vision_bias=draw.like(self.vision_bias, experts, size=0.1),
            hash_table=draw.integers(self.hash_table, experts, 9, self.routing.top_k),
            token_ids=draw.integers(self.token_ids, 9, tokens),
        )
        return call, draw.record(out, tokens)

    def choice_errors(self, got: Routes, want: Routes, allowed: float) -> dict[str, Error]:
        """Experts count in any order. A near tie is a choice that the reference makes once it is favoured."""
        (picks, order), (true_picks, true_order) = got.indices.cpu().sort(1), want.indices.sort(1)
        differ, logits, rounding = (picks != true_picks).any(1), self.logits, TOLERANCE[self.logits.dtype]
        favour = torch.full_like(logits, -1).scatter_(1, picks.clamp(0, logits.shape[1] - 1), 1)
        least = rounding if self.routing.round_scores else _LEAST_NUDGE
        nudged = replace(self, logits=logits + favour * (least + rounding * logits.abs().nan_to_num(0, 0)))
        nudged.reference(again := self.outputs(EMPTY, ()))
        weights, true_weights = got.weights.cpu().gather(1, order), want.weights.gather(1, true_order)
        return {
            "weights": measure([weights[~differ]], [true_weights[~differ]], allowed),
            "indices": choices(differ, (again.indices.sort(1).values == picks).all(1)),
        }

    def sample_errors(self, got: Routes, want: Routes, allowed: float) -> list[Error]:
        """Unless scores are rounded, logits of 16 bits explain no more of a choice than float32 ones."""
        call = self if self.routing.round_scores else replace(self, logits=widened(self.logits))
        return [call.choice_errors(got, want, allowed)["indices"]]


class RouteBackward(KernelOperator[RouteGradients]):
    name = "route_backward"
    task_tokens = Route.task_tokens
    stages = {
        **_SCORE_STAGES,
        "normalize_grad": "grad_weights indices",
        "scatter": "indices",
        "score_grad": "logits grad_logits",
    }

    logits: Tokens[Masked[Tensor]]
    indices: Tokens[Tensor]
    grad_weights: Tokens[Tensor]
    routing: Routing

    def check(self) -> None:
        self.routing._check_fits(self.logits.shape[1])

    def outputs(self, empty: Allocator, needs: Needs) -> RouteGradients:
        return RouteGradients(grad_logits=empty(self.logits))

    def reference(self, out: RouteGradients) -> None:
        z, routing, indices = widened(self.logits), self.routing, self.indices
        scores = _scores(z, routing)
        grad = self.grad_weights.to(z.dtype) * routing.scale
        if routing.normalize:
            picked = scores.gather(1, indices)
            total = picked.sum(-1, keepdim=True) + routing.epsilon
            divisor = total.clamp(min=routing.min_sum)
            # Dividing twice, because the divisor's square can underflow.
            shared = (grad * (picked / divisor)).sum(-1, keepdim=True).masked_fill(total < routing.min_sum, 0)
            grad = (grad - shared) / divisor
        grad = torch.zeros_like(scores, memory_format=torch.contiguous_format).scatter_add_(1, indices, grad)
        if routing.score == "softmax":
            grad = (grad - (grad * scores).sum(-1, keepdim=True)) * scores
        elif routing.score == "sigmoid":
            grad = grad * scores * (-z).sigmoid()
        else:  # where the score underflows to 0, autograd would give NaN
            grad = (grad * (z.sigmoid() / (2 * scores))).masked_fill(scores == 0, 0)
        out.grad_logits.copy_(grad)

    def sample(self, out: RouteGradients, draw: Draw) -> tuple[Self, RouteGradients]:
        order = draw.like(self.logits, TOKENS, self.logits.shape[1]).argsort(1)
        indices = order[:, : self.routing.top_k].contiguous()
        indices[0, -1] = indices[0, 0]  # a hash table may name an expert twice
        return draw.record(self, indices=indices), draw.record(out)
