"""Our place in transformers' quantizer interface.

It has a name of its own, because the formats' names are taken. A load asks for it through a copy of the
config, so other loads in the process stay as they are.
"""

import copy
import logging
import warnings
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hmc_hf import _unloaded
from hmc_hf._quantized import compressed, reading
from hmc_hf._quantized.carried import NOTHING, Carried
from hmc_hf._quantized.files import CheckpointError, Reader, read_headers
from hmc_hf._quantized.formats import Format
from hmc_hf._quantized.lazy import Lazy
from hmc_hf._quantized.model_class import converting, describe_as_compressed, set_classes
from hmc_hf._quantized.model_class import saving_members as saving_members  # some pickles name it here
from hmc_hf._quantized.mxfp8 import our_settings, plain_modules
from hmc_hf._report import pattern_of
from hmc_kernels import FallbackWarning
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_patches import patcher
from hmc_patches.compat.torch import own_parameters
from hmc_patches.compat.transformers import CONVERSIONS, EP_PLAN, HAS_ADAPTERS, IS_QUANTIZED
from hmc_patches.core.state import Probed
from hmc_patches.core.weights import (
    QUANTIZATION,
    SCALE,
    UNQUANTIZED,
    format_of,
    part_names,
    quantization_of,
    split_ending,
)
from hmc_patches.quantized import key_mappings, modules
from hmc_patches.quantized.targets import read_by_parents

METHOD = "hmc_hf"
_log = logging.getLogger("hmc_hf")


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
    parts = {
        pattern_of(f"{name}.{part}") for name, one in quantized_modules(model) for part in part_names(one)
    }
    rules = {part: plan[weight] for part in parts if (weight := split_ending(part)[0]) in plan}
    setattr(model, EP_PLAN, plan | rules)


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


def _forget_tied_scales(model: PreTrainedModel) -> None:
    """Those that have been dequantized."""
    known = dict(model.named_parameters(remove_duplicate=False))
    for key in [key for key in model.all_tied_weights_keys if split_ending(key)[1] and key not in known]:
        del model.all_tied_weights_keys[key]


