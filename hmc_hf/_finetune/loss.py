"""The loss of a batch. The model always gets the labels, so that it adds all of its own terms."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from hmc_hf._finetune.batches import REAL
from hmc_hf._finetune.data.encoding import NO_LOSS
from hmc_hf._finetune.ranks import say
from hmc_hf._loading import auto_class, named_class
from hmc_patches.compat.trainer import model_class

_COEFFICIENTS = ("aux_loss_coef", "moe_loss_weight", "router_aux_loss_coef")  # JetMoE's, DBRX's, the usual
_NO_SMOOTHING = (
    "this model has a loss of its own, which cannot be smoothed: leave out --label-smoothing-factor"
)


def set_balancing(config: PreTrainedConfig, coefficient: float | None) -> bool:
    """Whether there is a balancing loss. Some configs have its weight although their model never adds it."""
    cls = named_class(config) or model_class(auto_class(config), config)
    text = getattr(config, "ffn_config", None) or config.get_text_config()
    field = next((name for name in _COEFFICIENTS if hasattr(text, name)), None)
    if field is None or not hasattr(sys.modules[cls.__module__], "load_balancing_loss_func"):
        if coefficient:
            raise ValueError(f"{config.model_type} has no balancing loss: leave out --router-aux-loss-coef")
        return False
    if coefficient is not None:
        setattr(text, field, coefficient)
    if weight := getattr(text, field):
        say(f"The balancing loss has a weight of {weight}.")
    return bool(weight)


class Loss:
    """
    Args:
        model: Without PEFT's or accelerate's wrappers.
        pads_packed_rows: Such rows have no attention mask, from which the balancing loss would learn of it.
    """

    def __init__(
        self, model: PreTrainedModel, smoothing: float, balances: bool, pads_packed_rows: bool
    ) -> None:
        self._smoothing, self._balances = smoothing, balances
        self._trains = self._smoothed = False
        self._real: Tensor | None = None
        if smoothing:
            if model.loss_function is not ForCausalLMLoss:
                raise ValueError(_NO_SMOOTHING)
            model.loss_function = self._cross_entropy
        if balances and pads_packed_rows:
            model.base_model.register_forward_hook(self._drop_padding)

    def _cross_entropy(self, logits: Tensor, labels: Tensor, vocab_size: int, **_: Any) -> Tensor:
        self._smoothed = True
        targets = functional.pad(labels[..., 1:], (0, 1), value=NO_LOSS).flatten().to(logits.device)
        smoothing = self._smoothing if self._trains else 0.0
        return functional.cross_entropy(
            logits.float().view(-1, vocab_size), targets, label_smoothing=smoothing
        )

    @torch.compiler.disable
    def _drop_padding(self, module: object, args: object, output: ModelOutput) -> None:
        if (real := self._real) is not None and output.get("router_logits") is not None:
            output["router_logits"] = tuple(
                logits[..., real.flatten(), :] if logits.shape[-2] == real.numel() else logits[real]
                for logits in output["router_logits"]
            )

    def __call__(
        self, model: PreTrainedModel, batch: dict[str, Any], trains: bool, **options: Any
    ) -> dict[str, Tensor]:
        """The batch's mean `loss`, and its terms that are logged. Held out, it is the cross-entropy."""
        call = {name: value for name, value in batch.items() if name != REAL} | options
        if self._balances:
            call["output_router_logits"] = trains
        self._trains, self._real = trains, batch[REAL] if "position_ids" in batch else None
        output = model(**call, use_cache=False)
        if self._smoothing and not self._smoothed:
            raise ValueError(_NO_SMOOTHING)
        parts = {name: output.get(name) for name in ("loss", "aux_loss", "indexer_loss")}
        return {name: part for name, part in parts.items() if torch.is_tensor(part)}
