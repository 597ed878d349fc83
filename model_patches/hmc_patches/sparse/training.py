"""Indexer training: the model's forward opens a lesson, and adds what comes back to its loss."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hmc_patches.namespaces import parameters_of
from hmc_patches.sparse import is_indexer
from hmc_patches.sparse.lesson import KEYWORD, Lesson
from hmc_patches.state import Patch, UnsupportedError, patch_of, warn
from hmc_patches.swap import is_foreign, stock_class

MODES = ("dense", "sparse")
_IGNORED_LABEL = -100
_EXTENDED: dict[type, type] = {}


class Training(NamedTuple):
    mode: str
    coefficient: float


def recognises(module: nn.Module) -> bool:
    """A model that computes a loss, and has indexers."""
    if not isinstance(module, PreTrainedModel) or "labels" not in parameters_of(stock_class(module).forward):
        return False
    return any(map(is_indexer, module.modules()))


def _is_ours(forward: object) -> bool:
    return hasattr(forward, "_hmc_teaches")


def obstacle(module: nn.Module) -> str | None:
    """accelerate wraps a model's forward for mixed precision. A wrapper around ours still runs it."""
    if is_foreign(module) and not _is_ours(inspect.unwrap(module.forward, stop=_is_ours)):
        return "another library has wrapped its forward: patch it before accelerator.prepare"
    return None


def plan(module: nn.Module, backend: str, probed: dict[Any, Any]) -> Patch:
    """The caller adds the `Training`."""
    if reason := obstacle(module):
        raise UnsupportedError(reason)
    return Patch(backend)


def _output_class(stock: type) -> type:
    """The model's own output class, with one more field."""
    if stock not in _EXTENDED:
        field = ("indexer_loss", Tensor | None, dataclasses.field(default=None))
        extended: Any = dataclasses.make_dataclass(stock.__name__, [field], bases=(stock,))
        extended.__reduce__ = lambda output: (_extend, (stock, dict(output)))
        _EXTENDED[stock] = extended
    return _EXTENDED[stock]


def _extend(stock: type, fields: dict[str, Any]) -> Any:
    return _output_class(stock)(**fields)


def _token_count(call: dict[str, Any]) -> Any:
    """What the model's own loss is divided by, so that accumulated steps add up to one large batch."""
    if call.get("num_items_in_batch") is not None:
        return call["num_items_in_batch"]
    if call.get("shift_labels") is not None:
        return (call["shift_labels"] != _IGNORED_LABEL).sum()
    if call.get("labels") is not None:
        return (call["labels"][..., 1:] != _IGNORED_LABEL).sum()
    mask = call.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.sum()
    tokens = call["inputs_embeds"] if call.get("input_ids") is None else call["input_ids"]
    return tokens.shape[0] * tokens.shape[1]


def build(stock: Any, patch: Patch) -> Callable[..., Any]:
    names = parameters_of(stock.forward)
    returns = inspect.signature(stock.forward).return_annotation
    for output_class in filter(dataclasses.is_dataclass, get_args(returns) or [returns]):
        _output_class(cast(type, output_class))  # now, because torch.compile cannot make a class

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = patch_of(self)  # a wrapper may hold this function from before the model was patched again
        if current is None or not (self.training and torch.is_grad_enabled()) or KEYWORD in kwargs:
            return stock.forward(self, *args, **kwargs)
        mode, coefficient = current.detail
        wants_dict = kwargs.pop("return_dict", None)
        lesson = Lesson(dense=mode == "dense")
        output = stock.forward(self, *args, **kwargs, return_dict=True, **{KEYWORD: lesson})
        total = lesson.close(output.logits)
        if not total.requires_grad:
            warn("the indexers learn nothing, because their parameters are frozen: set requires_grad on them")
        count = torch.as_tensor(
            _token_count(dict(zip(names, args, strict=False)) | kwargs), device=total.device
        )
        fields = {**output, "indexer_loss": total / count.clamp(min=1)}
        if output.loss is None:
            warn("without labels there is no loss to add to: add the output's indexer_loss to your own")
        else:
            fields["loss"] = output.loss + coefficient * fields["indexer_loss"].to(output.loss.device)
        output = _extend(type(output), fields)
        return (
            output if (self.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()
        )

    forward._hmc_teaches = True  # type: ignore[attr-defined]
    return forward
