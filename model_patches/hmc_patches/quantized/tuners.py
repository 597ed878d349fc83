"""Refuses the PEFT methods that would take packed codes for values, before they change anything."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from hmc_patches.core.swap import namesake
from hmc_patches.core.weights import format_of, packing_of

#: These only call the layer that they adapt. Any other may read or write its weight.
_METHODS = (
    *(
        "LORA",
        "ADALORA",
        "BEFT",
        "BOFT",
        "C3A",
        "FOURIERFT",
        "GRALORA",
        "IA3",
        "LILY",
        "LOHA",
        "LOKR",
        "MISS",
    ),
    *("OFT", "POLY", "PVERA", "RANDLORA", "ROAD", "UNILORA", "VBLORA", "VERA", "WAVEFT", "XLORA"),
)
_LORA_VARIANTS = ("alora_invocation_tokens", "arrow_config", "monteclora_config", "velora_config")
_LORA_INITIALISATIONS = (True, False, "gaussian", "eva", "nora")


def has_packed(module: nn.Module) -> bool:
    return any(map(packing_of, module.modules()))


def refuse(what: str, where: str) -> NoReturn:
    raise ValueError(
        f"{what} needs the values of {where}, whose weights are packed: use plain LoRA there, "
        "leave it out of quantize_model with `skip`, or call model.dequantize() first"
    )


def refuse_merge() -> NoReturn:
    raise ValueError(
        "an adapter cannot be merged into packed weights, which have no bits to hold it: "
        "call model.dequantize() first, and hmc_hf.quantize_model after the merge if you like"
    )


def cannot_merge(wrapper: Any) -> bool:
    """BEFT's adapter goes into the bias."""
    base = wrapper.get_base_layer()
    if hasattr(wrapper, "parameter_name"):
        return (packing := packing_of(base)) is not None and wrapper.parameter_name in packing.blocks
    return has_packed(base) and not type(wrapper).__module__.startswith("peft.tuners.beft.")


def _weight_reader(config: Any) -> str | None:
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


def _packed_layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module that is packed or holds one, under the name that it has without adapters."""
    while (inner := module._modules.get("base_layer")) is not None:
        module = inner
    below = [
        found
        for key, child in module.named_children()
        for found in _packed_layers(child, f"{name}.{key}".lstrip("."))
    ]
    yield from below
    if name and (below or packing_of(module)):
        yield name, module


def _check(tuner: Any, model: nn.Module, config: Any) -> None:
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers

    if config.peft_type == "XLORA":  # its LoRA adapters are checked as they load
        return
    config = tuner._prepare_adapter_config(copy.deepcopy(config), tuner.get_model_config(model))
    config, reader = _maybe_include_all_linear_layers(config, model), _weight_reader(config)
    names_modules = bool(getattr(config, "target_modules", None))
    parameters = tuple(f".{end}" for end in getattr(config, "target_parameters", None) or ())
    for name, module in _packed_layers(model):
        if name.endswith(tuple(getattr(config, "modules_to_save", None) or ())):
            refuse("modules_to_save", name)
        # Two FP4 values share a byte, and only LoRA on a module does not take its sizes from the weight.
        halved = isinstance(module, nn.Linear) and format_of(module) == "mxfp4"
        problem = reader or (halved and config.peft_type != "LORA" and type(config).__name__)
        if problem and names_modules and tuner._check_target_module_exists(config, name):
            refuse(problem, name)
        packed = getattr(packing_of(module), "blocks", ())
        if (reader or halved) and any(f".{name}.{weight}".endswith(parameters) for weight in packed):
            refuse(reader or "target_parameters", name)


@functools.cache
def _checking(stock: Any) -> type:
    def check(self: Any, model: Any, adapter_name: str) -> None:
        try:
            _check(self, model, self.peft_config[adapter_name])
        except ValueError:
            # By now the adapter is listed, and transformers' `add_adapter` has noted that there is one.
            if "peft_config" in vars(model):
                del model.peft_config[adapter_name]
            else:
                vars(model).pop("_hf_peft_config_loaded", None)
            raise

    def before_first(self: Any, model: nn.Module, config: Any, adapter_name: str) -> None:
        check(self, model, adapter_name)
        stock._pre_injection_hook(self, model, config, adapter_name)

    def inject_adapter(self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        check(self, model, adapter_name)
        stock.inject_adapter(self, model, adapter_name, *args, **kwargs)

    def check_merge(self: Any) -> None:
        if any("base_layer" in module._modules and cannot_merge(module) for module in self.model.modules()):
            refuse_merge()
        stock._check_merge_allowed(self)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (stock,), self.__getstate__()

    members = {"_pre_injection_hook": before_first, "inject_adapter": inject_adapter}
    return namesake(stock, members | {"_check_merge_allowed": check_merge, "__reduce_ex__": reduce})


def _rebuild(stock: type) -> nn.Module:
    return object.__new__(_checking(stock))


def check_from_now_on(tuner: Any) -> None:
    """Makes a tuner of a quantized model check each adapter that it adds, and each merge."""
    tuner.__class__ = _checking(tuner.__class__)
