"""Carries the indexers' losses out of one forward pass.

An `IndexerLossContext` travels down in the keyword arguments. Each indexer leaves its operands on it,
and that indexer's attention computes the loss.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels import Layout, indexer_kl_loss

KEYWORD = "hmc_indexer_loss"


class IndexerInputs(NamedTuple):
    """An indexer's operands, from detached inputs, and what it picked.

    Attributes:
        tokens: For an indexer of tokens or groups, where each real token lies among the attention's keys,
            [B, N].
        seen: With `tokens`, each query's first token and its count of tokens.
    """

    q: Tensor
    k: Tensor
    weights: Tensor
    picks: Tensor
    layout: Layout
    tokens: Any = None
    seen: Any = None


class _AttachLoss(torch.autograd.Function):
    """Passes x through, and gives `loss` the gradient that the total got."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, loss_context: "IndexerLossContext") -> Tensor:
        ctx.loss_context = loss_context
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        weight = ctx.loss_context.gradient
        return grad, None if weight is None else weight.to(grad.device), None


class _RecordGradient(torch.autograd.Function):
    """Notes the total's gradient. It depends on the model's output, so backward comes here first."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, output: Tensor, loss_context: "IndexerLossContext") -> Tensor:
        ctx.loss_context = loss_context
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.loss_context.gradient = grad
        return grad, None, None


class IndexerLossContext:
    def __init__(self, dense: bool) -> None:
        self.dense = dense
        self.indexer_inputs: IndexerInputs | None = None
        self.gradient: Tensor | None = None
        self._losses: list[Tensor] = []
        self._closed = False
        # Reentrant checkpointing runs a layer without autograd, and again with it inside backward.
        self._without_graph: set[int] = set()

    def take_indexer_inputs(self) -> IndexerInputs | None:
        indexer_inputs, self.indexer_inputs = self.indexer_inputs, None
        return indexer_inputs

    def add_kl_loss(
        self,
        attention: Any,
        indexer_inputs: IndexerInputs,
        q: Tensor,
        keys: Tensor,
        lse: Tensor,
        output: Tensor,
        backend: str,
    ) -> Tensor:
        """Adds the loss against this attention. Use the returned tensor in place of the layer's `output`."""
        dtype, entries = indexer_inputs.q.dtype, indexer_inputs.k.shape[1]
        loss = indexer_kl_loss(
            q.to(dtype),
            keys.to(dtype),
            indexer_inputs.q,
            indexer_inputs.k,
            indexer_inputs.weights,
            lse,
            scale=attention.scaling,
            indices=None if self.dense else indexer_inputs.picks,
            keys_per_entry=keys.shape[1] // entries if entries else 1,
            layout=indexer_inputs.layout,
            backend=backend,
        )
        if self._closed:
            is_rerun = attention.layer_idx in self._without_graph
            return _AttachLoss.apply(output, loss, self) if is_rerun else output
        self._losses.append(loss)
        if not torch.is_grad_enabled():
            self._without_graph.add(attention.layer_idx)
        return output

    def close(self, output: Tensor) -> Tensor:
        """The sum over layers and queries."""
        losses, self._losses, self._closed = self._losses, [], True
        total = sum((loss.to(output.device) for loss in losses), output.new_zeros((), dtype=torch.float32))
        return _RecordGradient.apply(total, output, self) if self._without_graph else total