def _is_mxfp8(model: nn.Module) -> bool:
    """And nothing that only compressed-tensors could hold."""
    kinds = {
        (format_of(module), vars(module)[QUANTIZATION].transposed) for _, module in quantized_modules(model)
    }
    return kinds == {("mxfp8", False)}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    carried = NOTHING
    is_compressed = False  # the model is saved as compressed-tensors
    # Only during the load of the checkpoint itself.
    _transforms: list[WeightTransform] | None = None
    _plan: reading.Plan | None = None

    def take_plan(self) -> reading.Plan | None:
        plan, self._plan = self._plan, None
        return plan

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config."""
        if getattr(model, HAS_ADAPTERS):
            return None, {}
        if self.is_compressed and converting.get() is None:
            raise ValueError("only the model's own save_pretrained writes compressed-tensors: call that")
        if (converted := converting.get()) is None:  # as after an earlier release's pickle
            set_classes(model, True)
            patcher.refresh(model)
            message = (
                "hmc_hf: this model could not see the arguments of this save, and takes save_original_format "
                "to be True. If it was False, call model.save_pretrained again, which will see them."
            )
            warnings.warn(message, FallbackWarning, stacklevel=3)
            converted = True
        if Format(*self.quantization_config.format).config is None and not self.is_compressed:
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
        set_classes(model, True)
        model.hf_quantizer.is_compressed = not _is_mxfp8(model)
        model.hf_quantizer.describe(model)
        carried.attach(model)

    def describe(self, model: PreTrainedModel) -> None:
        vars(model)[CONVERSIONS] = key_mappings.saving_transforms(model)
        key_mappings.keep_names(model, self.carried.published)
        if self.is_compressed:
            describe_as_compressed(model, self.carried)
        else:
            describe_as_ours(model, self.carried)

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str], **_: object
    ) -> None:
        request = self.quantization_config
        transforms = key_mappings.family_transforms(model, request.key_mapping)
        entries, format = read_headers(checkpoint_files), Format(*request.format)
        self._plan = plan = reading.plan(model, transforms, Reader(entries), format)
        self._transforms, self._exposed = plan.transforms, []
        probed: Probed = {}
        exposed = read_by_parents(model)
        for name, weights in plan.weights.items():
            module = model.get_submodule(name)
            reason = modules.unsupported_reason(module, probed)
            is_embedding = isinstance(module, nn.Embedding)
            if any(
                f"{name}.{key}" in exposed or (is_embedding and (reason or one.block[0] > 1))
                for key, one in weights.items()
            ):
                self._exposed.append(name)
            modules.set_quantized(module, weights, reason)
        self._tie(model, plan)
        self.is_compressed = plan.joins_for_family if format.config else not _is_mxfp8(model)
        self.carried = Carried(_unloaded.among(model, entries, plan.unexpected_keys))
        if self.is_compressed or format.config is None:
            self.carried.convert(plan.matrices, to_mxfp8=not self.is_compressed)
        if plan.skipped:
            message = "hmc_hf: %s and %d more tensors are not used, since they are for quantizing %s."
            _log.warning(message, min(plan.skipped), len(plan.skipped) - 1, "activations or the cache")
        _shard_scales_with_weights(model)
        set_classes(model, True)

    def _tie(self, model: PreTrainedModel, plan: reading.Plan) -> None:
        """A file has one of two tied weights, or both alike."""
        for pair in list(model.all_tied_weights_keys.items()):
            places = [key.rpartition(".")[::2] for key in pair]
            packed = {
                name: plan.weights[name][last] for name, last in places if last in plan.weights.get(name, ())
            }
            if not packed:
                continue
            source, other = sorted((name for name, _ in places), key=lambda name: name not in packed)
            loaded = {one.target for one in key_mappings.trace(model, plan.transforms, plan.tensors)[0]}
            forms = {compressed.Form.of(weight) for weight in packed.values()}
            if len(forms) > 1 or places[0][1] != "weight" or len(loaded & set(pair)) > len(packed):
                raise CheckpointError(
                    f"{pair[0]} is tied to {pair[1]}, but they are not packed alike: set "
                    "tie_word_embeddings to false in config.json"
                )
            modules.tie(model, other, source)
            if f"{other}.weight" in read_by_parents(model) or {source, other} & set(self._exposed):
                self._exposed = list(dict.fromkeys((*self._exposed, source, other)))

    def update_weight_conversions(
        self, weight_conversions: list[WeightTransform], model: PreTrainedModel
    ) -> list[WeightTransform]:
        return self._transforms or weight_conversions

    def get_new_dtype(
        self, converter: WeightTransform, param: Any, dtype: torch.dtype | None
    ) -> torch.dtype | None:
        """Codes and scale bytes are never cast, whatever dtype a pattern asks of their module."""
        if isinstance(param, Lazy):
            return None if param.is_packed else super().get_new_dtype(converter, param, dtype)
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
        for converter in vars(model)[CONVERSIONS]:
            vars(converter).pop("converted", None)
        if self.is_compressed or format.config is None:
            del vars(model)[CONVERSIONS][0]  # the format's own names for its scales
            self.describe(model)
        else:  # these values cannot become MXFP8 exactly, so they are saved as they came
            model.config.quantization_config = format.config
            key_mappings.keep_names(model, self.carried.published)
        self.carried.attach(model)

    def _dequantize_exposed(self, model: PreTrainedModel) -> None:
        reason = "its parent reads its weight directly"
        for name in self._exposed:
            module = model.get_submodule(name)
            if any(weight.is_meta for weight in module.parameters()):
                raise CheckpointError(
                    f"{name} cannot be offloaded while packed, since {reason}: change device_map"
                )
            vars(module)[UNQUANTIZED] = reason
        modules.set_dequantized([model.get_submodule(name) for name in self._exposed])
        _forget_tied_scales(model)
        if self._exposed:
            message = (
                f"hmc_hf: {self._exposed[0]} and {len(self._exposed) - 1} more were dequantized: {reason}"
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        if any(w.is_meta or isinstance(w, DiskTensor) for w in quantized_parameters(model).values()):
            raise ValueError(
                "offloaded weights cannot be dequantized: load the model without offloading or max_resident"
            )
        packed = [module for _, module in quantized_modules(model)]
        modules.set_dequantized(packed, None if dtype == model.config.dtype else dtype)
        _forget_tied_scales(model)
        for module in model.modules():
            vars(module).pop(UNQUANTIZED, None)
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop(IS_QUANTIZED, None)
        set_classes(model, False)
        patcher.refresh(model)
        return model
