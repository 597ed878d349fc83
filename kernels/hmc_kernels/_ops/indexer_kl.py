"""The KL loss that trains an indexer towards the main attention.

The loss is a sum over queries of KL(target ‖ softmax of the indexer's scores), and one pass gives it with its
three gradients. Shapes are those of `lightning_indexer` and `sparse_flash_mla`.
"""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._keys import MainAttention, Queries
from hmc_kernels._ops.first_derivative import differentiable_once
from hmc_kernels._ops.indexer import check_indexer
from hmc_kernels._ops.operator import Operator
from hmc_kernels._ops.sparse_checks import CAUSAL, Batch, new_wide
from hmc_kernels._options import Layout, require


def indexer_kl_loss(
    q: Tensor,
    k: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    lse: Tensor,
    *,
    scale: float,
    indices: Tensor | None = None,
    keys_per_entry: int = 1,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> Tensor:
    """The loss with autograd, over `indices` or else over all visible entries.

    The target is the main attention of q to k with this `lse`, summed over its heads and scaled to sum to 1.
    An entry of the indexer stands for `keys_per_entry` neighbouring rows of k. Gradients reach `q_index`,
    `k_index` and `weights` only.
    """
    batch = check_indexer(q_index, k_index, weights, layout, backend, names="_index")
    batch.indices("indices", indices)
    if not isinstance(keys_per_entry, int) or keys_per_entry < 1:
        raise ValueError(f"keys_per_entry must be a positive integer, not {keys_per_entry!r}")
    _check_main(batch, q, k, k_index.shape[-2] * keys_per_entry, lse=lse)
    main = (q.detach(), k.detach(), lse.detach(), scale, keys_per_entry)
    loss = _forward(q_index, k_index, weights, indices, None, None, None, *main, backend, layout)[3]
    return differentiable_once(loss, "indexer_kl")


def dense_lightning_indexer_grad_kl_loss(
    q: Tensor,
    k: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    index_max: Tensor,
    index_sum: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Over all visible entries: (d_q_index, d_k_index, d_weights, loss).

    `softmax_max` and `softmax_sum` [B, S, H] are the main attention's; its lse and ones do as well.
    `index_max` and `index_sum` come from `dense_lightning_indexer_softmax_lse`.
    """
    batch = check_indexer(q_index, k_index, weights, layout, backend, names="_index")
    batch.by_query("index_max", index_max, "")
    batch.by_query("index_sum", index_sum, "")
    with torch.no_grad():
        main = _main(batch, q, k, q_rope, k_rope, softmax_max, softmax_sum, k_index.shape[-2])
        selection = (None, None, index_max, index_sum)
        return _forward(q_index, k_index, weights, *selection, *main, scale, 1, backend, layout)[:4]


def sparse_lightning_indexer_grad_kl_loss(
    q: Tensor,
    k: Tensor,
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Over the visible entries among `indices`: (d_q_index, d_k_index, d_weights, loss)."""
    batch = check_indexer(q_index, k_index, weights, layout, backend, names="_index")
    require(indices is not None, "the sparse loss needs indices")
    batch.indices("indices", indices)
    with torch.no_grad():
        main = _main(batch, q, k, q_rope, k_rope, softmax_max, softmax_sum, k_index.shape[-2])
        return _forward(
            q_index, k_index, weights, indices, None, None, None, *main, scale, 1, backend, layout
        )[:4]


def sparse_lightning_indexer_kl_loss_grad(
    q_index: Tensor,
    k_index: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    layout: Layout = CAUSAL,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Towards a `target` for each slot: (d_q_index, d_k_index, d_weights, the indexer's softmax by slot).

    The target may sum to less than 1, as the `cmp_softmax_l1_norm` of `sparse_flash_mla_backward` does.
    """
    batch = check_indexer(q_index, k_index, weights, layout, backend, names="_index")
    require(indices is not None, "the sparse loss needs indices")
    batch.indices("indices", indices)
    batch.by_query("target", target, "K", indices.shape[-1])
    with torch.no_grad():
        results = _forward(q_index, k_index, weights, indices, target, *[None] * 5, 1.0, 1, backend, layout)
    return *results[:3], results[4]


def _check_main(batch: Batch, q: Tensor, k: Tensor, keys: int, **by_head: Tensor) -> None:
    batch.by_query("q", q, "H, d", None, None, dtypes=(batch.q.dtype,))
    require(q.shape[-2] > 0 and q.shape[-1] > 0, "q has no heads, or heads of width 0")
    batch.keys("k", k, q.shape[-1], keys)
    for name, tensor in by_head.items():
        batch.by_query(name, tensor, "H", q.shape[-2])


def _main(
    batch: Batch, q: Tensor, k: Tensor, q_rope: Any, k_rope: Any, largest: Tensor, mass: Tensor, keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    _check_main(batch, q, k, keys, softmax_max=largest, softmax_sum=mass)
    if q_rope is not None or k_rope is not None:
        batch.by_query("q_rope", q_rope, "H, r", q.shape[-2], None, dtypes=(q.dtype,))
        batch.keys("k_rope", k_rope, q_rope.shape[-1], keys)
        q, k = torch.cat((q, q_rope), dim=-1), torch.cat((k, k_rope), dim=-1)
    return q, k, largest + mass.log()


def _fake(q: Tensor, k: Tensor, weights: Tensor, indices: Any, target: Any, *_: Any) -> tuple[Tensor, ...]:
    shares = new_wide(q, *([0] if target is None else target.shape))
    return *(t.new_empty(t.shape) for t in (q, k, weights)), new_wide(q), shares


def _run(q: Tensor, k: Tensor, weights: Tensor, indices: Any, target: Any, *args: Any) -> tuple[Tensor, ...]:
    largest, mass, main_q, main_k, log_sums, scale, keys_per_entry, backend, layout = args

    def flat(tensor: Tensor | None) -> Any:
        return tensor if tensor is None else tensor.flatten(0, q.ndim - 3)

    results = grad_q, grad_k, grad_weights, loss, shares = _fake(q, k, weights, indices, target)
    keys = Queries(q, layout).compressed(k, "indices", indices)
    if target is None:
        goal = MainAttention(flat(main_q), flat(main_k), flat(log_sums), scale, keys_per_entry)
    else:
        goal = flat(target)
    wide = new_wide(q, *weights.shape)
    outputs = (flat(grad_q), flat(grad_k), flat(wide), loss, None if target is None else flat(shares))
    select(backend, q).indexer_kl(flat(q), keys, flat(weights), goal, flat(largest), flat(mass), *outputs)
    grad_weights.copy_(wide)
    return results


def _save(ctx: Any, outputs: tuple[Tensor, ...], *_: Any) -> None:
    ctx.mark_non_differentiable(*outputs[:3], outputs[4])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outputs[:3])


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, ...]:
    return () if grads[3] is None else tuple(stored * grads[3] for stored in ctx.saved_tensors)


_forward = Operator(
    "indexer_kl",
    "Tensor q, Tensor k, Tensor weights, Tensor? indices, Tensor? target, Tensor? largest, Tensor? mass, "
    "Tensor? main_q, Tensor? main_k, Tensor? log_sums, float scale, int keys_per_entry, str backend",
    Layout,
    f"({', '.join(['Tensor'] * 5)})",
    _run,
    _fake,
)
_forward.register_autograd(_save, _differentiate)
