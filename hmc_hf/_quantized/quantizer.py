"""Our place in transformers' quantizer interface.

It has a name of its own, because the formats' names are taken. A load asks for it through a copy of the
config, so other loads in the process stay as they are.
"""

import copy
import functools
import warnings
from collections.abc import Container, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hmc_hf import _unloaded
from hmc_hf._quantized import reading
from hmc_hf._quantized.carried import NOTHING, Carried
from hmc_hf._quantized.files import CheckpointError, read_headers
from hmc_hf._quantized.formats import Format, our_settings, plain_modules
from hmc_hf._report import pattern_of
from hmc_kernels import FallbackWarning
from hmc_patches import patcher
from hmc_patches.compat.torch import own_parameters
from hmc_patches.compat.transformers import CONVERSIONS, EP_PLAN, HAS_ADAPTERS, IS_QUANTIZED
from hmc_patches.core.copies import Members, make_subclass
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.sharded import own_classes
from hmc_patches.core.state import Probed
from hmc_patches.core.swap import set_class, unswap
from hmc_patches.core.weights import SCALE, UNQUANTIZED, quantization_of
from hmc_patches.quantized import key_mappings, modules
from hmc_patches.quantized.targets import read_by_parents

METHOD = "hmc_hf"
_PLAIN_CLASS = "_hmc_plain_class"
#: During a save: whether it writes the family's names on disk, and not those in memory.
_converted: ContextVar[bool | None] = ContextVar("converted", default=None)


@register_quantization_config(METHOD)
class Request(QuantizationConfigMixin):
    def __init__(self, format: Any, key_mapping: dict[str, str] | None = None, **_: object) -> None:
        self.quant_method, self.format, self.key_mapping = METHOD, list(format), key_mapping


def quantized_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if quantization_of(module))


def quantized_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        f"{name}.{weight}": own_parameters(module)[weight]
        for name, module in quantized_modules(model)
        for weight in quantization_of(module).blocks  # type: ignore[union-attr]
    }


def unquantized_modules(model: nn.Module, quantized: Container[str]) -> list[str]:
    """Those with a matrix of their own."""
    return [
        name
        for name, module in model.named_modules()
        if name not in quantized and any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    ]


def _shard_scales_with_weights(model: PreTrainedModel) -> None:
    """For expert parallelism, whose plan names only the stock weights."""
    plan = getattr(model, EP_PLAN) or {}
    rules = {pattern_of(name) for name in quantized_parameters(model)} & plan.keys()
    setattr(model, EP_PLAN, plan | {rule + SCALE: plan[rule] for rule in rules})


def describe_as_ours(model: PreTrainedModel, carried: Carried, converted: bool = True) -> None:
    """Makes `save_pretrained` write our MXFP8 format.

    Unless it is `converted`, it writes the names in memory.
    """
    transforms = key_mappings.saving_transforms(model)
    shapes = key_mappings.saved_shapes(model, transforms if converted else [])
    opens = key_mappings.opens_in_stock(model, shapes, [key for key in shapes if key + SCALE in shapes])
    unquantized = unquantized_modules(model, dict(quantized_modules(model)))
    extra = carried.shapes
    unquantized += plain_modules(extra, [key for key in extra if key + SCALE in extra])
    vars(model)[CONVERSIONS], model.config.quantization_config = transforms, our_settings(unquantized, opens)


def saving_members(stock: type[PreTrainedModel]) -> Members:
    """transformers does not tell a quantizer which names it is about to write, so the model does."""

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(self: PreTrainedModel, *args: object, **kwargs: object) -> None:
        call = by_name(parameters_of(stock.save_pretrained), args, kwargs)
        token = _converted.set(bool(call.get("save_original_format", True)))
        try:
            return stock.save_pretrained(self, *args, **kwargs)
        finally:
            _converted.reset(token)

    return {"save_pretrained": save_pretrained, _PLAIN_CLASS: stock}


