"""The modules and names that pickles of earlier releases ask for. `tests/pickles` has samples."""

import sys
from types import ModuleType

from hmc_patches import adapters
from hmc_patches.core import state, swap
from hmc_patches.core.copies import rebuild
from hmc_patches.core.weights import Quantization
from hmc_patches.modules import dense_attention, gates, hyper_connections, linears, loss, norms, sparse
from hmc_patches.modules.sparse import training
from hmc_patches.quantized import key_mappings, modules, tuners


class _Packing(Quantization):
    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(blocks=fields["blocks"], unsupported_reason=fields["obstacle"])
        object.__setattr__(self, "__class__", Quantization)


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
    "packed.modules": {"_rebuild": lambda stock, fused: rebuild(stock, modules.quantized_members, fused)},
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
