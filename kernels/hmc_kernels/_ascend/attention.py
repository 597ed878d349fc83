"""Sparse flash MLA on torch_npu's sparse attention.

The operator knows one list of keys, of width 512 + 64, and no window, mask or usable sink. So the batch
becomes one sequence, each query lists the rows that it reads, narrower keys are filled with zeros, and sinks
join through the log-sums afterwards.

Only the forward on A2 and A3 masks a slot of -1. Elsewhere an unused slot names a padding key, which the last
column gives a score so low that its share is 0. Keys of the full width have no column to spare, and are cut
into causal runs instead, which alone waits for the device.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._ascend.lists import MOST_SLOTS, SLOT_MULTIPLE, compacted, listed, picked, round_up, slots_of
from hmc_kernels._ascend.recipes import Recipe, fitting, is_half, not_empty, padded, unless
from hmc_kernels._ascend.runs import MOST_KEYS, equal_runs
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._keys import Keys

LATENT, ROPE = 512, 64
FORWARD = "npu_sparse_flash_attention"
_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_A5_HEADS = tuple(sorted((*_HEADS, 3, 6, 12, 24, 48)))
#: The last column of queries and of padding keys. float16 holds both.
_QUERY_MARK, _PADDING_MARK = 2.0**8, -(2.0**15)
_LEAST_SCALE = 1e-4  # which leaves a padding key a score below -800


def split(vectors: Tensor, heads: int, size: int = LATENT) -> tuple[Tensor, Tensor]:
    """[T, H, d] -> [T, heads, size] and the rest as [T, heads, 64]."""
    first = padded(vectors[..., :size], heads, size)
    if vectors.shape[2] <= size:
        return first, vectors.new_zeros(len(vectors), heads, ROPE)
    return first, padded(vectors[..., size:], heads, ROPE)


def _is_causal(npu: Npu, backward: bool) -> bool:
    """One revision of the backward for A5 has no unmasked mode."""
    return backward and npu.chip == "A5"


def _padding_keys(npu: Npu, queries: int, slots: int, backward: bool) -> int:
    """With no more keys than slots, the backward would ignore the lists and read them all.

    Under a causal mask, the first query must still see every key that may be listed.
    """
    return slots + (queries - 1 if _is_causal(npu, backward) else 0)


class _Call:
    """The operands that both passes share.

    Attributes:
        idle: [T, 1]: the queries that read nothing, whose results the operators leave unspecified.
        log_copies: As `Lists` has them.
    """

    def __init__(self, npu: Npu, q: Tensor, parts: Sequence[Keys | None], backward: bool) -> None:
        present, lists, count = [keys for keys in parts if keys is not None], [], 0
        for keys in present:
            lists.append(listed(keys, count))
            count += len(keys.rows)
        indices, rows = compacted(torch.cat(lists, 1)), torch.cat([keys.rows for keys in present])
        self.heads = fitting(q.shape[1], _A5_HEADS if npu.chip == "A5" else _HEADS)
        self.idle, multiple = indices[:, :1] < 0, SLOT_MULTIPLE if backward else 1
        self.log_copies: Tensor | float = 0.0
        causal = _is_causal(npu, backward)
        if not backward and npu.chip != "A5":
            rows = functional.pad(rows, (0, 0, 0, 1))
            indices[:, :1].masked_fill_(self.idle, count)
            self.runs = equal_runs(1, len(q), len(rows), q.device)
        elif q.shape[2] < LATENT + ROPE:
            slots = round_up(indices.shape[1], multiple)
            q = padded(q, LATENT + ROPE)
            rows = padded(rows, count + _padding_keys(npu, len(q), slots, backward), LATENT + ROPE)
            q[..., -1], rows[count:, -1] = _QUERY_MARK, _PADDING_MARK
            indices = padded(indices, slots, value=-1)
            indices = indices.where(indices >= 0, torch.arange(count, count + slots, device=q.device).int())
            self.runs = equal_runs(1, len(q), len(rows), q.device)
        else:
            self.runs, indices, self.log_copies = picked(indices, count, multiple)
            self.runs.require_trainable()
            causal = True
        self.rows = len(rows)
        query, query_rope = split(self.runs.of_queries(q), self.heads)
        key, key_rope = split(self.runs.of_keys(rows)[:, None], 1)
        self.operands = (query, key, key, indices[:, None].contiguous())
        self.options = {"query_rope": query_rope, "key_rope": key_rope, "sparse_mode": 3 if causal else 0}
        self.options |= {"sparse_block_size": 1, "attention_mode": 2}


def attend(npu: Npu, q: Tensor, parts: Sequence[Keys | None], scale: float, out: Tensor | None) -> Tensor:
    """Fills `out` [T, H, up to 512] and returns the log-sums [T, H], both without sinks."""
    call, heads = _Call(npu, q, parts, backward=False), q.shape[1]
    lengths = dict(zip(("actual_seq_lengths_query", "actual_seq_lengths_kv"), call.runs.ends, strict=True))
    options = {"layout_query": "TND", "layout_kv": "TND", "return_softmax_lse": True}
    result, largest, mass = getattr(npu, FORWARD)(*call.operands, scale, **lengths, **options, **call.options)
    if out is not None:
        call.runs.put(result[:, :heads, : out.shape[2]], out, 0)
    own = largest.new_empty(len(q), heads)
    call.runs.put((largest + mass.log())[0, :, :heads], own, -math.inf)
    return own.masked_fill_(call.idle, -math.inf)


def _mla(npu: Npu, q: Tensor, *args: Any) -> None:
    *parts, sinks, scale, out, log_sums = args
    own = attend(npu, q, parts, scale, values := out[..., :LATENT])
    out[..., LATENT:] = 0
    if sinks is None:
        log_sums.copy_(own)
    else:
        log_sums.copy_(torch.logaddexp(own, sinks.float()))
        values.copy_(values * (own - log_sums).exp().masked_fill_(own == -math.inf, 0)[..., None])


def _mla_backward(npu: Npu, q: Tensor, out: Tensor, grad: Tensor, grad_q: Tensor, *args: Any) -> None:
    log_sums, parts, sinks, scale, grad_keys, _, grad_sinks = args
    call, (_, heads, width) = _Call(npu, q, parts, backward=True), q.shape
    runs = call.runs
    # The log-sums hold the sinks, so with them as the maxima, and sums of 1, the shares come out right.
    shift = padded(runs.of_queries(log_sums.masked_fill(call.idle, 0)) + call.log_copies, call.heads)[None]
    given = (padded(runs.of_queries(tensor[..., :LATENT]), call.heads, LATENT) for tensor in (grad, out))
    lengths = {"actual_seq_qlen": runs.ends[0], "actual_seq_kvlen": runs.ends[1], "layout": "TND"}
    of_q, of_keys, of_values, of_q_rope, of_key_rope = npu.npu_sparse_flash_attention_grad(
        *call.operands, *given, shift, torch.ones_like(shift), scale, **lengths, **call.options
    )
    runs.put(of_q[:, :heads, :width], grad_q[..., :LATENT], 0)
    runs.put(of_q_rope[:, :heads, : max(width - LATENT, 0)], grad_q[..., LATENT:], 0)
    of_rows = runs.sum_by_key(torch.cat((of_keys + of_values, of_key_rope), dim=2)[:, 0, :width], call.rows)
    first = 0
    for keys, target in zip(parts, grad_keys, strict=True):
        if target is not None:
            target.copy_(of_rows[first : first + len(target)])
        first += 0 if keys is None else len(keys.rows)
    if sinks is not None:
        shares = (sinks - log_sums).exp().masked_fill_(call.idle, 0)
        grad_sinks.copy_(-(shares * (grad.float() * out).sum(2)).sum(0))


def _limit(npu: Npu, q: Tensor, original: Keys | None, compressed: Keys | None, *args: Any) -> str | None:
    (heads, width), scale = q.shape[1:], args[1]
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
        (scale >= _LEAST_SCALE, f"a scale below {_LEAST_SCALE} would not hide unused slots from torch_npu"),
    )


def _backward_limit(npu: Npu, q: Tensor, *args: Any) -> str | None:
    *_, parts, sinks, scale, _, shares, _ = args
    present = [keys for keys in parts if keys]
    padding = _padding_keys(npu, len(q), round_up(sum(map(slots_of, present))), backward=True)
    longest = max(len(q), padding + sum(len(keys.rows) for keys in present))
    return _limit(npu, q, *parts, sinks, scale) or unless(
        (all(wanted is None for wanted in shares), "torch_npu's backward does not give each key's share"),
        (
            longest <= MOST_KEYS or q.shape[2] == LATENT + ROPE,  # runs are measured once they are cut
            f"torch_npu's backward takes at most {MOST_KEYS} queries or padded keys in a batch",
        ),
    )


RECIPES = {
    "mla": Recipe((FORWARD,), _mla, _limit),
    "mla_backward": Recipe(("npu_sparse_flash_attention_grad",), _mla_backward, _backward_limit),
}
