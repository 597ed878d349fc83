"""A call of each operator, in bfloat16, and at real models' widths where kernels depend on them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hmc_kernels as ops
from hmc_kernels import Activation, Layout, Mixing, Routing, _multicore
from hmc_kernels._low_rank import LowRank
from hmc_kernels._ops.mla import latent_attention
from hmc_kernels._ops.moe_ffn import run_experts
from hmc_kernels._ops.packed_linear import packed_linear
from hmc_kernels._ops.quantize import quantize
from hmc_kernels._packed import ROWWISE, Packed
from hmc_kernels._streams import Inputs

_HIDDEN, _WIDTH, _EXPERTS, _TOP_K, _RANK = 256, 128, 16, 4, 8
_LIMITED = Activation(limit=2.0)


class Case(NamedTuple):
    """`run(backend, *trained, *fixed)` gives tensors to compare, and `trained` gives gradients to compare."""

    name: str
    run: Callable[..., Sequence[Tensor]]
    trained: Sequence[Tensor]
    fixed: Sequence[Tensor] = ()
    tolerance: float = 2e-2


def _draw(*shape: int, size: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (size * torch.randn(shape)).to(dtype)


_wide = partial(_draw, dtype=torch.float32)


def _gate(routing: Routing, backend: str, logits: Tensor, bias: Tensor) -> list[Tensor]:
    routed = _multicore.gate(logits, bias, routing, logits.dtype, backend)
    weights, indices = routed or ops.route(logits, routing, bias=bias, backend=backend)
    return [torch.zeros_like(logits).scatter_add(1, indices, weights)]


def _gates(tokens: int) -> list[Case]:
    routings = {
        "softmax": Routing(top_k=8),
        "sigmoid in groups": Routing(top_k=8, score="sigmoid", groups=8, top_groups=4, scale=2.5),
        "sqrt-softplus": Routing(top_k=6, score="sqrtsoftplus", scale=1.5),
    }
    operands = [_wide(tokens, 256)], [_wide(256, size=0.01)]
    return [Case(f"gate, {name}", partial(_gate, routing), *operands) for name, routing in routings.items()]


def _float_experts(activation: Activation, mxfp8: bool, backend: str, *operands: Any) -> list[Tensor]:
    x, weights, gate_up, down, *factors, ids = operands
    first, second = (LowRank(factors[at], factors[at + 1], 2.0) if factors else None for at in (0, 2))
    plain = not (mxfp8 or factors)
    y = _multicore.experts(x, ids, weights, (gate_up, down), True, activation, backend) if plain else None
    settings = (None, None, activation, mxfp8, backend, (first, second))
    return [run_experts(x, ids, weights, gate_up, down, *settings) if y is None else y]


def _packed_experts(backend: str, x: Tensor, weights: Tensor, ids: Tensor, *parts: Tensor) -> list[Tensor]:
    gate_up, down = Packed(parts[0], parts[1], ROWWISE), Packed(parts[2], parts[3], ROWWISE)
    return [run_experts(x, ids, weights, gate_up, down, None, None, Activation(), False, backend)]


def _packed(weight: Tensor) -> list[Tensor]:
    packed = quantize(weight, backend="reference")[0]
    return [packed.codes, packed.scales]


def _experts(tokens: int) -> list[Case]:
    inputs = [_draw(tokens, _HIDDEN), _wide(tokens, _TOP_K)]
    stacks = [
        _draw(_EXPERTS, *shape, size=shape[1] ** -0.5) for shape in ((2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH))
    ]
    ids = torch.rand(tokens, _EXPERTS - 1).argsort(1)[:, :_TOP_K].contiguous()  # the last expert is idle
    factors = [_wide(_EXPERTS, _RANK, size, size=0.1) for size in (_HIDDEN, 2 * _WIDTH, _WIDTH, _HIDDEN)]
    plain, operands = partial(_float_experts, Activation()), [*inputs, *stacks]
    # A value that rounds to the other side of a limit, or to another 8-bit code, moves a whole gradient.
    return [
        Case("experts", partial(plain, False), operands, [ids]),
        Case("experts, with a limit", partial(_float_experts, _LIMITED, False), operands, [ids], 8e-2),
        Case("experts, with LoRA", partial(plain, False), [*operands, *factors], [ids]),
        Case("experts, MXFP8 training", partial(plain, True), operands, [ids], 8e-2),
        Case("experts, packed", _packed_experts, inputs, [ids, *_packed(stacks[0]), *_packed(stacks[1])]),
    ]


def _boundary(mixing: Mixing, shifted: bool, backend: str, *operands: Any) -> list[Any]:
    x, y, post, comb, *parameters = operands[:8]
    pre = operands[8] if shifted else None
    results = _multicore.boundary(Inputs(x, y, pre, post, comb, *parameters), mixing, backend)
    results = results or ops.mhc_boundary(
        x, comb, y, post, *parameters, pre=pre, mixing=mixing, backend=backend
    )
    return [result for place, result in enumerate(results) if shifted or place != 1]


def _streams(tokens: int) -> list[Case]:
    mixes = [_wide(tokens, 4), _wide(tokens, 4, 4, size=0.5)]
    parameters = [
        _wide(24, 4 * _HIDDEN, size=(4 * _HIDDEN) ** -0.5),
        1 + _wide(3, size=0.1),
        _wide(24),
        _wide(_HIDDEN),
    ]
    operands = [_draw(tokens, 4, _HIDDEN), _draw(tokens, _HIDDEN), *mixes, *parameters]
    clamped = Mixing(clamp_min=-2.0, clamp_max=2.0)
    # The three scales' gradients are sums that nearly cancel.
    return [
        Case("hyper-connection", partial(_boundary, Mixing(), False), operands, (), 5e-2),
        Case("hyper-connection, clamped", partial(_boundary, clamped, False), operands, (), 5e-2),
        Case(
            "hyper-connection, shifted",
            partial(_boundary, Mixing(), True),
            [*operands, _wide(tokens, 4)],
            (),
            5e-2,
        ),
    ]


def _top_k(ratio: int, backend: str, q: Tensor, k: Tensor, weights: Tensor) -> list[Tensor]:
    """Near ties may fall either way, so the picks are judged by their true scores."""
    k = k[:, : k.shape[1] // ratio]
    picks = ops.lightning_indexer(q, k, weights, 32, layout=Layout(ratio=ratio), backend=backend)
    picked = k[0].float()[picks[0].clamp(min=0)]
    scores = (weights[0, :, None] @ (q[0].float() @ picked.mT).relu())[:, 0]
    return [scores.masked_fill(picks[0] < 0, 0)]


def _statistics(backend: str, q: Tensor, k: Tensor, weights: Tensor) -> list[Tensor]:
    largest, mass = ops.dense_lightning_indexer_softmax_lse(q, k, weights, backend=backend)
    return [largest + mass.log()]


def _loss(backend: str, *operands: Any) -> list[Tensor]:
    q_index, k_index, weights, q, k, lse, *picks = operands
    options = {"scale": q.shape[-1] ** -0.5, "indices": picks[0] if picks else None, "backend": backend}
    return [ops.indexer_kl_loss(q, k, q_index, k_index, weights, lse, **options)]


def _windowed(
    backend: str, q: Tensor, kv: Tensor, entries: Tensor, sinks: Tensor, picks: Tensor
) -> list[Tensor]:
    options = {"sinks": sinks, "cmp_sparse_indices": picks, "window": (127, 0), "layout": Layout(ratio=4)}
    return [ops.sparse_flash_mla(q, kv, entries, **options, backend=backend)[0]]  # type: ignore[arg-type]


def _latent(backend: str, q: Tensor, kv: Tensor, picks: Tensor) -> list[Tensor]:
    return [latent_attention(q, kv, picks, 512, sinks=None, scale=0.04, backend=backend)[0]]


def _attention(tokens: int) -> list[Case]:
    index = [_draw(1, tokens, 16, 128), _draw(1, tokens, 128, size=0.1), _wide(1, tokens, 16, size=0.25)]
    picks = ops.lightning_indexer(index[0], index[1], index[2], 32, backend="reference")
    few = torch.rand(1, tokens, tokens // 4).argsort(2)[..., :32].int()
    q, kv = _draw(1, tokens, 16, 576), _draw(1, tokens, 576)
    narrow = q[..., :192].contiguous(), kv[..., :192].contiguous()
    sparse_lse = ops.sparse_flash_mla(q, kv, ori_sparse_indices=picks, backend="reference")[1]
    dense_lse = ops.sparse_flash_mla(*narrow, backend="reference")[1]
    v4 = [_draw(1, tokens, 16, 512), _draw(1, tokens, 512), _draw(1, tokens // 4, 512), _wide(16)]
    return [
        Case("indexer", partial(_top_k, 1), (), index),
        Case("indexer, compressed keys", partial(_top_k, 4), (), index),
        Case("indexer, log-sum-exp", _statistics, (), index),
        Case("indexer, dense KL loss", _loss, index, [*narrow, dense_lse], 5e-2),
        Case("indexer, sparse KL loss", _loss, index, [q, kv, sparse_lse, picks], 5e-2),
        Case("attention, window and entries", _windowed, v4, [few]),
        Case("attention, latent", _latent, [q, kv], [picks]),
    ]


def _quantized(backend: str, x: Tensor, counts: Tensor) -> list[Tensor]:
    both = quantize(x, columnwise=True, backend=backend)
    grouped = quantize(x, rowwise=False, columnwise=True, ends=counts.cumsum(0), backend=backend)[1]
    return [t.view(torch.uint8) for packed in (*both, grouped) for t in (packed.codes, packed.scales)]


def _products(backend: str, x: Tensor, stack: Tensor, counts: Tensor) -> list[Tensor]:
    both = partial(ops.mxfp8_quantize, rowwise=True, columnwise=True, backend=backend)
    groups: dict[str, Any] = {"group_list": counts, "group_list_type": 1}
    left, grouped = both(x), both(x, **groups)
    by_groups: Any = partial(ops.mxfp8_grouped_matmul, backend=backend, **groups)
    return [
        ops.mxfp8_matmul(left, both(stack[0]), "NT", backend=backend),
        ops.mxfp8_matmul(left, left, "TN", backend=backend),
        by_groups(left, both(stack), "NT"),
        by_groups(grouped, grouped, "TN", group_type=2),
    ]


def _mxfp8(tokens: int) -> list[Case]:
    x, stack = _draw(tokens, _HIDDEN), _draw(3, _WIDTH, _HIDDEN)
    counts = torch.tensor([tokens // 3, 0, tokens - tokens // 3])

    def frozen(backend: str, x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
        return [packed_linear(x, Packed(codes, scales, ROWWISE), None, backend=backend)]

    return [
        Case("MXFP8 quantization", _quantized, (), [x, counts], 0),
        Case("MXFP8 products", _products, (), [x, stack, counts]),
        Case("linear, MXFP8 training", lambda b, *t: [ops.mxfp8_linear(*t, backend=b)], [x, stack[0]]),
        Case("linear, packed", frozen, [x], _packed(stack[0])),
    ]


def cases(tokens: int) -> list[Case]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return [case for group in (_gates, _experts, _streams, _attention, _mxfp8) for case in group(tokens)]
