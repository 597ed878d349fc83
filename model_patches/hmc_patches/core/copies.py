"""Look-alikes: of a class, to change one module and no other, and of a module, to change nothing."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from torch import nn

ModuleClass = type[nn.Module]
_made: dict[object, ModuleClass] = {}
Members = dict[str, object]


def make_subclass(stock: ModuleClass, build: Callable[..., Members], *args: Hashable) -> ModuleClass:
    """It has `build(stock, *args)`, and stock's names, by which transformers and accelerate know modules.

    Its instances pickle as these arguments, so `build` is a module-level function.
    """
    recipe = (vars(stock).get("_hmc_recipe", stock), build, *args)
    if recipe in _made:
        return _made[recipe]

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return rebuild, recipe, self.__getstate__()

    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = build(stock, *args) | names | {"__reduce_ex__": reduce, "_hmc_recipe": recipe}
    return _made.setdefault(recipe, type(stock.__name__, (stock,), members))


def rebuild(
    stock: ModuleClass | tuple[Any, ...], build: Callable[..., Members], *args: Hashable
) -> nn.Module:
    stock = type(rebuild(*stock)) if isinstance(stock, tuple) else stock
    return object.__new__(make_subclass(stock, build, *args))


def shallow_clone(
    module: nn.Module, cls: ModuleClass, changes: Mapping[str, object], without: Collection[str] = ()
) -> Any:
    """An instance of `cls` that shares all other attributes with the module."""
    clone = object.__new__(cls)
    vars(clone).update({name: value for name, value in vars(module).items() if name not in without})
    vars(clone).update(changes)
    return clone
