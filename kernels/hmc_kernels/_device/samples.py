"""Tiny calls for the self-check. Each function takes a real call's arguments, and reads none of their values.

A sample has the call's dtypes, layouts, options and operands. Its outputs start as noise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._device.draw import Draw
from hmc_kernels._device.operands import map_tensors, tensors_in
from hmc_kernels._keys import Keys, MainAttention
from hmc_kernels._low_rank import LowRank, empty_factor_gradient
from hmc_kernels._options import Activation, Mixing, Routing
from hmc_kernels._packed import Packed
from hmc_kernels._reference.quantize import values
from hmc_kernels._streams import Inputs, Outputs

_TOKENS, _HIDDEN, _WIDTH, _EXPERTS, _RANK = 12, 128, 64, 4, 8
_ENDS = (40, 40, 110)  # an empty group, and groups that end inside a block


class Sample(NamedTuple):
    """
    Attributes:
        read: The tensors to compare, from the result, the arguments and the keywords after the call.
        tolerance: Where the dtypes alone would allow too little.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    read: Callable[[Any, Any, Any], list[Tensor]] = lambda *everything: tensors_in(everything)
    tolerance: float = 0.0


def _expert_tokens(indices: Tensor, gate_up: Any) -> int:
    """A kernel's tiles depend on the rows that an expert has."""
    rows = indices.numel() / gate_up.shape[0]
    return _TOKENS if rows <= 16 else 100 if rows <= 64 else 200


def kept_sizes(function: str, args: tuple[Any, ...]) -> tuple[int, ...]:
    """The sizes that a sample shares with the call, since kernels differ by them."""
    if function.startswith("route"):
        return tuple(args[function != "route"].shape[1:])
    if function.startswith("moe_ffn"):
        _, indices, _, gate_up = args[0 if function == "moe_ffn" else 2 :][:4]
        return (_expert_tokens(indices, gate_up),)
    if function.startswith("mhc"):
        inputs = args[1 if function == "mhc" else 2]
        return inputs.x.shape[1], 0 if inputs.phi is None else len(inputs.phi)
    return tuple(args[0].shape[1:]) if function.startswith(("indexer", "mla")) else ()


def _route(
    logits: Tensor,
    bias: Any,
    vision_bias: Any,
    mask: Any,
    table: Any,
    ids: Any,
    dtype: torch.dtype,
    routing: Routing,
) -> Sample:
    draw, experts, tokens = Draw(), logits.shape[1], 4 * _TOKENS
    logits, mask = draw.like(logits, tokens, experts), draw.integers(mask, 2, tokens)
    biases = [draw.like(one, experts, size=0.1) for one in (bias, vision_bias)]
    table, ids = draw.integers(table, experts, 9, routing.top_k), draw.integers(ids, 9, tokens)

    def by_expert(result: tuple[Tensor, Tensor], *_: Any) -> list[Tensor]:
        return [torch.zeros(tokens, experts).scatter_add_(1, result[1], result[0].float())]

    # A token whose choice changes with the order of the experts has a tie, which a device may break its way.
    args = (logits, *biases, mask, table, ids, dtype, routing)
    flipped = map_tensors(lambda tensor: tensor.flip(-1), args[:3]) + args[3:]
    one, other = (by_expert(_reference.route(*each))[0] > 0 for each in (args, flipped))
    clear = (one == other.flip(1)).all(1) | (table is not None)
    tolerance = 2e-2 if dtype != torch.float32 else 0
    return Sample(args, {}, lambda result, *_: [by_expert(result)[0][clear]], tolerance)


def _route_backward(grad: Tensor, logits: Tensor, indices: Tensor, routing: Routing) -> Sample:
    draw, experts = Draw(), logits.shape[1]
    indices = draw.like(logits, _TOKENS, experts).argsort(1)[:, : routing.top_k].contiguous()
    indices[0, -1] = indices[0, 0]  # a hash table may name an expert twice
    return Sample((draw.like(grad, *indices.shape), draw.like(logits, _TOKENS, experts), indices, routing))


def _decoded(*everything: Any) -> list[Tensor]:
    """Codes that were rounded from a product may differ by a step, so their values are compared."""
    result, args, _ = everything
    return tensors_in((result, [values(a, torch.float32) if isinstance(a, Packed) else a for a in args]))


