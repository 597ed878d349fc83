"""What a LoRA adapter does to each parameter of its base. PEFT reads it, on a model without weights."""

import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from hmc_hf import _file_checks
from hmc_hf._errors import CheckpointError
from hmc_hf._from_pretrained import with_adapter
from hmc_hf._quantized.files import Source

_ADAPTER = "default"
#: The others change the base as they begin, so their adapters belong to weights that were never saved.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora", None)
_WAY_OUT = "load it on an unquantized base, and call PEFT's merge_and_unload"


def _check(adapter: Source) -> None:
    config = _file_checks.read_adapter_config(adapter) or {}
    if config.get("peft_type") != "LORA":
        raise ValueError(
            f"{adapter.name} is {config.get('peft_type')!r:.40}, and only LoRA is merged here: {_WAY_OUT}"
        )
    if (start := config.get("init_lora_weights")) not in _INITIALISATIONS:
        raise ValueError(
            f"{adapter.name} has init_lora_weights={start!r:.40}, which changes the base too: {_WAY_OUT}"
        )
    for name in ("alora_invocation_tokens", "arrow_config", "layer_replication"):
        if config.get(name):
            raise ValueError(
                f"{adapter.name} has {name}, which no merged weights can express: keep it attached"
            )


def _placeholder(shape: torch.Size) -> Tensor:
    """It takes no memory. On the meta device, PEFT would move the adapter there too."""
    return torch.ones(()).expand(shape)


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and any(tensor.stride())


def _replacement(new: Tensor, old: Tensor) -> Tensor:
    return new.to(old.dtype, copy=True)


def _merging(layer: Any, name: str) -> Callable[[Tensor], Tensor]:
    """For the weight or the bias of what a layer adapts. PEFT's merge needs both."""

    def merge(values: Tensor) -> Tensor:
        own = dict(layer.get_base_layer().named_parameters(recurse=False))
        for key, parameter in own.items():
            parameter.data = values.clone() if key == name else torch.ones(parameter.shape)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # about tied weights, which we untie
            layer.merge()
        merged = getattr(layer.get_base_layer(), name).data
        layer.merged_adapters.clear()
        for parameter in own.values():
            parameter.data = _placeholder(parameter.shape)
        return merged

    return merge


class Updates:
    """
    Attributes:
        stacks: For each stack of experts: factors whose products for an expert are added to it.
        steps: For each other parameter: what takes its float32 values to the new ones, in turn.
    """

    def __init__(self, meta_model: PreTrainedModel, adapter: Source) -> None:
        _check(adapter)
        model = copy.deepcopy(meta_model)
        names = {id(module): name for name, module in model.named_modules()}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(_placeholder(weight.shape), requires_grad=False))
        own = dict(model.named_modules())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            tuned: peft.PeftModel = with_adapter(
                model, adapter.name, low_cpu_mem_usage=True, torch_device="cpu", **adapter.options
            )
        self.stacks: dict[str, list[tuple[Tensor, Tensor, float]]] = defaultdict(list)
        self.steps: dict[str, list[Callable[[Tensor], Tensor]]] = defaultdict(list)
        saved = meta_model.state_dict().keys()
        for prefix, module in own.items():  # such as biases that trained, or that balance a gate
            buffers = {
                name: x for name, x in module.named_buffers(recurse=False) if f"{prefix}.{name}" in saved
            }
            self._replace(prefix, dict(module.named_parameters(recurse=False)) | buffers)
        for module in tuned.modules():
            if isinstance(module, ModulesToSaveWrapper):
                self._replace(
                    names[id(module.original_module)], module.modules_to_save[_ADAPTER].state_dict()
                )
            elif isinstance(module, BaseTunerLayer) and (prefix := names.get(id(module.get_base_layer()))):
                self._adapt(prefix, module)
        if unknown := {*self.stacks, *self.steps} - saved:
            raise CheckpointError(f"{adapter.name} changes {min(unknown)}, which the base lacks: {_WAY_OUT}")

    def _replace(self, prefix: str, tensors: dict[str, Any]) -> None:
        for name, tensor in tensors.items():
            if _has_values(tensor):
                self.steps[f"{prefix}.{name}"].append(functools.partial(_replacement, tensor.detach()))

    def _adapt(self, prefix: str, layer: Any) -> None:
        if (name := getattr(layer, "parameter_name", None)) is None:
            for name in ("weight", "bias")[: 1 + getattr(layer, "lora_bias", {}).get(_ADAPTER, False)]:
                self.steps[f"{prefix}.{name}"].append(_merging(layer, name))
        elif layer.get_param().ndim == 3:
            left, right, scale = layer.get_delta_factors(_ADAPTER)
            self.stacks[f"{prefix}.{name}"].append((left.detach(), right.detach(), scale))
        else:
            self.steps[f"{prefix}.{name}"].append(
                lambda values: values + layer.get_delta_weight(_ADAPTER).detach()
            )

    def delta(self, name: str, experts: slice) -> Tensor:
        first, *others = (
            (left[experts] * scale) @ right[experts] for left, right, scale in self.stacks[name]
        )
        return sum(others, first)

    def apply(self, name: str, values: Tensor) -> Tensor:
        for step in self.steps.get(name, ()):
            values = step(values)
        return values + self.delta(name, slice(None)) if name in self.stacks else values
