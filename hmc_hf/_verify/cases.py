"""A call of each operator, in bfloat16, and at real models' widths where kernels depend on them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hmc_kernels as ops
from hmc_hf._verify import dense_cases
from hmc_hf._verify.case import Case, Sizes, draw, wide
from hmc_kernels import Activation, Layout, Mixing, Routing
from hmc_kernels._backends import multicore
from hmc_kernels._core.compare import MXFP8_TOLERANCE
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.quantized import MXFP4, NVFP4, ROWWISE, QuantizedWeight, Weight, scales_shape
from hmc_kernels._core.records import tensors_in
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._ops.linear import BatchedLinear, QuantizedLinear
from hmc_kernels._ops.mhc import Mhc
from hmc_kernels._ops.mla import latent_attention
from hmc_kernels._ops.moe_ffn import MoeFfn
from hmc_kernels._ops.quantize import Quantize, quantize
from hmc_kernels._ops.route import Route

_LIMITED = Activation(limit=2.0)
_SQUARE = (128, 128)


_quantize = partial(quantize, backend="reference")


def _gate(routing: Routing, backend: str, logits: Tensor, bias: Tensor) -> list[Tensor]:
    call = Route(logits=logits, bias=bias, dtype=logits.dtype, routing=routing)
    out = multicore.gate(call, backend) or call.apply(backend)
    return [torch.zeros_like(logits).scatter_add(1, out.indices, out.weights)]


def _gates(tokens: int, sizes: Sizes) -> list[Case]:
    routings = {
        "softmax": Routing(top_k=8),
        "sigmoid in groups": Routing(top_k=8, score="sigmoid", groups=8, top_groups=4, scale=2.5),
        "sqrt-softplus": Routing(top_k=6, score="sqrtsoftplus", scale=1.5),
    }
    operands = [wide(tokens, 256)], [wide(256, size=0.01)]
    return [Case(f"gate, {name}", partial(_gate, routing), *operands) for name, routing in routings.items()]


def _feed_forward(
    backend: str, x: Tensor, weights: Tensor, gate_up: Weight, down: Weight, indices: Tensor, **others: Any
) -> list[Tensor]:
    call = MoeFfn(x=x, indices=indices, weights=weights, gate_up=gate_up, down=down, **others)
    plain = isinstance(gate_up, Tensor) and others.keys() <= {"activation"}
    y = multicore.experts(call, backend) if plain else None
    return [call.apply(backend).y if y is None else y]


def _adapted(backend: str, a1: Tensor, b1: Tensor, a2: Tensor, b2: Tensor, *operands: Tensor) -> list[Tensor]:
    first, second = LoRAWeights(a1, b1, 2.0), LoRAWeights(a2, b2, 2.0)
    return _feed_forward(backend, *operands, gate_up_adapter=first, down_adapter=second)


def _fp4(like: Tensor) -> QuantizedWeight:
    qdata = torch.randint(256, (*like.shape[:-1], like.shape[-1] // 2), dtype=torch.uint8)
    scale = torch.randint(120, 123, scales_shape(like.shape, ROWWISE), dtype=torch.uint8)
    return QuantizedWeight(qdata, scale, MXFP4, ROWWISE)


def _fp8(like: Tensor) -> QuantizedWeight:
    scale = (0.5 + torch.rand(scales_shape(like.shape, _SQUARE))) / 64
    return QuantizedWeight((64 * like).to(torch.float8_e4m3fn), scale, "e4m3_float32", _SQUARE)


def _experts(tokens: int, sizes: Sizes) -> list[Case]:
    hidden, width, experts, top_k, rank = sizes.hidden, sizes.width, sizes.experts, sizes.top_k, sizes.rank
    inputs = [draw(tokens, hidden), wide(tokens, top_k)]
    stacks = [
        draw(experts, *shape, size=shape[1] ** -0.5) for shape in ((2 * width, hidden), (hidden, width))
    ]
    ids = torch.rand(tokens, experts - 1).argsort(1)[:, :top_k].contiguous()  # the last expert is idle
    factors = [wide(experts, rank, size, size=0.1) for size in (hidden, 2 * width, width, hidden)]
    operands = [*inputs, *stacks]
    formats: dict[str, Callable[[Tensor], QuantizedWeight]] = {"packed": _quantize, "FP4": _fp4, "FP8": _fp8}
    return [
        Case("experts", _feed_forward, operands, [ids]),
        # A value that rounds to the other side of the limit moves a whole gradient.
        Case("experts, with a limit", partial(_feed_forward, activation=_LIMITED), operands, [ids], 8e-2),
        Case("experts, with LoRA", _adapted, [*factors, *operands], [ids]),
        Case("experts, MXFP8 training", partial(_feed_forward, mxfp8=True), operands, [ids], MXFP8_TOLERANCE),
        *(
            Case(f"experts, {name}", _feed_forward, inputs, [to(stacks[0]), to(stacks[1]), ids])
            for name, to in formats.items()
        ),
    ]


def _boundary(mixing: Mixing, backend: str, *operands: Tensor) -> list[Tensor]:
    x, y, post, comb, phi, alpha, bias, gain, *pre = operands
    call = Mhc(
        x=x,
        y=y,
        last_pre=pre[0] if pre else None,
        last_post=post,
        last_comb=comb,
        phi=phi,
        alpha=alpha,
        bias=bias,
        gain=gain,
        mixing=mixing,
    )
    out = multicore.boundary(call, backend) or call.apply(backend)
    return list(tensors_in((out.x_out, out.pre if pre else None, out.post, out.comb, out.out)))


def _streams(tokens: int, sizes: Sizes) -> list[Case]:
    hidden = sizes.hidden
    mixes = [wide(tokens, 4), wide(tokens, 4, 4, size=0.5)]
    parameters = [
        wide(24, 4 * hidden, size=(4 * hidden) ** -0.5),
        1 + wide(3, size=0.1),
        wide(24),
        wide(hidden),
    ]
    operands = [draw(tokens, 4, hidden), draw(tokens, hidden), *mixes, *parameters]
    plain, clamped = partial(_boundary, Mixing()), partial(_boundary, Mixing(clamp_min=-2.0, clamp_max=2.0))
    # The three scales' gradients are sums that nearly cancel.
    return [
        Case("hyper-connection", plain, operands, (), 5e-2),
        Case("hyper-connection, clamped", clamped, operands, (), 5e-2),
        Case("hyper-connection, shifted", plain, [*operands, wide(tokens, 4)], (), 5e-2),
    ]


def _top_k(count: int, ratio: int, backend: str, q: Tensor, k: Tensor, weights: Tensor) -> list[Tensor]:
    """Near ties may fall either way, so the picks are judged by their true scores."""
    k = k[:, : k.shape[1] // ratio]
    picks = ops.lightning_indexer(q, k, weights, count, layout=Layout(ratio=ratio), backend=backend)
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


def _attention(tokens: int, sizes: Sizes) -> list[Case]:
    heads, index_heads, slots = sizes.heads, sizes.index_heads, sizes.picks
    index = [
        draw(1, tokens, index_heads, 128),
        draw(1, tokens, 128, size=0.1),
        wide(1, tokens, index_heads, size=index_heads**-0.5),
    ]
    picks = ops.lightning_indexer(index[0], index[1], index[2], slots, backend="reference")
    few = torch.rand(1, tokens, tokens // 4).argsort(2)[..., :slots].int()
    q, kv = draw(1, tokens, heads, 576), draw(1, tokens, 576)
    narrow = q[..., :192].contiguous(), kv[..., :192].contiguous()
    sparse_lse = ops.sparse_flash_mla(q, kv, ori_sparse_indices=picks, backend="reference")[1]
    dense_lse = ops.sparse_flash_mla(*narrow, backend="reference")[1]
    v4 = [draw(1, tokens, heads, 512), draw(1, tokens, 512), draw(1, tokens // 4, 512), wide(heads)]
    return [
        Case("indexer", partial(_top_k, slots, 1), (), index),
        Case("indexer, compressed keys", partial(_top_k, slots, 4), (), index),
        Case("indexer, log-sum-exp", _statistics, (), index),
        Case("indexer, dense KL loss", _loss, index, [*narrow, dense_lse], 5e-2),
        Case("indexer, sparse KL loss", _loss, index, [q, kv, sparse_lse, picks], 5e-2),
        Case("attention, window and entries", _windowed, v4, [few]),
        Case("attention, latent", _latent, [q, kv], [picks]),
    ]


def _quantized(backend: str, x: Tensor, counts: Tensor) -> list[Tensor]:
    both = Quantize(x=x, columnwise=True).apply(backend)
    grouped = Quantize(x=x, ends=counts.cumsum(0), rowwise=False, columnwise=True).apply(backend)
    return [tensor.view(torch.uint8) for tensor in tensors_in((both, grouped))]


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


def _frozen(backend: str, x: Tensor, weight: QuantizedWeight) -> list[Tensor]:
    return [QuantizedLinear(x=x, weight=weight).apply(backend).y]


def _mxfp8(tokens: int, sizes: Sizes) -> list[Case]:
    x, stack = draw(tokens, sizes.hidden), draw(3, sizes.width, sizes.hidden)
    counts = torch.tensor([tokens // 3, 0, tokens - tokens // 3])

    return [
        Case("MXFP8 quantization", _quantized, (), [x, counts], 0),
        Case("MXFP8 products", _products, (), [x, stack, counts]),
        Case("linear, MXFP8 training", lambda b, *t: [ops.mxfp8_linear(*t, backend=b)], [x, stack[0]]),
        Case("linear, packed", _frozen, [x], [_quantize(stack[0])]),
    ]


def _random_codes(format: str, block: int | None, *shape: int) -> QuantizedWeight:
    """With a scale for each `block`, or for each row. A stack repeats one matrix, since drawing is slow."""
    like = EMPTY.quantized(torch.empty(0), (1, 64), (1, block or shape[-1]), format)
    if format.startswith("uint") and block:
        like.zero_point = like.qdata
    with torch.device("cpu"):
        drawn = Draw().like(like, *shape[-2:], size=shape[-1] ** -0.5)
    device, batch = torch.empty(0).device, shape[:-2]
    return drawn.with_parts({name: t.to(device).repeat(*batch, 1, 1) for name, t in drawn.parts.items()})


def _integers(tokens: int, sizes: Sizes) -> list[Case]:
    hidden, width, experts, found = sizes.hidden, sizes.width, sizes.experts, []
    inputs = [draw(tokens, hidden), wide(tokens, sizes.top_k)]
    ids = torch.rand(tokens, experts).argsort(1)[:, : sizes.top_k].contiguous()
    formats = {"INT4": ("uint4_bfloat16", 32), "NVFP4": (NVFP4, 16), "INT8 by row": ("uint8_float32", None)}
    for name, form in formats.items():
        stacks = [_random_codes(*form, experts, *shape) for shape in ((2 * width, hidden), (hidden, width))]
        found.append(Case(f"experts, {name}", _feed_forward, inputs, [*stacks, ids]))
        found.append(Case(f"linear, {name}", _frozen, inputs[:1], [stacks[0][0]]))
    # An NPU has one scale for a token where the reference has one for 32 values, so they round differently.
    found.append(
        Case("experts, W8A8", partial(_feed_forward, int8_activations=True), inputs, [*stacks, ids], 5e-2)
    )
    operands = [draw(4, 1, hidden), _random_codes("uint4_bfloat16", 32, 4, width, hidden)]
    return [*found, Case("linear, in groups", _in_groups, (), operands)]  # type: ignore[arg-type]


def _in_groups(backend: str, x: Tensor, weight: QuantizedWeight) -> list[Tensor]:
    return [BatchedLinear(x=x, weight=weight).apply(backend).y]


_GROUPS = {group.__name__[1:]: group for group in (_gates, _experts, _streams, _attention, _mxfp8, _integers)}
_GROUPS["dense"] = dense_cases.cases


def cases(
    tokens: int,
    sizes: Sizes | None = None,
    groups: Iterable[str] = _GROUPS,
    device: torch.device | None = None,
) -> Iterator[Case]:
    """Their operands are drawn on `device`, or else on the CPU, a group at a time."""
    for group in groups:
        with torch.random.fork_rng(devices=[]), torch.device(device or "cpu"):
            torch.default_generator.manual_seed(0)
            drawn = _GROUPS[group](tokens, sizes or Sizes())
        yield from drawn
