"""Sparse flash MLA: attention whose keys have one head and are their own values."""

import math
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._keys import Keys, Queries
from hmc_kernels._ops.checks import check
from hmc_kernels._ops.operator import Operator
from hmc_kernels._ops.sparse_checks import CAUSAL, Batch, new_wide, same_under_autocast
from hmc_kernels._options import Layout, require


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
    operands = (q, ori_kv, cmp_kv, sinks, ori_sparse_indices, cmp_sparse_indices)
    _check(operands, layout, backend)
    out, lse = _forward(*operands, *_switches(q, window, scale), backend, layout)
    return out, lse


def latent_attention(
    q: Tensor, kv: Tensor, indices: Tensor, values: int, *, sinks: Tensor | None, scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    """`sparse_flash_mla` in which only the first `values` columns of a key are its value."""
    q, kv = same_under_autocast(q, kv)
    operands = (q, kv, None, sinks, indices, None)
    _check(operands, CAUSAL, backend)
    out, lse = _forward(*operands, *_switches(q, (-1, 0), scale, values), backend, CAUSAL)
    return out[..., :values], lse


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
    operands = (q, ori_kv, cmp_kv, sinks, ori_sparse_indices, cmp_sparse_indices)
    batch = _check(operands, layout, backend)
    for name, tensor in (("grad", grad), ("out", out)):
        batch.by_query(name, tensor, "H, d", *q.shape[-2:], dtypes=(q.dtype,))
    batch.by_query("lse", lse, "H", q.shape[-2])
    with torch.no_grad():
        return _backward(grad, out, lse, True, *operands, *_switches(q, window, scale), backend, layout)


def _check(operands: tuple[Any, ...], layout: Layout, backend: str) -> Batch:
    q, ori_kv, cmp_kv, sinks, ori_indices, cmp_indices = operands
    batch = Batch("q", q, layout, backend)
    for part, keys, indices in (("ori", ori_kv, ori_indices), ("cmp", cmp_kv, cmp_indices)):
        if keys is not None:
            batch.keys(f"{part}_kv", keys, q.shape[-1])
        require(keys is not None or indices is None, f"{part}_sparse_indices needs {part}_kv")
        batch.indices(f"{part}_sparse_indices", indices)
    if sinks is not None:
        check("sinks", sinks, "H", q.shape[-2:-1], q)
    return batch


def _switches(
    q: Tensor, window: tuple[int, int], scale: float | None, values: int | None = None
) -> tuple[int | None, int, int, float]:
    valid = isinstance(window, (tuple, list)) and len(window) == 2  # torch 2.9 cannot compile a union
    if not valid or not all(isinstance(side, int) and side >= -1 for side in window):
        raise ValueError(f"window must be two integers of at least -1, not {window!r}")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return values, *window, q.shape[-1] ** -0.5 if scale is None else scale


def _select(q: Tensor, *args: Any) -> tuple[Keys | None, Keys | None]:
    ori_kv, cmp_kv, _, ori_indices, cmp_indices, values, left, right, _, _, layout = args
    queries, original, compressed = Queries(q, layout), None, None
    if ori_kv is not None:
        original = queries.original(ori_kv, ori_indices, left, right)._replace(values=values)
    if cmp_kv is not None:
        tokens = None if ori_kv is None else ori_kv.shape[-2]
        compressed = queries.compressed(cmp_kv, "cmp_sparse_indices", cmp_indices, tokens)
    return original, compressed


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), new_wide(q, *q.shape[:-1])


def _run(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    (out, lse), sinks, (scale, backend, _) = _fake(q), args[2], args[-3:]
    flat = out.flatten(0, -3), lse.flatten(0, -2)
    select(backend, q).mla(q.flatten(0, -3), *_select(q, *args), sinks, scale, *flat)
    return out, lse


def _fake_backward(
    grad: Tensor, out: Tensor, lse: Tensor, shares: bool, q: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    ori_kv, cmp_kv, sinks, *indices = args[:5]
    return (
        *(q.new_empty(0 if t is None else t.shape) for t in (q, ori_kv, cmp_kv)),
        new_wide(q, 0 if sinks is None else len(sinks)),
        *(new_wide(q, *(t.shape if shares and t is not None else [0])) for t in indices),
    )


def _run_backward(
    grad: Tensor, out: Tensor, lse: Tensor, shares: bool, q: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    sinks, (scale, backend, layout) = args[2], args[-3:]
    _check((q, *args[:5]), layout, backend)  # parameters can be replaced between the two passes
    results = grad_q, *grad_keys, grad_sinks, _, _ = _fake_backward(grad, out, lse, shares, q, *args)
    by_key = [t.flatten(0, -2) if t.ndim > 1 and t.numel() else None for t in (*grad_keys, *results[4:])]
    by_head = [t.flatten(0, -3) for t in (q, out, grad, grad_q)]
    select(backend, q).mla_backward(
        *by_head, lse.flatten(0, -2), _select(q, *args), sinks, scale, by_key[:2], by_key[2:], grad_sinks
    )
    return results


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*outputs, *args[:6])
    ctx.settings = args[6:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *operands = ctx.saved_tensors
    grads = _backward(grad, out, lse, False, *operands, *ctx.settings)
    return tuple(None if t is None else g.to(t.dtype) for t, g in zip(operands[:4], grads, strict=False))


_INPUTS = (
    "Tensor q, Tensor? ori_kv, Tensor? cmp_kv, Tensor? sinks, Tensor? ori_indices, Tensor? cmp_indices, "
    "int? values, int left, int right, float scale, str backend"
)
_forward = Operator("sparse_flash_mla", _INPUTS, Layout, "(Tensor, Tensor)", _run, _fake)
_backward = Operator(
    "sparse_flash_mla_backward",
    f"Tensor grad, Tensor out, Tensor lse, bool shares, {_INPUTS}",
    Layout,
    f"({', '.join(['Tensor'] * 6)})",
    _run_backward,
    _fake_backward,
)
_forward.register_autograd(_save, _differentiate)