def _set_saving(model: PreTrainedModel, quantized: bool) -> None:
    """It goes under any patch, which `patcher.refresh` then puts back."""
    with own_classes(model):
        unswap(model)
        plain = vars(type(model)).get(_PLAIN_CLASS, type(model))
        set_class(model, make_subclass(plain, saving_members) if quantized else plain)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    carried = NOTHING
    _transforms: list[WeightTransform] | None = None  # only during the load of the checkpoint itself

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config."""
        if getattr(model, HAS_ADAPTERS):
            return None, {}
        if (converted := _converted.get()) is None:  # as after an earlier release's pickle
            _set_saving(model, True)
            patcher.refresh(model)
            message = (
                "hmc_hf: this model could not see the arguments of this save, and takes save_original_format "
                "to be True. If it was False, call model.save_pretrained again, which will see them."
            )
            warnings.warn(message, FallbackWarning, stacklevel=3)
            converted = True
        if Format(*self.quantization_config.format).config is None:
            describe_as_ours(model, self.carried, converted)
        return self.carried.state_dict(model, converted), {}

    @classmethod
    def adopt(cls, model: PreTrainedModel, carried: Carried) -> None:
        """For a model that was quantized after it was loaded."""
        model.hf_quantizer = cls(Request(Format("mxfp8")))
        model.hf_quantizer.carried = carried
        model.is_quantized, model.quantization_method = True, METHOD
        copies: dict[int, Any] = {}  # another model may share its config, and is not quantized
        copy.deepcopy(model.config, copies)
        for module in model.modules():
            if id(vars(module).get("config")) in copies:
                module.config = copies[id(module.config)]
            if isinstance(module, PreTrainedModel):
                setattr(module.config, IS_QUANTIZED, True)
        _set_saving(model, True)
        describe_as_ours(model, carried)
        carried.attach(model)

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str], **_: object
    ) -> None:
        request = self.quantization_config
        transforms = key_mappings.family_transforms(model, request.key_mapping)
        entries, format = read_headers(checkpoint_files), Format(*request.format)
        plan = reading.plan(model, transforms, entries, format)
        self.carried = Carried(
            _unloaded.among(model, entries, plan.unexpected_keys), our_scales=format.config is None
        )
        self._transforms = plan.transforms
        probed: Probed = {}
        exposed = read_by_parents(model)
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        self._exposed = []
        for name, weights in plan.weights.items():
            if shared := tied & {f"{name}.{weight}" for weight in weights}:
                raise CheckpointError(
                    f"{min(shared)} is packed and tied to another weight, which hmc_hf cannot load"
                )
            if any(f"{name}.{weight}" in exposed for weight in weights):
                self._exposed.append(name)
            module = model.get_submodule(name)
            modules.set_quantized(module, weights, modules.unsupported_reason(module, probed))
        _shard_scales_with_weights(model)
        _set_saving(model, True)

    def update_weight_conversions(
        self, weight_conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        return self._transforms or weight_conversions

    def get_new_dtype(
        self, converter: WeightTransform, param: Any, dtype: torch.dtype | None
    ) -> torch.dtype | None:
        """Codes and scale bytes are never cast, whatever dtype a pattern asks of their module."""
        on_disk = param.get_dtype() if hasattr(param, "get_dtype") else None
        narrow = on_disk.startswith("F8") if on_disk else param.element_size() == 1
        return None if narrow else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        self._dequantize_exposed(model)
        for _name, module in quantized_modules(model):
            modules.freeze(module)
        del self._transforms
        for config in (model.config.get_text_config(decoder=True), model.config):
            for name in ("quantization_config", "transformers_weights"):
                vars(config).pop(name, None)
        format = Format(*self.quantization_config.format)
        if format.config is None:
            del vars(model)[CONVERSIONS][0]  # the format's own names for its scales
            describe_as_ours(model, self.carried)
        else:  # these values cannot become MXFP8 exactly, so they are saved as they came
            model.config.quantization_config = format.config
        self.carried.attach(model)

    def _dequantize_exposed(self, model: PreTrainedModel) -> None:
        reason = "its parent reads its weight directly"
        for name in self._exposed:
            module = model.get_submodule(name)
            if any(weight.is_meta for weight in module.parameters()):
                raise CheckpointError(
                    f"{name} cannot be offloaded while packed, since {reason}: change device_map"
                )
            modules.set_dequantized(module)
            vars(module)[UNQUANTIZED] = reason
        if self._exposed:
            message = (
                f"hmc_hf: {self._exposed[0]} and {len(self._exposed) - 1} more were dequantized: {reason}"
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        if any(weight.is_meta for weight in quantized_parameters(model).values()):
            raise ValueError("offloaded weights cannot be dequantized: load the model without offloading")
        for _, module in list(quantized_modules(model)):
            modules.set_dequantized(module, None if dtype == model.config.dtype else dtype)
        for module in model.modules():
            vars(module).pop(UNQUANTIZED, None)
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop(IS_QUANTIZED, None)
        _set_saving(model, False)
        patcher.refresh(model)
        return model
