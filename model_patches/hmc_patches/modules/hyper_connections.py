"""The `hyper_connection` kind: sends each module to the code for its row."""

from typing import Any

from torch import nn

from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.state import Forward, Patch, Probed, patch_of
from hmc_patches.core.swap import inherited_row, swappable_row
from hmc_patches.families.architectures import MIXERS
from hmc_patches.families.specs import Layer, Mixer
from hmc_patches.modules import hyper_layers, mixers

_SOURCES: dict[type, Any] = {Mixer: mixers, Layer: hyper_layers}


def recognises(module: nn.Module) -> bool:
    """GLM's head has no parameters: it is one mean, with nothing to fuse."""
    name = type(module).__name__
    named = name.endswith(("HyperConnection", "HyperHead", "GatedResidual"))
    return name in MIXERS or (named and next(module.parameters(), None) is not None)


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch:
    return _SOURCES[type(swappable_row(module, MIXERS))].plan(module, backend, probed)


def build(stock: ModuleClass, patch: Patch) -> Forward:
    return _SOURCES[type(MIXERS[stock.__name__])].build(stock, patch)


def unsupported_reason(module: nn.Module) -> str | None:
    patch = patch_of(module)
    if patch and isinstance(inherited_row(module, MIXERS), Mixer):
        return mixers.unsupported_reason(module, patch)
    return None
