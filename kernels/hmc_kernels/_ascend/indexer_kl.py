"""The indexer's KL loss, with its gradients.

torch_npu's dense operator fits main attention up to 128 + 64 wide. Wider, absorbed attention takes the sparse
one, which for the warm-up is given every visible key.
"""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._ascend import indexer
from hmc_kernels._ascend.attention import LATENT, MOST_SLOTS, ROPE, compacted, listed, slots_of, split
from hmc_kernels._ascend.recipes import Recipe, fitting, padded, unless
from hmc_kernels._ascend.runs import Runs, runs_of
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._keys import Keys, MainAttention

_DENSE, _SPARSE = "npu_dense_lightning_indexer_grad_kl_loss", "npu_sparse_lightning_indexer_grad_kl_loss"
_HEADS, _DENSE_SIZE, _MOST_QUERIES = (32, 64, 128), 128, 8192
_SILENT = 1e30  # as the maximum of a head that was added, it leaves that head no share of the target


def _is_dense(keys: Keys, main: MainAttention) -> bool:
    return keys.indices is None and main.q.shape[2] <= _DENSE_SIZE + ROPE


def _dense(npu: Npu, runs: Runs, index: list[Tensor], main: MainAttention) -> tuple[Tensor, ...]:
    heads, options = fitting(main.q.shape[1], _HEADS), indexer.lengths(runs, dense=True)
    query, query_rope = split(main.q, heads, _DENSE_SIZE)
    key, key_rope = split(main.keys[:, None].expand(-1, heads, -1), heads, _DENSE_SIZE)
    shift = padded(main.log_sums, heads, value=_SILENT).T[..., None].contiguous()
    statistics = (shift, torch.ones_like(shift), *getattr(npu, indexer.STATISTICS)(*index, **options))
    ropes = {"query_rope": query_rope, "key_rope": key_rope}
    return getattr(npu, _DENSE)(query, key, *index, *statistics, main.scale, **ropes, **options)


def _sparse(npu: Npu, runs: Runs, index: list[Tensor], main: MainAttention, keys: Keys) -> tuple[Tensor, ...]:
    heads, options = fitting(main.q.shape[1], _HEADS), indexer.lengths(runs, dense=False)
    in_run = runs.of_queries(listed(keys, -keys.spans[:, 1:2]))
    indices, idle = compacted(in_run, -(-slots_of(keys) // 1024) * 1024, 0)
    # A query that lists no key gets one, with a share of 1 on both sides, and so has no loss.
    query, query_rope = split(main.q.masked_fill(idle[:, None, None], 0), heads)
    key, key_rope = split(main.keys[:, None], 1)
    shift = padded(main.log_sums.masked_fill(idle[:, None], 0), heads, value=_SILENT)[None]
    rest = (indices[:, None], shift, torch.ones_like(shift), main.scale)
    return getattr(npu, _SPARSE)(
        query, key, *index, *rest, query_rope=query_rope, key_rope=key_rope, **options
    )


def _indexer_kl(npu: Npu, q: Tensor, keys: Keys, weights: Tensor, main: MainAttention, *args: Any) -> None:
    _, _, grad_q, grad_keys, grad_weights, loss, _ = args
    dense, (_, heads, width) = _is_dense(keys, main), q.shape
    runs = runs_of(keys) if dense else runs_of(keys, _MOST_QUERIES)
    index = indexer.operands_in(runs, q, keys, weights, torch.float32 if dense else q.dtype)
    main = main._replace(
        q=runs.of_queries(main.q),
        keys=runs.of_keys(main.keys),
        log_sums=runs.of_queries(main.log_sums).float(),
    )
    of_q, of_keys, of_weights, total = (
        _dense(npu, runs, index, main) if dense else _sparse(npu, runs, index, main, keys)
    )
    runs.put(of_q[:, :heads, :width], grad_q, 0)
    runs.put(of_weights[:, :heads], grad_weights, 0)
    of_keys = of_keys[:, 0, :width]
    if runs.keys is not None:
        of_keys = torch.zeros_like(grad_keys, dtype=torch.float32).index_add_(0, runs.keys, of_keys.float())
    grad_keys.copy_(of_keys)
    loss.copy_(total[0])


def _limit(npu: Npu, q: Tensor, keys: Keys, weights: Tensor, target: Any, *_: Any) -> str | None:
    if not isinstance(target, MainAttention):
        return "torch_npu's loss works its target out from the main attention, and cannot be given one"
    heads, width = target.q.shape[1:]
    listable = _is_dense(keys, target) or slots_of(keys) <= MOST_SLOTS
    return indexer.limit(npu, q, keys, weights) or unless(
        (target.keys_per_entry == 1, "torch_npu's loss needs one key of the main attention for each entry"),
        (heads <= 128 and width <= LATENT + ROPE, "torch_npu's loss takes up to 128 heads of 576 values"),
        (listable, "torch_npu's loss takes lists of at most 8192 keys"),
    )


RECIPES = {"indexer_kl": Recipe((_SPARSE, _DENSE, indexer.STATISTICS), _indexer_kl, _limit)}