def _moe_ffn(x: Tensor, indices: Tensor, weights: Tensor, *args: Any) -> Sample:
    gate_up, down, gate_up_bias, down_bias, updates, mxfp8, kept, activation = args
    draw, projected, tokens = Draw(), activation._inputs * _WIDTH, _expert_tokens(indices, gate_up)
    # Expert 1 is idle, and the last id marks unused slots.
    ids = draw.integers(indices, _EXPERTS + 1, tokens, 2)
    small_updates = tuple(
        update
        and LowRank(
            draw.like(update.inward, _EXPERTS, _RANK, inputs, size=inputs**-0.5),
            draw.factor(update.outward, _EXPERTS, _RANK, outputs, size=0.3 / (abs(update.scale) or 1)),
            update.scale,
            draw.like(update.narrow, 2 * tokens, _RANK),
        )
        for update, inputs, outputs in zip(updates, (_HIDDEN, _WIDTH), (projected, _HIDDEN), strict=True)
    )
    operands = (
        draw.like(x, tokens, _HIDDEN),
        ids.masked_fill(ids == 1, 0),
        draw.like(weights, tokens, 2),
        draw.like(gate_up, _EXPERTS, projected, _HIDDEN, size=_reach(activation) * _HIDDEN**-0.5),
        draw.like(down, _EXPERTS, _HIDDEN, _WIDTH, size=_WIDTH**-0.5),
        draw.like(gate_up_bias, _EXPERTS, projected),
        draw.like(down_bias, _EXPERTS, _HIDDEN),
    )
    rest = (small_updates, mxfp8, draw.like(kept, 2 * tokens, projected), activation)
    return Sample((*operands, *rest), {}, _decoded, 8e-2 if mxfp8 else 0)


def _reach(activation: Activation) -> float:
    """How large the projected values must be for some to pass the limit."""
    return min(max((activation.limit or 0) / 2, 1), 5)


def _moe_ffn_backward(grad: Tensor, kept: Any, *args: Any) -> Sample:
    *operands, activation, grads = args
    forward, draw = _moe_ffn(*operands, kept, activation), Draw(1)
    _reference.moe_ffn(*forward.args)
    *operands, kept, _ = forward.args
    factors = [factor for u in operands[7] for factor in ((u.inward, u.outward) if u else (None, None))]
    small = [None if g is None else draw.like(g, *t.shape) for g, t in zip(grads[:7], operands, strict=False)]
    for target, factor in zip(grads[7:], factors, strict=True):
        small.append(None if target is None or factor is None else empty_factor_gradient(factor).fill_(1))
    return forward._replace(args=(draw.like(grad, *operands[0].shape), kept, *operands, activation, small))


def _stream_shapes(inputs: Inputs) -> tuple[Inputs, Outputs]:
    n, mixes = inputs.x.shape[1], 0 if inputs.phi is None else len(inputs.phi)
    streams, vector, mix, comb = ((_TOKENS, *shape) for shape in ((n, _HIDDEN), (_HIDDEN,), (n,), (n, n)))
    parts = () if inputs.phi is None else inputs.alpha.shape
    return (
        Inputs(streams, vector, mix, mix, comb, (mixes, n * _HIDDEN), parts, (mixes,), (_HIDDEN,)),
        Outputs(streams, mix, mix, comb, vector, (_TOKENS, mixes + 1)),
    )


def _drawn(draw: Draw, group: Any, shapes: Any) -> Any:
    return type(group)(*(draw.like(tensor, *shape) for tensor, shape in zip(group, shapes, strict=True)))


def _mhc(x: Tensor, inputs: Inputs, mixing: Mixing, outputs: Outputs) -> Sample:
    draw, shapes = Draw(), _stream_shapes(inputs)
    inputs = _drawn(draw, inputs, shapes[0])
    if inputs.phi is not None:
        inputs.phi.mul_(inputs.phi.shape[1] ** -0.5)
    return Sample((inputs.x, inputs, mixing, _drawn(draw, outputs, shapes[1])))


