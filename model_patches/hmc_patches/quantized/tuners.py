"""Refuses the PEFT methods that would take quantized codes for values, before they change anything."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from torch import nn
from transformers import PreTrainedModel

from hmc_patches import compat
from hmc_patches.compat.peft import BEFORE_INJECTION, BEFORE_MERGE, TUNERS, is_target, resolved_config
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import HAS_ADAPTERS
from hmc_patches.core.copies import Members, make_subclass
from hmc_patches.core.swap import base_layer_of
from hmc_patches.core.weights import format_of, quantization_of, stacks_on_disk
from hmc_patches.quantized.offloaded import is_offloaded, showing_devices

if TYPE_CHECKING:
    from peft import PeftConfig
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

#: These only call the layer that they adapt. Any other may read or write its weight.
_METHODS = (
    *("LORA", "ADALORA", "BEFT", "BOFT", "C3A", "FOURIERFT", "GRALORA", "IA3", "LILY", "LOHA", "LOKR"),
    *("MISS", "OFT", "POLY", "PVERA", "RANDLORA", "ROAD", "UNILORA", "VBLORA", "VERA", "WAVEFT", "XLORA"),
)
_LORA_VARIANTS = ("alora_invocation_tokens", "arrow_config", "monteclora_config", "velora_config")
_LORA_INITIALISATIONS = (True, False, "gaussian", "eva", "nora")


def has_quantized(module: nn.Module) -> bool:
    return any(map(quantization_of, module.modules()))


def needs_care(model: nn.Module) -> bool:
    """Whether some weight is not simply there for PEFT to read."""
    return any(quantization_of(one) or stacks_on_disk(one) or is_offloaded(one) for one in model.modules())


def refuse(what: str, where: str, start: str = "use plain LoRA there, leave it") -> NoReturn:
    raise ValueError(
        f"{what} needs the values of {where}, whose weights are packed: {start} "
        "out of quantize_model with `skip`, or call model.dequantize() first"
    )


def check_merge(wrapper: "BaseTunerLayer") -> None:
    """BEFT's adapter goes into the bias."""
    base = wrapper.get_base_layer()
    if getattr(wrapper, "parameter_name", None) in stacks_on_disk(base):
        raise ValueError(
            "an adapter cannot be merged into experts that stay on disk, since their checkpoint is never "
            "written to: save it, and run hmc-hf merge ADAPTER DST"
        )
    if hasattr(wrapper, "parameter_name"):
        is_packed = wrapper.parameter_name in getattr(quantization_of(base), "blocks", ())
    else:
        is_packed = has_quantized(base) and not type(wrapper).__module__.startswith("peft.tuners.beft.")
    if is_packed:
        raise ValueError(
            "an adapter cannot be merged into packed weights, which have no bits to hold it: "
            "save it and run hmc-hf merge ADAPTER DST, or call model.dequantize() first. Quantizing that "
            "again would undo most of the fine-tune, so for a quantized result add --base ORIGINAL --format"
        )


def _weight_reader(config: "PeftConfig") -> str | None:
    """The method or option of this config that needs a weight's values, if one does."""
    name, method = type(config).__name__, config.peft_type
    if method not in _METHODS:
        return name
    if method == "MISS" and config.init_weights == "bat":
        return f"{name}(init_weights='bat')"
    if (initialisation := getattr(config, "init_lora_weights", True)) not in _LORA_INITIALISATIONS:
        return f"{name}(init_lora_weights={initialisation!r})"
    for field in dataclasses.fields(config):
        is_variant = field.metadata.get("is_lora_variant") and getattr(config, field.name)
        if is_variant and field.name not in _LORA_VARIANTS:
            return f"{name}({field.name}={'True' if is_variant is True else '...'})"
    return None


def _quantized_layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module that is quantized or holds one, under the name that it has without adapters."""
    module = base_layer_of(module)
    below = [
        found
        for key, child in module.named_children()
        for found in _quantized_layers(child, f"{name}.{key}".lstrip("."))
    ]
    yield from below
    if name and (below or quantization_of(module)):
        yield name, module


def _check(tuner: "BaseTuner", model: nn.Module, config: "PeftConfig") -> None:
    if config.peft_type == "XLORA":  # its LoRA adapters are checked as they load
        return
    config, reader = resolved_config(tuner, model, config), _weight_reader(config)
    names_modules = bool(getattr(config, "target_modules", None))
    parameters = tuple(f".{end}" for end in getattr(config, "target_parameters", None) or ())
    for name, module in _quantized_layers(model):
        if name.endswith(tuple(getattr(config, "modules_to_save", None) or ())):
            refuse("modules_to_save", name)
        # PEFT saves the weights of these two with their adapters.
        is_end = quantization_of(module) and (isinstance(module, nn.Embedding) or name.endswith("lm_head"))
        if is_end and getattr(config, "trainable_token_indices", None):
            refuse("trainable_token_indices", name, "leave it")
        if is_end and names_modules and is_target(tuner, config, name):
            refuse("an adapter on an embedding or an output head", name, "leave it")
        # Two 4-bit values share a byte, and only LoRA on a module does not take its sizes from the weight.
        halved = isinstance(module, nn.Linear) and str(format_of(module)).endswith("4")
        unsupported = reader or (halved and config.peft_type != "LORA" and type(config).__name__)
        if unsupported and names_modules and is_target(tuner, config, name):
            refuse(unsupported, name)
        quantized = getattr(quantization_of(module), "blocks", ())
        if (reader or halved) and any(f".{name}.{weight}".endswith(parameters) for weight in quantized):
            refuse(reader or "target_parameters", name)


def tuner_members(stock: type["BaseTuner"]) -> Members:
    def check(self: "BaseTuner", model: PreTrainedModel, adapter_name: str) -> None:
        try:
            _check(self, model, self.peft_config[adapter_name])
        except ValueError:
            # By now the adapter is listed, and transformers' `add_adapter` has noted that there is one.
            if "peft_config" in vars(model):
                del model.peft_config[adapter_name]
            else:
                vars(model).pop(HAS_ADAPTERS, None)
            raise

    def before_first(self: "BaseTuner", model: nn.Module, config: "PeftConfig", adapter_name: str) -> None:
        check(self, model, adapter_name)
        getattr(stock, BEFORE_INJECTION)(self, model, config, adapter_name)

    def inject_adapter(
        self: "BaseTuner", model: nn.Module, adapter_name: str, *args: object, **kwargs: object
    ) -> None:
        check(self, model, adapter_name)
        reads_weights = _weight_reader(self.peft_config[adapter_name])
        with contextlib.nullcontext() if reads_weights else showing_devices(model):
            stock.inject_adapter(self, model, adapter_name, *args, **kwargs)

    def before_merge(self: "BaseTuner") -> None:
        for module in self.model.modules():
            if "base_layer" in own_children(module):
                check_merge(module)
        getattr(stock, BEFORE_MERGE)(self)

    return {BEFORE_INJECTION: before_first, "inject_adapter": inject_adapter, BEFORE_MERGE: before_merge}


def check_from_now_on(tuner: "BaseTuner") -> None:
    """Makes a tuner of a model that `needs_care` check each adapter that it adds, and each merge."""
    compat.require("an adapter on a quantized model", TUNERS)
    tuner.__class__ = make_subclass(type(tuner), tuner_members)
