"""The gate operator."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, select
from hmc_kernels._ops.checks import FLOATS, INTEGERS, check, check_rank, check_type
from hmc_kernels._ops.operator import Operator
from hmc_kernels._options import Routing, require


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
    check_backend(backend)
    check_type("routing", routing, Routing)
    check_rank("logits", logits, "T, E")
    tokens, experts = logits.shape
    routing._check_fits(experts)
    dtype = dtype or logits.dtype
    if dtype not in FLOATS or (dtype == torch.float64 and logits.dtype != dtype):
        raise TypeError(f"dtype must be bfloat16, float16, float32 or that of the logits, not {dtype}")
    for name, values in (("bias", bias), ("vision_bias", vision_bias)):
        if values is not None:
            check(name, values, "E", (experts,), logits)
    if vision_mask is not None:
        check("vision_mask", vision_mask, "T", (tokens,), logits, (torch.bool,))
    require((hash_table is None) == (token_ids is None), "hash routing needs both hash_table and token_ids")
    if hash_table is not None and token_ids is not None:
        require(bias is None and vision_bias is None, "hash routing makes no choice, so it takes no bias")
        check_rank("hash_table", hash_table, "vocabulary, K", INTEGERS)
        check("hash_table", hash_table, "vocabulary, K", (len(hash_table), routing.top_k), logits, INTEGERS)
        check("token_ids", token_ids, "T", (tokens,), logits, INTEGERS)
    bias, vision_bias = (b.detach() if b is not None and b.requires_grad else b for b in (bias, vision_bias))
    weights, indices = _forward(
        logits, bias, vision_bias, vision_mask, hash_table, token_ids, dtype, backend, routing
    )
    return weights, indices


def _run(logits: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *operands, backend, routing = args
    return select(backend, logits).route(logits, *operands, routing)


def _fake(logits: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, dtype, _, routing = args
    shape = (logits.shape[0], routing.top_k)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


def _run_backward(grad: Tensor, logits: Tensor, indices: Tensor, backend: str, routing: Routing) -> Tensor:
    return select(backend, logits).route_backward(grad, logits, indices, routing)


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], logits: Tensor, *args: Any) -> None:
    ctx.save_for_backward(logits, outputs[1])
    ctx.settings = args[-2:]


_forward = Operator(
    "route",
    "Tensor logits, Tensor? bias, Tensor? vision_bias, Tensor? vision_mask, Tensor? hash_table, "
    "Tensor? token_ids, ScalarType dtype, str backend",
    Routing,
    "(Tensor, Tensor)",
    _run,
    _fake,
)
_backward = Operator(
    "route_backward",
    "Tensor grad, Tensor logits, Tensor indices, str backend",
    Routing,
    "Tensor",
    _run_backward,
    lambda grad, logits, *_: logits.new_empty(logits.shape),
)
_forward.register_autograd(_save, lambda ctx, grad, _: (_backward(grad, *ctx.saved_tensors, *ctx.settings),))