def _mhc_backward(
    mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> Sample:
    draw, shapes = Draw(1), _stream_shapes(inputs)
    like = Outputs(None if inputs.y is None else mixed, None, None, None, mixed, cache)
    forward = _mhc(mixed, inputs, mixing, like).args
    _reference.mhc(*forward)
    _, inputs, _, outputs = forward
    mixed = inputs.x if inputs.y is None or inputs.phi is None else outputs.x_out
    rest = (_drawn(draw, given, shapes[1]), _drawn(draw, grads, shapes[0]))
    return Sample((mixed, outputs.cache, inputs, mixing, *rest))


def _indexer(q: Tensor, keys: Keys, weights: Tensor, **outputs: Tensor) -> Sample:
    draw = Draw()
    q, keys = draw.like(q, _TOKENS, *q.shape[1:]), draw.keys(keys, _TOKENS)
    weights = draw.like(weights, *q.shape[:2], size=q.shape[1] ** -0.5)
    small = {name: draw.like(t, *(_TOKENS, 8)[: t.ndim]) for name, t in outputs.items()}
    scores = (weights.float()[:, None] @ (q.float() @ keys.rows.float().T).relu())[:, 0]

    def read(_: None, __: Any, results: dict[str, Tensor]) -> list[Tensor]:
        """Near ties may fall either way, so picks are judged by their true scores."""
        if (picks := results.get("picks")) is not None:
            true = scores.gather(1, keys.spans[:, :1] + picks.clamp(min=0))
            results = results | {"picks": true.masked_fill(picks < 0, -torch.inf)}
        return list(results.values())

    return Sample((q, keys, weights), small, read)


def _indexer_kl(q: Tensor, keys: Keys, weights: Tensor, target: Any, *rest: Any) -> Sample:
    largest, mass, grad_q, grad_keys, grad_weights, loss, shares = rest
    draw = Draw()
    q, keys = draw.like(q, _TOKENS, *q.shape[1:]), draw.keys(keys, _TOKENS)
    weights = draw.like(weights, *q.shape[:2], size=q.shape[1] ** -0.5)
    slots = () if keys.indices is None else keys.indices.shape
    if isinstance(target, MainAttention):
        main_q = draw.like(target.q, _TOKENS, *target.q.shape[1:])
        rows = draw.like(target.keys, len(keys.rows) * target.keys_per_entry, main_q.shape[2])
        target = MainAttention(main_q, rows, torch.empty(main_q.shape[:2]), 0.05, target.keys_per_entry)
        read = keys._replace(rows=rows[:: target.keys_per_entry])
        _reference.mla(main_q, read, None, None, target.scale, torch.empty_like(main_q), target.log_sums)
    else:
        target = draw.like(target, *slots).abs()
    largest, mass = draw.like(largest, _TOKENS), draw.like(mass, _TOKENS)
    if largest is not None:
        _reference.indexer(q, keys, weights, largest=largest, mass=mass)
    pairs = ((grad_q, q), (grad_keys, keys.rows), (grad_weights, weights), (loss, loss))
    outputs = [draw.like(output, *like.shape) for output, like in pairs]
    return Sample((q, keys, weights, target, largest, mass, *outputs, draw.like(shares, *slots)))


def _mla(
    q: Tensor, original: Any, compressed: Any, sinks: Any, _: float, out: Tensor, sums: Tensor
) -> Sample:
    draw, shape = Draw(), (_TOKENS, *q.shape[1:])
    parts = [keys and draw.keys(keys, _TOKENS) for keys in (original, compressed)]
    outputs = (draw.like(out, *shape), draw.like(sums, *shape[:2]))
    read = original.values if original else None
    args = (draw.like(q, *shape), *parts, draw.like(sinks, shape[1]), 1.0, *outputs)
    return Sample(args, {}, lambda _, args, __: [args[5][..., :read], args[6]])


def _mla_backward(q: Tensor, out: Tensor, grad: Tensor, grad_q: Tensor, sums: Tensor, *args: Any) -> Sample:
    (original, compressed), sinks, scale, _, shares, grad_sinks = args
    forward, draw = _mla(q, original, compressed, sinks, scale, out, sums).args, Draw(1)
    _reference.mla(*forward)
    q, *parts, sinks, scale, out, sums = forward
    grad, grad_q = draw.like(grad, *q.shape), draw.like(grad_q, *q.shape)
    if original and original.values:
        grad[..., original.values :] = 0
    grad_keys = [keys and draw.like(keys.rows, *keys.rows.shape) for keys in parts]
    pairs = zip(shares, parts, strict=True)
    shares = [None if t is None else draw.like(t, *keys.indices.shape) for t, keys in pairs]
    rest = (sinks, scale, grad_keys, shares, draw.like(grad_sinks, *grad_sinks.shape))
    return Sample((q, out, grad, grad_q, sums, parts, *rest))


def _ends(like: Tensor | None) -> Tensor | None:
    return None if like is None else torch.tensor(_ENDS, dtype=like.dtype)


def _quantize(x: Tensor, ends: Any, ceil: bool, by_row: Any, by_column: Any) -> Sample:
    draw, shape, ends = Draw(), (_ENDS[-1], 96), _ends(ends)
    outputs = (draw.like(by_row, *shape), draw.like(by_column, *shape, ends=ends))
    return Sample((draw.like(x, *shape), ends, ceil, *outputs))


def _dequantize(packed: Packed, ends: Any, out: Tensor) -> Sample:
    draw, shape, ends = Draw(), (_ENDS[-1], _HIDDEN), _ends(ends)
    return Sample((draw.like(packed, *shape, ends=ends), ends, draw.like(out, *shape)))


def _packed_linear(x: Tensor, weight: Packed, bias: Any) -> Sample:
    draw = Draw()
    return Sample(
        (draw.like(x, _TOKENS, _HIDDEN), draw.like(weight, _WIDTH, _HIDDEN), draw.like(bias, _WIDTH))
    )


def _mxfp8_matmul(left: Packed, right: Packed, ends: Any, bias: Any, out: Tensor) -> Sample:
    draw, rows, groups = Draw(), _ENDS[-1], () if ends is None else (len(_ENDS),)
    operands = (draw.like(left, rows, _HIDDEN), draw.like(right, *groups, _HIDDEN, _WIDTH))
    return Sample((*operands, _ends(ends), draw.like(bias, *groups, _WIDTH), draw.like(out, rows, _WIDTH)))


def _mxfp8_outer(left: Packed, right: Packed, ends: Any, out: Tensor) -> Sample:
    draw, groups, ends = Draw(), () if ends is None else (len(_ENDS),), _ends(ends)
    operands = (
        draw.like(left, _ENDS[-1], _HIDDEN, ends=ends),
        draw.like(right, _ENDS[-1], _WIDTH, ends=ends),
    )
    return Sample((*operands, ends, draw.like(out, *groups, _HIDDEN, _WIDTH)))


def _mxfp8_linear(x: Tensor, weight: Tensor, bias: Any, kept: Any, y: Tensor) -> Sample:
    draw, rows = Draw(), _ENDS[0]
    operands = (draw.like(x, rows, _HIDDEN), draw.like(weight, _WIDTH, _HIDDEN), draw.like(bias, _WIDTH))
    return Sample((*operands, draw.like(kept, rows, _HIDDEN), draw.like(y, rows, _WIDTH)))


def _mxfp8_linear_backward(grad: Tensor, kept: Any, weight: Tensor, grad_x: Any, grad_weight: Any) -> Sample:
    draw, rows = Draw(), _ENDS[0]
    operands = (draw.like(grad, rows, _WIDTH), draw.like(kept, rows, _HIDDEN))
    rest = (weight, _WIDTH), (grad_x, rows), (grad_weight, _WIDTH)
    return Sample((*operands, *(draw.like(like, size, _HIDDEN) for like, size in rest)))


SAMPLES: dict[str, Callable[..., Sample]] = {
    sample.__name__[1:]: sample
    for sample in (
        *(_route, _route_backward, _moe_ffn, _moe_ffn_backward, _mhc, _mhc_backward),
        *(_indexer, _indexer_kl, _mla, _mla_backward, _quantize, _dequantize, _packed_linear),
        *(_mxfp8_matmul, _mxfp8_outer, _mxfp8_linear, _mxfp8_linear_backward),
    )
}
