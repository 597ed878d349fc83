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

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._backends.ascend.common import NpuKernel, fitting, is_half, not_empty, padded, unless
from hmc_kernels._backends.ascend.lists import MOST_SLOTS, SLOT_MULTIPLE, compacted, listed, picked, round_up
from hmc_kernels._backends.ascend.runs import MOST_KEYS, equal_runs
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.keys import Keys
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.mla import Mla, MlaBackward, MlaCall, MlaGradients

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


class _Operands:
    """What both passes share.

    Attributes:
        idle: [T, 1]: the queries that read nothing, whose results the operators leave unspecified.
        log_copies: As `Lists` has them.
    """

    def __init__(self, npu: Npu, q: Tensor, parts: Sequence[Keys], backward: bool) -> None:
        lists, count = [], 0
        for keys in parts:
            lists.append(listed(keys, count))
            count += len(keys.rows)
        indices, rows = compacted(torch.cat(lists, 1)), torch.cat([keys.rows for keys in parts])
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
        self.tensors = (query, key, key, indices[:, None].contiguous())
        self.options = {"query_rope": query_rope, "key_rope": key_rope, "sparse_mode": 3 if causal else 0}
        self.options |= {"sparse_block_size": 1, "attention_mode": 2}


def attend(npu: Npu, q: Tensor, parts: Sequence[Keys], scale: float, out: Tensor | None) -> Tensor:
    """Fills `out` [T, H, up to 512] and returns the log-sums [T, H], both without sinks."""
    given, heads = _Operands(npu, q, parts, backward=False), q.shape[1]
    lengths = dict(zip(("actual_seq_lengths_query", "actual_seq_lengths_kv"), given.runs.ends, strict=True))
    options = {"layout_query": "TND", "layout_kv": "TND", "return_softmax_lse": True, **given.options}
    result, largest, mass = getattr(npu, FORWARD)(*given.tensors, scale, **lengths, **options)
    if out is not None:
        given.runs.put(result[:, :heads, : out.shape[2]], out, 0)
    own = largest.new_empty(len(q), heads)
    given.runs.put((largest + mass.log())[0, :, :heads], own, -math.inf)
    return own.masked_fill_(given.idle, -math.inf)


def _mla(npu: Npu, call: Mla, out: Attended) -> None:
    own = attend(npu, call.q, call.parts(), call.scale, values := out.out[..., :LATENT])
    out.out[..., LATENT:] = 0
    if call.sinks is None:
        out.log_sums.copy_(own)
    else:
        out.log_sums.copy_(torch.logaddexp(own, call.sinks.float()))
        values.copy_(values * (own - out.log_sums).exp().masked_fill_(own == -math.inf, 0)[..., None])


def _backward(npu: Npu, call: MlaBackward, out: MlaGradients) -> None:
    given, (_, heads, width) = _Operands(npu, call.q, call.parts(), backward=True), call.q.shape
    runs, log_sums = given.runs, call.forward.log_sums
    # The log-sums hold the sinks, so with them as the maxima, and sums of 1, the shares come out right.
    shift = padded(runs.of_queries(log_sums.masked_fill(given.idle, 0)) + given.log_copies, given.heads)[None]
    by_query = (
        padded(runs.of_queries(tensor[..., :LATENT]), given.heads, LATENT)
        for tensor in (call.grad_out, call.forward.out)
    )
    lengths = {"actual_seq_qlen": runs.ends[0], "actual_seq_kvlen": runs.ends[1], "layout": "TND"}
    of_q, of_keys, of_values, of_q_rope, of_key_rope = npu.npu_sparse_flash_attention_grad(
        *given.tensors, *by_query, shift, torch.ones_like(shift), call.scale, **lengths, **given.options
    )
    runs.put(of_q[:, :heads, :width], out.grad_q[..., :LATENT], 0)
    runs.put(of_q_rope[:, :heads, : max(width - LATENT, 0)], out.grad_q[..., LATENT:], 0)
    of_rows = runs.sum_by_key(torch.cat((of_keys + of_values, of_key_rope), dim=2)[:, 0, :width], given.rows)
    originals = 0 if call.original is None else len(call.original.rows)
    for first, target in ((0, out.grad_original), (originals, out.grad_compressed)):
        if target is not None:
            target.copy_(of_rows[first : first + len(target)])
    differentiate_sinks(call, given.idle, out)


def differentiate_sinks(call: MlaBackward, idle: Tensor | None, out: MlaGradients) -> None:
    if call.sinks is not None and out.grad_sinks is not None:
        shares = (call.sinks - call.forward.log_sums).exp()
        shares = shares if idle is None else shares.masked_fill_(idle, 0)
        out.grad_sinks.copy_(-(shares * (call.grad_out.float() * call.forward.out).sum(2)).sum(0))


def _unsupported_reason(npu: Npu, call: MlaCall[Out], out: Out) -> str | None:
    (_, heads, width), slots = call.q.shape, sum(keys.slots for keys in call.parts())
    values = call.original.values if call.original and not call.compressed else None
    return unless(
        is_half(call.q),
        not_empty(call.q),
        (heads <= 128, "torch_npu's sparse attention takes at most 128 heads"),
        (
            (values or width) <= LATENT and width <= LATENT + ROPE,
            "torch_npu's sparse attention takes values up to 512 wide, and keys up to 64 wider",
        ),
        (0 < slots <= MOST_SLOTS, "torch_npu's sparse attention is given lists of 1 to 8192 keys"),
        (call.scale >= _LEAST_SCALE, f"a scale below {_LEAST_SCALE} would show torch_npu the unused slots"),
    )


def _backward_unsupported_reason(npu: Npu, call: MlaBackward, out: MlaGradients) -> str | None:
    (queries, _, width), parts = call.q.shape, call.parts()
    padding = _padding_keys(npu, queries, round_up(sum(keys.slots for keys in parts)), backward=True)
    longest = max(queries, padding + sum(len(keys.rows) for keys in parts))
    no_shares = out.original_shares is None and out.compressed_shares is None
    return _unsupported_reason(npu, call, out) or unless(
        (no_shares, "torch_npu's backward does not give each key's share"),
        (
            longest <= MOST_KEYS or width == LATENT + ROPE,  # runs are measured once they are cut
            f"torch_npu's backward takes at most {MOST_KEYS} queries or padded keys in a batch",
        ),
    )


KERNELS = (
    NpuKernel(Mla, (FORWARD,), _mla, _unsupported_reason),
    NpuKernel(MlaBackward, (f"{FORWARD}_grad",), _backward, _backward_unsupported_reason),
)
