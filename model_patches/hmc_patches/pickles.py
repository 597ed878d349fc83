"""The modules and names that pickles of earlier releases ask for. `tests/pickles` has samples."""

import sys
from types import ModuleType

from torch import nn

from hmc_kernels._interface import version_1_format
from hmc_patches import adapters
from hmc_patches.compat.torch import own_parameters
from hmc_patches.core import state, swap
from hmc_patches.core.copies import ModuleClass, rebuild
from hmc_patches.core.weights import QUANTIZATION, SCALE, Quantization
from hmc_patches.modules import dense_attention, gates, hyper_connections, linears, loss, norms, sparse
from hmc_patches.modules.sparse import training
from hmc_patches.quantized import key_mappings, modules, tuners


class _Packing(Quantization):
    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(blocks=fields["blocks"], unsupported_reason=fields["obstacle"])
        object.__setattr__(self, "__class__", Quantization)


def _rebuild_quantized(stock: ModuleClass, fused: bool) -> nn.Module:
    """Its state names no formats, which follow from its tensors once they are there."""
    module = rebuild(stock, modules.quantized_members, fused)

    def set_state(fields: dict[str, object]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(fields)
        own, quantization = own_parameters(module), vars(module)[QUANTIZATION]
        formats = {name: version_1_format(own[name], own[name + SCALE]) for name in quantization.blocks}
        vars(quantization)["formats"] = formats

    vars(module)["__setstate__"] = set_state
    return module


class _Converter(key_mappings.ScaleConverter):
    def __setstate__(self, state: tuple[dict[str, object] | None, dict[str, object]]) -> None:
        for name, value in ((state[0] or {}) | state[1]).items():
            setattr(self, "transposes" if name == "turns" else name, value)
        self.__class__ = key_mappings.ScaleConverter


_KINDS = (dense_attention, gates, hyper_connections, linears, loss, norms, sparse, training)
_NAMES: dict[str, dict[str, object]] = {
    **{kind.__name__.removeprefix("hmc_patches.modules."): vars(kind) for kind in _KINDS},
    "state": {"Patch": state.Patch},
    "swap": {"_rebuild": lambda stock, *args: rebuild(stock, swap.patched_members, *args)},
    "packed.modules": {"_rebuild": _rebuild_quantized},
    "packed.routes": {
        "Aliases": key_mappings.Aliases,
        "_Renaming": key_mappings.ScaleRenaming,
        "_Converter": _Converter,
    },
    "packed.tuners": {"_rebuild": lambda stock: rebuild(stock, tuners.tuner_members)},
    "packed.weights": {"Packing": _Packing},
    "packed": {},
}


def register() -> None:
    vars(adapters)["_rebuild"] = lambda stock: rebuild(stock, adapters.wrapper_members)
    for path, names in _NAMES.items():
        module = sys.modules[f"hmc_patches.{path}"] = ModuleType(f"hmc_patches.{path}")
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})
