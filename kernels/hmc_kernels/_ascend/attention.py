"""Sparse flash MLA on torch_npu's sparse attention, with no wait for the device.

The operator knows one list of keys, of width 512 + 64, and no window, mask or usable sink. So the batch
becomes one sequence, each query lists the rows that it reads, narrower keys are filled with zeros, and sinks
join through the log-sums afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._ascend.recipes import Recipe, is_half, not_empty, padded, unless
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._keys import Keys

LATENT, ROPE = 512, 64
MOST_SLOTS = 8192
_OPTIONS = {"sparse_block_size": 1, "sparse_mode": 0, "attention_mode": 2}


def split(vectors: Tensor, heads: int, size: int = LATENT) -> tuple[Tensor, Tensor]:
    """[T, H, d] -> [T, heads, size] and the rest as [T, heads, 64]."""
    first = padded(vectors[..., :size], heads, size)
    if vectors.shape[2] <= size:
        return first, vectors.new_zeros(len(vectors), heads, ROPE)
    return first, padded(vectors[..., size:], heads, ROPE)


def slots_of(keys: Keys) -> int:
    return keys.longest if keys.indices is None else keys.indices.shape[1]


def listed(keys: Keys, origin: Tensor) -> Tensor:
    """[T, slots] int32: what each query reads, with its first row counted as `origin` [T, 1], or -1."""
    _, begin, end = keys.spans.int()[..., None].unbind(1)
    if keys.indices is None:
        local = begin + torch.arange(keys.longest, dtype=torch.int32, device=begin.device)
    else:
        local = keys.indices.int()
    return (local + origin.int()).masked_fill_((local < begin) | (local >= end), -1)


def compacted(indices: Tensor, slots: int, filler: int) -> tuple[Tensor, Tensor]:
    """With the used slots first, and which queries [T] have none. The operators leave the results of such a
    query unspecified, so it is given `filler`.
    """
    used = indices >= 0
    places = (used.cumsum(1) - 1).masked_fill_(~used, slots)
    result, idle = indices.new_full((len(indices), slots + 1), -1).scatter_(1, places, indices), ~used.any(1)
    result[:, 0].masked_fill_(idle, filler)
    return result[:, :slots].contiguous(), idle


class _Call:
    """The operands that both passes share. The last key is a zero, for queries that read nothing."""

    def __init__(self, npu: Npu, q: Tensor, parts: Sequence[Keys | None]) -> None:
        present, lists, first = [keys for keys in parts if keys is not None], [], 0
        self.heads = q.shape[1] if npu.chip == "A5" else 1 << (q.shape[1] - 1).bit_length()
        for keys in present:
            lists.append(listed(keys, keys.spans[:, :1] + first))
            first += len(keys.rows)
        indices, self.idle = compacted(torch.cat(lists, 1), sum(map(slots_of, present)), first)
        rows = torch.cat([*(keys.rows for keys in present), q.new_zeros(1, q.shape[2])])
        (query, query_rope), (key, key_rope) = split(q, self.heads), split(rows[:, None], 1)
        key = key[None]
        self.operands = (query[None], key, key, indices[None, :, None])
        self.options = {"query_rope": query_rope[None], "key_rope": key_rope[None], **_OPTIONS}


def _mla(npu: Npu, q: Tensor, *args: Any) -> None:
    *parts, sinks, scale, out, log_sums = args
    call, (_, heads, width) = _Call(npu, q, parts), q.shape
    result, largest, mass = npu.npu_sparse_flash_attention(
        *call.operands, scale, return_softmax_lse=True, **call.options
    )
    result = result[0, :, :heads, :width]
    own = (largest + mass.log())[0, 0, :, :heads].masked_fill(call.idle[:, None], -math.inf)
    if sinks is None:
        log_sums.copy_(own)
    else:
        log_sums.copy_(torch.logaddexp(own, sinks.float()))
        result = result * (own - log_sums).exp().masked_fill_(call.idle[:, None], 0)[..., None]
    out[..., :LATENT], out[..., LATENT:] = result, 0


def _mla_backward(npu: Npu, q: Tensor, out: Tensor, grad: Tensor, grad_q: Tensor, *args: Any) -> None:
    log_sums, parts, sinks, scale, grad_keys, _, grad_sinks = args
    call, (_, heads, width) = _Call(npu, q, parts), q.shape
    # The log-sums hold the sinks, so with them as the maxima, and sums of 1, the shares come out right.
    shift = padded(log_sums.masked_fill(call.idle[:, None], 0), call.heads)[None, None]
    given = (padded(tensor[..., :LATENT], call.heads, LATENT)[None] for tensor in (grad, out))
    of_q, of_keys, of_values, of_q_rope, of_key_rope = npu.npu_sparse_flash_attention_grad(
        *call.operands, *given, shift, torch.ones_like(shift), scale, **call.options
    )
    grad_q[..., :LATENT] = of_q[0, :, :heads, :width]
    grad_q[..., LATENT:] = of_q_rope[0, :, :heads, : max(width - LATENT, 0)]
    of_rows, first = torch.cat((of_keys + of_values, of_key_rope), dim=3)[0, :, 0, :width], 0
    for keys, target in zip(parts, grad_keys, strict=True):
        if target is not None:
            target.copy_(of_rows[first : first + len(target)])
        first += 0 if keys is None else len(keys.rows)
    if sinks is not None:
        shares = (sinks - log_sums).exp().masked_fill_(call.idle[:, None], 0)
        grad_sinks.copy_(-(shares * (grad.float() * out).sum(2)).sum(0))


def _limit(npu: Npu, q: Tensor, original: Keys | None, compressed: Keys | None, *_: Any) -> str | None:
    heads, width = q.shape[1:]
    values = original.values if original and not compressed else None
    slots = sum(slots_of(keys) for keys in (original, compressed) if keys)
    return unless(
        is_half(q),
        not_empty(q),
        (heads <= 128, "torch_npu's sparse attention takes at most 128 heads"),
        (
            (values or width) <= LATENT and width <= LATENT + ROPE,
            "torch_npu's sparse attention takes values up to 512 wide, and keys up to 64 wider",
        ),
        (0 < slots <= MOST_SLOTS, "torch_npu's sparse attention is given lists of 1 to 8192 keys"),
    )


def _backward_limit(npu: Npu, q: Tensor, *args: Any) -> str | None:
    *_, parts, _, _, _, shares, _ = args
    unshared = all(wanted is None for wanted in shares)
    return _limit(npu, q, *parts) or unless((unshared, "torch_npu's backward does not give each key's share"))


RECIPES = {
    "mla": Recipe(("npu_sparse_flash_attention",), _mla, _limit),
    "mla_backward": Recipe(("npu_sparse_flash_attention_grad",), _mla_backward, _backward_limit),
}
