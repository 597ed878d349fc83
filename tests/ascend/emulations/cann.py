"""CANN's own bindings, `cann_ops_transformer`. No wheel has their schemas, so these follow its manual."""

import functools
from types import SimpleNamespace

import torch

from . import mhc
from .common import HALF, ContractError, calls, check, chip, garbage, one_of, require, spans


def _counted(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        calls[function.__name__] += 1
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise ContractError(f"{function.__name__}: {error}") from error

    return run


def _check_streams(x):
    check("x", x, HALF)
    require(x.shape[-2] == 4 and x.shape[-1] % 128 == 0, "N must be 4, and C a multiple of 128")


def mhc_post(x, h_res, h_out, h_post):
    _check_streams(x)
    return mhc.npu_mhc_post(x, h_res, h_out, h_post)


def mhc_post_backward(grad_output, x, h_res, h_out, h_post):
    _check_streams(x)
    return mhc.npu_mhc_post_backward(grad_output, x, h_res, h_out, h_post)


def mhc_pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, out_flag):
    _check_streams(x)
    require(
        x.dim() == 4 and (hc_mult, num_iters, out_flag) == (4, 20, True), "x must be BSND, in 20 iterations"
    )
    h, post, logits, inv_rms, mix, pre = mhc.npu_mhc_pre(x, phi, alpha, bias, None, norm_eps, hc_eps, 1, 0)
    res, norms, sums = mhc.npu_mhc_sinkhorn(logits, hc_eps, num_iters, 1)
    return h, post, res.flatten(-2), pre, mix, inv_rms[..., None], sums, norms


def mhc_pre_sinkhorn_backward(grad_h, grad_post, grad_res, x, phi, alpha, bias, pre, *rest):
    """One revision also takes post."""
    *post, mix, inv_rms, sums, norms, hc_eps = rest
    check("grad_h_res", grad_res, torch.float32, (*x.shape[:2], 16))
    post = post[0] if post else 2 * (mix[..., 4:8] * inv_rms * alpha[1] + bias[4:8]).sigmoid()
    grads = grad_h, grad_post, mhc.npu_mhc_sinkhorn_backward(grad_res.unflatten(-1, (4, 4)), norms, sums)
    return mhc.npu_mhc_pre_backward(
        x, phi, alpha, *grads, inv_rms[..., 0], mix, pre, post, None, hc_eps, None, 0
    )[:4]


_MODES = {"layout_q": "TND", "layout_kv": "TND", "ori_mask_mode": 4, "ori_win_left": 127, "ori_win_right": 0}


def _digest(options):
    """Stands for the tasks that metadata holds, which must come from the call's own arguments."""
    values = sorted((name, x.tolist() if torch.is_tensor(x) else x) for name, x in options.items())
    return torch.full((1024,), hash(repr(values)) % 2**31, dtype=torch.int32)


def sparse_flash_mla_metadata(
    heads, key_heads, width, *, batch_size, ori_topk, cmp_topk, has_ori_kv, has_cmp_kv, **options
):
    require((key_heads, width, ori_topk, has_ori_kv) == (1, 512, 0, True), "a size is not supported")
    one_of("num_heads_q", heads, 1, 2, 4, 8, 16, 32, 64, 128)
    for name in ("q", "ori_kv", "cmp_kv")[: 2 + has_cmp_kv]:
        check(f"cu_seqlens_{name}", offsets := options[f"cu_seqlens_{name}"], torch.int32, (batch_size + 1,))
        require(0 < options.pop(f"max_seqlen_{name}") == offsets.diff().max(), f"max_seqlen_{name} is wrong")
    return _digest(options | {"heads": heads, "cmp_topk": cmp_topk})


def sparse_flash_mla_grad_metadata(*args, **options):
    one_of("the chip", chip(), "A5")
    return sparse_flash_mla_metadata(*args, **options)


