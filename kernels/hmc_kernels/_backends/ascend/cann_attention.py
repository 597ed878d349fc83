"""DeepSeek-V4's attention on CANN's `sparse_flash_mla`, which knows its window, sinks and compressed keys."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from hmc_kernels._backends.ascend import cann_sequences
from hmc_kernels._backends.ascend.attention import LATENT, differentiate_sinks
from hmc_kernels._backends.ascend.cann_sequences import WINDOW, Sequences, ratio_of
from hmc_kernels._backends.ascend.common import NpuKernel, is_half, padded, unless
from hmc_kernels._backends.ascend.lists import MOST_SLOTS
from hmc_kernels._backends.ascend.runtime import CANN, Npu
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.keys import Queries
from hmc_kernels._core.size_classes import FEW_QUERIES
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.mla import Mla, MlaBackward, MlaCall, MlaGradients
from hmc_kernels._options import Layout

C = TypeVar("C", bound=MlaCall[Any])
_OPERATOR = "sparse_flash_mla"


def _operands(call: MlaCall[Out]) -> tuple[Sequences, dict[str, Any]]:
    assert call.original is not None and call.sinks is not None
    found = cann_sequences.find(call.original, call.compressed)
    operands = {
        "ori_kv": call.original.rows.detach()[found.original, None],
        "cmp_sparse_indices": found.picks,
    }
    if call.compressed is not None:
        operands["cmp_kv"] = call.compressed.rows.detach()[found.compressed, None]
    rest = {"sinks": call.sinks.detach().float().contiguous(), "softmax_scale": call.scale}
    return found, operands | rest | found.options


def _mla(npu: Npu, call: Mla, out: Attended) -> None:
    q, (found, operands) = call.q.detach().contiguous(), _operands(call)
    metadata = npu.sparse_flash_mla_metadata(q.shape[1], 1, LATENT, **found.options, **found.sizes)
    result, log_sums = npu.sparse_flash_mla(q, **operands, metadata=metadata, return_softmax_lse=True)
    out.out.copy_(result)
    out.log_sums.copy_(log_sums[0])


def _backward(npu: Npu, call: MlaBackward, out: MlaGradients) -> None:
    found, operands = _operands(call)
    if npu.chip == "A5":
        sizes = call.q.shape[1], 1, LATENT
        operands["metadata"] = npu.sparse_flash_mla_grad_metadata(*sizes, **found.options, **found.sizes)
    by_query = call.q, call.grad_out, call.forward.out, call.forward.log_sums[None]
    of_q, *of_keys = npu.sparse_flash_mla_grad(*(x.detach().contiguous() for x in by_query), **operands)[:3]
    out.grad_q.copy_(of_q)
    targets = out.grad_original, out.grad_compressed
    for target, rows, grad in zip(targets, (found.original, found.compressed), of_keys, strict=True):
        if target is not None and rows is not None:
            target.copy_(
                torch.zeros_like(target, dtype=torch.float32).index_add_(0, rows, grad[:, 0].float())
            )
    differentiate_sinks(call, None, out)


def _unsupported_reason(npu: Npu, call: MlaCall[Out], out: Out) -> str | None:
    (queries, heads, width), original, compressed = call.q.shape, call.original, call.compressed
    return unless(
        is_half(call.q),
        (queries > FEW_QUERIES, "a few queries would not repay waiting for the device"),
        (width == LATENT and heads <= 128 and heads.bit_count() == 1, "it takes 1, 2, 4 .. 128 heads of 512"),
        (original and 0 < original.slots <= WINDOW, f"it takes a window of {WINDOW} keys"),
        (
            not compressed or compressed.indices is None or compressed.slots <= MOST_SLOTS,
            "it takes 8192 picks",
        ),
        (call.sinks is not None, "it needs sinks"),
    )


def _backward_unsupported_reason(npu: Npu, call: MlaBackward, out: MlaGradients) -> str | None:
    reason = npu.lacks(f"{_OPERATOR}_grad_metadata") if npu.chip == "A5" else None
    return (reason or _unsupported_reason(npu, call, out)) or unless(
        (call.compressed or npu.chip == "A5", "its backward needs compressed keys on this chip"),
        (
            out.original_shares is out.compressed_shares is None,
            "its backward is not asked for each key's share",
        ),
    )


def _sample(call: C, draw: Draw) -> C:
    """Two prompts that are longer than the window."""
    assert call.original is not None
    tokens, compressed = WINDOW + 10, call.compressed
    queries = Queries(torch.empty(2, tokens, 1, 1), Layout(ratio=ratio_of(compressed) if compressed else 1))

    def rows(like: Tensor, count: int) -> Tensor:
        return draw.like(like, 2, count, LATENT, size=LATENT**-0.5)

    if compressed is not None:
        count, picks = tokens // ratio_of(compressed), None
        if compressed.indices is not None:
            seen = torch.arange(count) < torch.arange(1, tokens + 1)[:, None] // ratio_of(compressed)
            scores = draw.like(torch.empty(0), 2, tokens, count).masked_fill(~seen, -torch.inf)
            best, picks = scores.topk(min(count, compressed.slots))
            picks = padded(picks.masked_fill(best.isinf(), -1).int(), compressed.slots, value=-1)
        compressed = queries.compressed(rows(compressed.rows, count), "picks", picks, tokens)
    original = queries.original(rows(call.original.rows, tokens), None, WINDOW - 1, 0)
    return draw.record(call, 2 * tokens, original=original, compressed=compressed, scale=1.0)


def _forward_sample(call: Mla, out: Attended, draw: Draw) -> tuple[Mla, Attended]:
    call = _sample(call, draw)
    return call, draw.record(out, len(call.q))


def _backward_sample(call: MlaBackward, out: MlaGradients, draw: Draw) -> tuple[MlaBackward, MlaGradients]:
    return _sample(call, draw).with_forward(out, draw)


KERNELS = (
    NpuKernel(
        Mla,
        (_OPERATOR, f"{_OPERATOR}_metadata"),
        _mla,
        _unsupported_reason,
        {"library": CANN, "sample": _forward_sample},
    ),
    NpuKernel(
        MlaBackward,
        (f"{_OPERATOR}_grad",),
        _backward,
        _backward_unsupported_reason,
        {"library": CANN, "sample": _backward_sample},
    ),
)
