"""Our place in transformers' quantizer interface.

It has a name of its own, because the formats' names are taken. A load asks for it through a copy of the
config, so other loads in the process stay as they are.
"""

import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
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
from hmc_patches.core.weights import SCALE, UNQUANTIZED, packing_of
from hmc_patches.quantized import keys as routes
from hmc_patches.quantized import modules
from hmc_patches.quantized.targets import read_by_parents

METHOD = "hmc_hf"


@register_quantization_config(METHOD)
class Request(QuantizationConfigMixin):
    def __init__(self, format: Any, key_mapping: Any = None, **_: Any) -> None:
        self.quant_method, self.format, self.key_mapping = METHOD, list(format), key_mapping


def packed_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if packing_of(module))


def packed_parameters(model: nn.Module) -> dict[str, Any]:
    return {
        f"{name}.{weight}": module._parameters[weight]
        for name, module in packed_modules(model)
        for weight in packing_of(module).blocks  # type: ignore[union-attr]
    }


def unquantized_modules(model: nn.Module, quantized: Any) -> list[str]:
    """Those with a matrix of their own."""
    return [
        name
        for name, module in model.named_modules()
        if name not in quantized and any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    ]


def _shard_scales_with_codes(model: Any) -> None:
    """For expert parallelism, whose plan names only the stock weights."""
    plan = model._ep_plan or {}
    rules = {pattern_of(name) for name in packed_parameters(model)} & plan.keys()
    model._ep_plan = plan | {rule + SCALE: plan[rule] for rule in rules}


def describe_as_ours(model: Any, carried: Carried, converted: bool = True) -> None:
    """Makes `save_pretrained` write our MXFP8 format.

    Unless it is `converted`, it writes the names in memory.
    """
    transforms = routes.saving_transforms(model)
    shapes = routes.saved_shapes(model, transforms if converted else [])
    opens = routes.opens_in_stock(model, shapes, [key for key in shapes if key + SCALE in shapes])
    unquantized = unquantized_modules(model, dict(packed_modules(model)))
    extra = carried.shapes
    unquantized += plain_modules(extra, [key for key in extra if key + SCALE in extra])
    model._weight_conversions, model.config.quantization_config = transforms, our_settings(unquantized, opens)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    carried = NOTHING
    _transforms: list[Any] | None = None  # only during the load of the checkpoint itself

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """`save_pretrained` calls this before the config, without saying which names it will write."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        converted = sys._getframe(1).f_locals.get("save_original_format", True)
        if Format(*self.quantization_config.format).config is None:
            describe_as_ours(model, self.carried, converted)
        return self.carried.state_dict(model, converted), {}

    @classmethod
    def adopt(cls, model: Any, carried: Carried) -> None:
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
                module.config._is_quantized = True
        describe_as_ours(model, carried)
        carried.attach(model)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        request = self.quantization_config
        transforms = routes.family_transforms(model, request.key_mapping)
        entries, format = read_headers(checkpoint_files), Format(*request.format)
        plan = reading.plan(model, transforms, entries, format)
        self.carried = Carried(_unloaded.among(model, entries, plan.strays), our_scales=format.config is None)
        self._transforms = plan.transforms
        probed: dict[Any, Any] = {}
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
            modules.pack(module, weights, modules.obstacle(module, probed))
        _shard_scales_with_codes(model)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        return self._transforms or weight_conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Codes and scale bytes are never cast, whatever dtype a pattern asks of their module."""
        on_disk = param.get_dtype() if hasattr(param, "get_dtype") else None
        narrow = on_disk.startswith("F8") if on_disk else param.element_size() == 1
        return None if narrow else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._unpack_exposed(model)
        for _name, module in packed_modules(model):
            modules.settle(module)
        del self._transforms
        for config in (model.config.get_text_config(decoder=True), model.config):
            for name in ("quantization_config", "transformers_weights"):
                vars(config).pop(name, None)
        format = Format(*self.quantization_config.format)
        if format.config is None:
            del model._weight_conversions[0]  # the format's own names for its scales
            describe_as_ours(model, self.carried)
        else:  # these values cannot become MXFP8 exactly, so they are saved as they came
            model.config.quantization_config = format.config
        self.carried.attach(model)

    def _unpack_exposed(self, model: Any) -> None:
        reason = "its parent reads its weight directly"
        for name in self._exposed:
            module = model.get_submodule(name)
            if any(weight.is_meta for weight in module.parameters()):
                raise CheckpointError(
                    f"{name} cannot be offloaded while packed, since {reason}: change device_map"
                )
            modules.unpack(module)
            vars(module)[UNQUANTIZED] = reason
        if self._exposed:
            message = (
                f"hmc_hf: {self._exposed[0]} and {len(self._exposed) - 1} more were dequantized: {reason}"
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        if any(weight.is_meta for weight in packed_parameters(model).values()):
            raise ValueError("offloaded weights cannot be dequantized: load the model without offloading")
        for _, module in list(packed_modules(model)):
            modules.unpack(module, None if dtype == model.config.dtype else dtype)
        for module in model.modules():
            vars(module).pop(UNQUANTIZED, None)
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        patcher.refresh(model)
        return model
