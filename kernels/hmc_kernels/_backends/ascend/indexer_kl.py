"""The indexer's KL loss, with its gradients.

torch_npu's dense operator fits main attention up to 128 + 64 wide. Wider, absorbed attention takes the sparse
one, which for the warm-up is given every visible key.

Both take for their target the mean over the heads of exp(score - maximum) / sum, and do not normalise it. A
window or a sink leaves the listed keys only a part of each head's attention, so that part is measured first.
"""

import math

import torch
from torch import Tensor

from hmc_kernels._backends.ascend import attention, indexer
from hmc_kernels._backends.ascend.attention import LATENT, ROPE, split
from hmc_kernels._backends.ascend.common import NpuKernel, fitting, padded, unless
from hmc_kernels._backends.ascend.lists import MOST_SLOTS, Lists, compacted, listed, picked, whole_spans
from hmc_kernels._backends.ascend.runs import Runs, runs_of
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._core.keys import Keys, MainAttention
from hmc_kernels._ops.indexer_kl import IndexerKl, KlOutputs

_DENSE, _SPARSE = "npu_dense_lightning_indexer_grad_kl_loss", "npu_sparse_lightning_indexer_grad_kl_loss"
_HEADS, _DENSE_SIZE = (32, 64, 128), 128
_SILENT = 1e30  # as the maximum of a head that was added, it leaves that head no share of the target


def _is_dense(keys: Keys, main: MainAttention) -> bool:
    return keys.indices is None and main.q.shape[2] <= _DENSE_SIZE + ROPE


def _normalising(npu: Npu, keys: Keys, main: MainAttention) -> Tensor:
    """[T, H]: the maxima under which, with sums of 1, each query's target sums to 1."""
    total = torch.full_like(main.log_sums, -math.inf, dtype=torch.float32)
    for skipped in range(0, keys.slots, MOST_SLOTS):  # only whole spans are longer than one list
        spans = keys.spans.clone()
        spans[:, 1] += skipped
        part = Keys(main.keys, spans, keys.indices, min(keys.longest - skipped, MOST_SLOTS))
        total = torch.logaddexp(total, attention.attend(npu, main.q, [part], main.scale, None))
    log_share = (total - main.log_sums).logsumexp(1, keepdim=True)
    return main.log_sums + (log_share - math.log(fitting(main.q.shape[1], _HEADS)))


def _dense(npu: Npu, runs: Runs, index: list[Tensor], main: MainAttention) -> tuple[Tensor, ...]:
    heads, options = fitting(main.q.shape[1], _HEADS), indexer.lengths(runs)
    query, query_rope = split(main.q, heads, _DENSE_SIZE)
    key, key_rope = split(main.keys[:, None].expand(-1, heads, -1), heads, _DENSE_SIZE)
    shift = padded(main.log_sums, heads, value=_SILENT).T[..., None].contiguous()
    statistics = (shift, torch.ones_like(shift), *getattr(npu, indexer.STATISTICS)(*index, **options))
    ropes = {"query_rope": query_rope, "key_rope": key_rope}
    return getattr(npu, _DENSE)(query, key, *index, *statistics, main.scale, **ropes, **options)


def _sparse(npu: Npu, lists: Lists, index: list[Tensor], main: MainAttention) -> tuple[Tensor, ...]:
    """Copies of a key divide its share equally, on both sides, which leaves the loss as it is."""
    heads, options = fitting(main.q.shape[1], _HEADS), indexer.lengths(lists.runs)
    query, query_rope = split(main.q, heads)
    key, key_rope = split(main.keys[:, None], 1)
    shift = padded(main.log_sums + lists.log_copies, heads, value=_SILENT)[None]
    rest = (lists.indices[:, None], shift, torch.ones_like(shift), main.scale)
    return getattr(npu, _SPARSE)(
        query, key, *index, *rest, query_rope=query_rope, key_rope=key_rope, **options
    )


def _indexer_kl(npu: Npu, call: IndexerKl, out: KlOutputs) -> None:
    assert call.main is not None
    (_, heads, width), keys, main, lists = call.q.shape, call.keys, call.main, None
    if not _is_dense(keys, main):
        lists = whole_spans(keys) if keys.indices is None else picked(compacted(listed(keys)), len(keys.rows))
    runs = lists.runs if lists else runs_of(keys)
    index = indexer.operands_in(runs, call, call.q.dtype if lists else torch.float32)
    main = main._replace(
        q=runs.of_queries(main.q),
        keys=runs.of_keys(main.keys),
        log_sums=runs.of_queries(_normalising(npu, keys, main)),
    )
    of_q, of_keys, of_weights, total = (
        _sparse(npu, lists, index, main) if lists else _dense(npu, runs, index, main)
    )
    runs.put(of_q[:, :heads, :width], out.grad_q, 0)
    runs.put(of_weights[:, :heads], out.grad_weights, 0)
    out.grad_keys.copy_(runs.sum_by_key(of_keys[:, 0, :width], len(keys.rows)))
    out.loss.copy_(total[0])


def _unsupported_reason(npu: Npu, call: IndexerKl, out: KlOutputs) -> str | None:
    if call.target is not None or (main := call.main) is None:
        return "torch_npu's loss works its target out from the main attention, and cannot be given one"
    (_, heads, width), dense = main.q.shape, _is_dense(call.keys, main)
    return (
        indexer.unsupported_operands(call)
        or npu.lacks(*((_DENSE, indexer.STATISTICS) if dense else ()))
        or unless(
            (main.keys_per_entry == 1, "torch_npu's loss needs one key of the main attention for each entry"),
            (heads <= 128 and width <= LATENT + ROPE, "torch_npu's loss takes up to 128 heads of 576 values"),
            (dense or call.keys.slots <= MOST_SLOTS, "torch_npu's loss takes lists of at most 8192 keys"),
        )
    )


KERNELS = (NpuKernel(IndexerKl, (_SPARSE, attention.FORWARD), _indexer_kl, _unsupported_reason),)
