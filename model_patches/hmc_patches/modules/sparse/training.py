"""Indexer training: adds their KL loss to the model's loss."""

import dataclasses
import inspect
from typing import Any, NamedTuple, cast, get_args

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hmc_patches.core.state import Forward, warn
from hmc_patches.modules.sparse import is_indexer
from hmc_patches.modules.sparse.indexer_loss import IndexerLossContext

MODES = ("dense", "sparse")
_IGNORED_LABEL = -100
_EXTENDED: dict[type, type] = {}


class Training(NamedTuple):
    mode: str
    coefficient: float


def has_indexers(module: nn.Module) -> bool:
    return any(map(is_indexer, module.modules()))


def _output_class(stock: type) -> type:
    """The model's own output class, with one more field."""
    if stock not in _EXTENDED:
        field = ("indexer_loss", Tensor | None, dataclasses.field(default=None))
        extended: Any = dataclasses.make_dataclass(stock.__name__, [field], bases=(stock,))
        extended.__reduce__ = lambda output: (_extend, (stock, dict(output)))
        _EXTENDED[stock] = extended
    return _EXTENDED[stock]


def _extend(stock: type, fields: dict[str, Any]) -> ModelOutput:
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


def prepare_outputs(forward: Forward) -> None:
    """Makes the output classes now, because torch.compile cannot make a class."""
    returns = inspect.signature(forward).return_annotation
    for output_class in filter(dataclasses.is_dataclass, get_args(returns) or [returns]):
        _output_class(cast(type, output_class))


def add_loss(
    output: ModelOutput, loss_context: IndexerLossContext, coefficient: float, call: dict[str, Any]
) -> ModelOutput:
    """`call` has the arguments of the model's forward."""
    total = loss_context.close(output.loss if output.logits is None else output.logits)
    if not total.requires_grad:
        warn("the indexers learn nothing, because their parameters are frozen: set requires_grad on them")
    count = torch.as_tensor(_token_count(call), device=total.device)
    fields = {**output, "indexer_loss": total * (count > 0) / count.clamp(min=1)}  # 0 without labels
    if output.loss is None:
        warn("without labels there is no loss to add to: add the output's indexer_loss to your own")
    else:
        fields["loss"] = output.loss + coefficient * fields["indexer_loss"].to(output.loss.device)
    return _extend(type(output), fields)