def _counts(q, ori_kv, cmp_kv, picks, options):
    """How often each query reads each key [T, original and compressed]."""
    require(_MODES.items() <= options.items(), f"the options must include {_MODES}")
    check("q", q, HALF, (None, None, 512))
    check("ori_kv", ori_kv, q.dtype, (None, 1, 512))
    ratio, queries = options["cmp_ratio"], spans("cu_seqlens_q", options["cu_seqlens_q"][1:].tolist(), len(q))
    originals = spans("cu_seqlens_ori_kv", options["cu_seqlens_ori_kv"][1:].tolist(), len(ori_kv))
    require(
        (ratio, options["cmp_mask_mode"]) == ((1, 0) if cmp_kv is None else (128 if picks is None else 4, 3)),
        "no such mode",
    )
    counts = torch.zeros(len(q), len(ori_kv) + (0 if cmp_kv is None else len(cmp_kv)), dtype=torch.float64)
    if cmp_kv is not None:
        check("cmp_kv", cmp_kv, q.dtype, (None, 1, 512))
        entries = spans("cu_seqlens_cmp_kv", options["cu_seqlens_cmp_kv"][1:].tolist(), len(cmp_kv))
        check("cmp_residual_kv", options["cmp_residual_kv"], torch.int32, (len(queries),))
    for sequence, ((first, end), (low, high)) in enumerate(zip(queries, originals, strict=True)):
        require(high - low >= end - first, "a sequence has fewer keys than queries")
        for query in range(first, end):
            later = end - 1 - query
            counts[query, max(low, high - later - 128) : high - later] = 1
            if cmp_kv is None:
                continue
            (start, stop), residual = entries[sequence], int(options["cmp_residual_kv"][sequence])
            require(0 <= residual < ratio, "cmp_residual_kv is out of range")
            seen = max(0, (stop - start) * ratio + residual - later) // ratio
            own = torch.arange(seen) if picks is None else picks[query, 0, :seen].long()
            require(((own >= 0) & (own < seen)).all(), "a slot that is read holds no visible key")
            counts[query].index_add_(0, len(ori_kv) + start + own, counts.new_ones(len(own)))
    return counts


def _prepared(q, ori_kv, cmp_kv, picks, sinks, metadata, options, needs_metadata=True):
    check("sinks", sinks, torch.float32, q.shape[1:2])
    if picks is not None:
        check("cmp_sparse_indices", picks, torch.int32, (len(q), 1, None))
    wanted = _digest(options | {"heads": q.shape[1], "cmp_topk": 0 if picks is None else picks.shape[2]})
    require(torch.equal(metadata, wanted) if needs_metadata else metadata is None, "metadata does not fit")
    keys = torch.cat([kv[:, 0] for kv in (ori_kv, cmp_kv) if kv is not None]).double()
    return keys, _counts(q, ori_kv, cmp_kv, picks, options).log()[:, None]


def sparse_flash_mla(
    q,
    *,
    ori_kv,
    sinks,
    metadata,
    softmax_scale,
    return_softmax_lse,
    cmp_kv=None,
    cmp_sparse_indices=None,
    **options,
):
    require(return_softmax_lse and not q.requires_grad, "only the plain call with its lse is emulated")
    keys, log_counts = _prepared(q, ori_kv, cmp_kv, cmp_sparse_indices, sinks, metadata, options)
    scores = q.double() @ keys.T * softmax_scale + log_counts
    lse = scores.logsumexp(2).logaddexp(sinks.double())
    return ((scores - lse[..., None]).exp() @ keys).to(q.dtype), lse.float()[None]


def sparse_flash_mla_grad(
    q,
    dout,
    attn_out,
    softmax_lse,
    *,
    ori_kv,
    sinks,
    softmax_scale,
    cmp_kv=None,
    cmp_sparse_indices=None,
    metadata=None,
    **options,
):
    require(cmp_kv is not None or chip() == "A5", "cmp_kv must be given")
    check("softmax_lse", softmax_lse, torch.float32, (1, *q.shape[:2]))
    keys, log_counts = _prepared(
        q, ori_kv, cmp_kv, cmp_sparse_indices, sinks, metadata, options, chip() == "A5"
    )
    dtype, q, dout = q.dtype, q.double(), dout.double()
    shares = (q @ keys.T * softmax_scale + log_counts - softmax_lse[0, ..., None]).exp()
    grad = shares * (dout @ keys.T - (dout * attn_out).sum(2, keepdim=True)) * softmax_scale
    of_keys = (grad.flatten(0, 1).T @ q.flatten(0, 1) + shares.flatten(0, 1).T @ dout.flatten(0, 1)).to(
        dtype
    )[:, None]
    of_compressed = None if cmp_kv is None else of_keys[len(ori_kv) :]
    return (grad @ keys).to(dtype), of_keys[: len(ori_kv)], of_compressed, garbage(sinks.shape), None, None


def bindings(takes_post=False):
    functions = (mhc_post, mhc_post_backward, mhc_pre_sinkhorn, mhc_pre_sinkhorn_backward, sparse_flash_mla)
    functions += (sparse_flash_mla_metadata, sparse_flash_mla_grad, sparse_flash_mla_grad_metadata)
    found = {function.__name__: _counted(function) for function in functions}
    schema = SimpleNamespace(arguments=[None] * (13 + takes_post))
    found["mhc_pre_sinkhorn_backward"].default = SimpleNamespace(_schema=schema)
    return found
