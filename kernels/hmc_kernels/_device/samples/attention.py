"""Samples of the indexer, its loss and sparse attention."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._device.draw import Draw
from hmc_kernels._device.samples.common import Sample, Sampler
from hmc_kernels._device.size_classes import FEW_QUERIES, is_decoding
from hmc_kernels._keys import Keys, MainAttention

_TOKENS = 12


def _indexer_sizes(q: Tensor, keys: Keys, *_: Any, **__: Any) -> tuple[Any, ...]:
    return _TOKENS if len(q) <= FEW_QUERIES else FEW_QUERIES + 4, is_decoding(keys), *q.shape[1:]


def _loss_sizes(q: Tensor, keys: Keys, weights: Tensor, target: Any, *_: Any) -> Hashable:
    return q.shape[1:], isinstance(target, MainAttention) and target.q.shape[1:]


def _indexer(q: Tensor, keys: Keys, weights: Tensor, **outputs: Tensor) -> Sample:
    draw, (tokens, decoding, *_) = Draw(), _indexer_sizes(q, keys)
    q, keys = draw.like(q, tokens, *q.shape[1:]), draw.keys(keys, tokens, decoding)
    weights = draw.like(weights, *q.shape[:2], size=q.shape[1] ** -0.5)
    small = {name: draw.like(t, *(tokens, 8)[: t.ndim]) for name, t in outputs.items()}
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
        # As a window and sinks do, other keys take a share that differs from head to head.
        target.log_sums.add_(draw.like(target.log_sums, *main_q.shape[:2]).abs())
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


SAMPLERS = {
    "indexer": Sampler(_indexer, _indexer_sizes),
    "indexer_kl": Sampler(_indexer_kl, _loss_sizes),
    "mla": Sampler(_mla, lambda q, *_: q.shape[1:]),
    "mla_backward": Sampler(_mla_backward, lambda q, *_: q.shape[1:]),
}
