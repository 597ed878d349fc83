"""The model that computes the loss: its head may be fused into that, and its indexers may add to it."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hmc_kernels._interface import running
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.state import Forward, Patch, Probed, UnsupportedError, patch_of
from hmc_patches.core.swap import has_forward_override, stock_class
from hmc_patches.modules.loss import head
from hmc_patches.modules.sparse import training
from hmc_patches.modules.sparse.indexer_loss import KEYWORD, IndexerLossContext


class Losses(NamedTuple):
    fused: bool
    indexers: training.Training | None


def recognises(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and "labels" in parameters_of(stock_class(module).forward)


def _is_ours(forward: object) -> bool:
    return hasattr(forward, "_hmc_loss")


def unsupported_reason(module: nn.Module) -> str | None:
    """accelerate wraps a model's forward for mixed precision. A wrapper around ours still runs it."""
    if has_forward_override(module) and not _is_ours(inspect.unwrap(module.forward, stop=_is_ours)):
        return "another library has wrapped its forward: patch it before accelerator.prepare"
    return None


def remark(module: nn.Module, patch: Patch[Losses]) -> str | None:
    reason = patch.detail.fused and head.unsupported_reason(module)
    return f"it computes all the logits: {reason}" if reason else None


def wanted(module: nn.Module, asked: Losses) -> Losses | None:
    """What of it applies to this model."""
    losses = asked if training.has_indexers(module) else asked._replace(indexers=None)
    return losses if any(losses) else None


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch:
    """The caller adds the `Losses`."""
    if reason := unsupported_reason(module):
        raise UnsupportedError(reason)
    return Patch(backend)


def build(stock: ModuleClass, patch: Patch[Losses]) -> Forward:
    names = parameters_of(stock.forward)
    if patch.detail.indexers:
        training.prepare_outputs(stock.forward)

    @functools.wraps(stock.forward)
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        current = patch_of(self)  # a wrapper may hold this function from before the model was patched again
        if current is None or KEYWORD in kwargs:
            return stock.forward(self, *args, **kwargs)
        fused, indexers = current.detail
        call = by_name(names, args, kwargs)
        if fused:
            skips = kwargs.pop("skip_logits", None)
            fused = (self.training if skips is None else skips) and call.get("labels") is not None
        trains_indexers = indexers is not None and self.training and torch.is_grad_enabled()
        if not (fused or trains_indexers):
            return stock.forward(self, *args, **kwargs)
        wants_dict, kwargs["return_dict"] = kwargs.get("return_dict"), True
        if trains_indexers:
            kwargs[KEYWORD] = IndexerLossContext(dense=indexers.mode == "dense")

        def run(model: PreTrainedModel) -> ModelOutput:
            return stock.forward(model, *args, **kwargs)

        with running(self):  # PEFT calls this method, and not the model
            output = head.without_logits(self, run, current.backend) if fused else run(self)
        if trains_indexers:
            output = training.add_loss(output, kwargs[KEYWORD], indexers.coefficient, call)
        return (
            output if (self.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()
        )

    forward._hmc_loss = True  # type: ignore[attr-defined]
    return forward
