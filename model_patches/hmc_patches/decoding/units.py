"""A model's units, each of which is either recorded or called, and the reasons for calling one.

A container is the model, a model inside it, or a list of layers. Any other child of a container is a unit.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from hmc_kernels._interface import (
    PLAIN_TENSORS,
    DiskTensor,
    has_storage,
    is_recording_step,
    is_tracking_hook,
    not_compiled,
)
from hmc_patches.compat.accelerate import hook_setting
from hmc_patches.compat.torch import BUFFERS, COMPILED_CALL, forward_hook_tables, own_children, own_parameters
from hmc_patches.compat.transformers import is_capture_hook
from hmc_patches.core.state import KIND, SKIPPED, patch_of

#: Their forwards are taken to depend on nothing but their arguments and their modules' attributes.
_LIBRARIES = ("torch", "transformers", "kernels", "peft", "hmc_patches", "hmc_kernels")
#: The attributes that every module has.
BOOKKEEPING = frozenset(vars(nn.Module()))
OUTPUT_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")


class Unit(NamedTuple):
    name: str
    module: nn.Module
    is_layer: bool


@dataclass(frozen=True)
class RoutingHook:
    """A forward pre-hook of experts that reads only their ids. After a launch it is called with those."""

    see: Callable[[nn.Module, tuple[object, ...], dict[str, object]], None]

    @not_compiled
    def __call__(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if not is_recording_step():
            self.see(module, args, kwargs)


@dataclass(frozen=True)
class CallHook:
    """A hook on a model and on those inside it, of which only the outermost acts. A launch skips the rest."""

    see: Callable[..., None]

    @not_compiled
    def __call__(self, *args: object) -> None:
        self.see(*args)


def counts(hook: object) -> bool:
    """Whether its module must be called for it."""
    return not (is_tracking_hook(hook) or is_capture_hook(hook) or isinstance(hook, RoutingHook | CallHook))


def is_causal_lm(model: nn.Module) -> bool:
    generates = isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)
    return generates and not getattr(model.config, "is_encoder_decoder", False)


def is_container(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel | nn.ModuleList)


def walk(container: nn.Module, prefix: str = "") -> Iterator[Unit]:
    """The containers and units inside it."""
    for name, child in own_children(container).items():
        if child is not None:
            yield Unit(prefix + name, child, isinstance(container, nn.ModuleList))
            if is_container(child):
                yield from walk(child, f"{prefix}{name}.")


def is_foreign(function: Any) -> bool:
    """By its file, since `functools.wraps` copies the name of its module."""
    if not isinstance(function := getattr(function, "__func__", function), FunctionType):
        return False
    return not _is_in_library(function.__code__.co_filename)


@functools.cache
def _is_in_library(file: str) -> bool:
    packages = (sys.modules.get(name) for name in _LIBRARIES)
    return any(
        file.startswith(folder + os.sep)
        for package in packages
        for folder in getattr(package, "__path__", ())
    )


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Its parameters, its buffers, and the tensors that are plain attributes."""
    own = vars(module)
    others = [own[name] for name in own.keys() - BOOKKEEPING]
    return [
        x
        for x in (*own_parameters(module).values(), *own[BUFFERS].values(), *others)
        if isinstance(x, Tensor)
    ]


def _own_reason(module: nn.Module, once_loaded: bool) -> str | None:
    own = vars(module)
    if hook_setting(module, "offload"):
        return "is offloaded"
    if any(counts(hook) for table in forward_hook_tables(module) for hook in table.values()):
        return "has a hook"
    if "forward" in own or own.get(COMPILED_CALL):
        return "is wrapped or compiled"
    functions = [own[name] for name in own.keys() - BOOKKEEPING if callable(own[name])]
    if any(map(is_foreign, (type(module).forward, type(module).__call__, *functions))):
        return "runs code that is not transformers', torch's or PEFT's"
    if own.get(KIND) not in (None, "linear", "norm", "shared_expert", "loss") and patch_of(module) is None:
        return f"is not patched: {own.get(SKIPPED)}"
    for tensor in own_tensors(module):
        if type(tensor) is DiskTensor:
            continue
        if type(tensor) not in PLAIN_TENSORS:
            return f"has a {type(tensor).__name__}"
        if once_loaded and tensor.is_meta:
            continue
        if not tensor.is_cpu:
            return f"is on {tensor.device.type}"
        if tensor.is_sparse or (tensor.numel() and not has_storage(tensor)):
            return "has a weight that is sparse or freed"
    return None


def unit_reason(unit: nn.Module, once_loaded: bool = False) -> str | None:
    """Why it must be called, as far as that shows without running it.

    Args:
        once_loaded: Take weights on the meta device to be on the CPU.
    """
    for name, module in unit.named_modules():
        if reason := _own_reason(module, once_loaded):
            return f"{name or 'it'} {reason}"
    return None


def model_reason(model: Any, once_loaded: bool = False) -> str | None:
    """Likewise for the whole step. The model's own hooks and wrappers lie outside its forward."""
    if flag := next((flag for flag in OUTPUT_FLAGS if getattr(model.config, flag, False)), None):
        return f"{flag} is set in its config"
    found = list(walk(model))
    for name, module, _ in found:
        if is_container(module) and (reason := _own_reason(module, once_loaded)):
            return f"{name} {reason}"
    layers = [unit.module for unit in found if unit.is_layer]
    if not layers:
        return "it has no list of layers"
    if all(unit_reason(layer, once_loaded) for layer in layers):
        return f"in each layer, {unit_reason(layers[0], once_loaded)}"
    return None
