"""The model that computes the loss: its head may be fused into that, and its indexers may add to it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.state import Patch, UnsupportedError, patch_of
from hmc_patches.core.swap import is_foreign, stock_class
from hmc_patches.modules.loss import head
from hmc_patches.modules.sparse import training
from hmc_patches.modules.sparse.indexer_loss import KEYWORD, Lesson


class Losses(NamedTuple):
    fused: bool
    indexers: training.Training | None


def recognises(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and "labels" in parameters_of(stock_class(module).forward)


def _is_ours(forward: object) -> bool:
    return hasattr(forward, "_hmc_loss")


def obstacle(module: nn.Module) -> str | None:
    """accelerate wraps a model's forward for mixed precision. A wrapper around ours still runs it."""
    if is_foreign(module) and not _is_ours(inspect.unwrap(module.forward, stop=_is_ours)):
        return "another library has wrapped its forward: patch it before accelerator.prepare"
    return None


def remark(module: nn.Module, patch: Patch) -> str | None:
    reason = patch.detail.fused and head.obstacle(module)
    return f"it computes all the logits: {reason}" if reason else None


def wanted(module: nn.Module, asked: Losses) -> Losses | None:
    """What of it applies to this model."""
    losses = asked if training.has_indexers(module) else asked._replace(indexers=None)
    return losses if any(losses) else None


def plan(module: nn.Module, backend: str, probed: dict[Any, Any]) -> Patch:
    """The caller adds the `Losses`."""
    if reason := obstacle(module):
        raise UnsupportedError(reason)
    return Patch(backend)


def build(stock: Any, patch: Patch) -> Callable[..., Any]:
    names = parameters_of(stock.forward)
    if patch.detail.indexers:
        training.prepare_outputs(stock.forward)

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = patch_of(self)  # a wrapper may hold this function from before the model was patched again
        if current is None or KEYWORD in kwargs:
            return stock.forward(self, *args, **kwargs)
        fused, indexers = current.detail
        call = by_name(names, args, kwargs)
        if fused:
            skips = kwargs.pop("skip_logits", None)
            fused = (self.training if skips is None else skips) and call.get("labels") is not None
        teaches = indexers is not None and self.training and torch.is_grad_enabled()
        if not (fused or teaches):
            return stock.forward(self, *args, **kwargs)
        wants_dict, kwargs["return_dict"] = kwargs.get("return_dict"), True
        if teaches:
            kwargs[KEYWORD] = Lesson(dense=indexers.mode == "dense")

        def run(model: Any) -> Any:
            return stock.forward(model, *args, **kwargs)

        output = head.without_logits(self, run, current.backend) if fused else run(self)
        if teaches:
            output = training.add_loss(output, kwargs[KEYWORD], indexers.coefficient, call)
        return (
            output if (self.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()
        )

    forward._hmc_loss = True  # type: ignore[attr-defined]
    return forward
