"""Runs a stock function's own code with some of its names bound to other things."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

from transformers.utils.deprecation import deprecate_kwarg

from hmc_kernels._interface import running
from hmc_patches.core import probe
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.state import Forward, needs_stock

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_accepts_old_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


def restating(
    stock: ModuleClass, ours: Forward, only_ours: Callable[[Any, Any], bool] = lambda args, kwargs: False
) -> Forward:
    """The forward that runs `ours` in place of stock's, unless torch needs stock's.

    `only_ours` tells the calls whose arguments stock's would misread. It also accepts the cache's old name.
    """

    @functools.wraps(ours)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if needs_stock() and not only_ours(args, kwargs):
            return stock.forward(self, *args, **kwargs)
        with running(self):  # checkpointing runs a layer's forward again without calling the layer
            return ours(self, *args, **kwargs)

    return _accepts_old_cache_name(forward)


def globals_of(stock: ModuleClass) -> dict[str, Any]:
    """The namespace in which a class's forward was written."""
    return inspect.unwrap(stock.forward).__globals__


def parameters_of(function: Forward) -> list[str]:
    """After `self`."""
    return list(inspect.signature(inspect.unwrap(function)).parameters)[1:]


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments. The compiler of torch 2.9 cannot trace a zip of unequal lengths."""
    return {**{names[place]: value for place, value in enumerate(args[: len(names)])}, **kwargs}


def uses(stock: ModuleClass, name: str) -> bool:
    code = getattr(inspect.unwrap(stock.forward), "__code__", None)
    return code is not None and name in code.co_names


def require_names(stock: ModuleClass, *names: str) -> None:
    if missing := [name for name in names if not uses(stock, name)]:
        raise probe.changed(f"its forward does not use {min(missing)}")


def require_parameters(stock: ModuleClass, names: list[str]) -> None:
    if (found := parameters_of(stock.forward)) != names:
        raise probe.changed(f"its forward takes {found}, which we do not know")


def with_globals(function: Any, names: Mapping[str, object]) -> Forward:
    """A copy of `function`, and of the decorators around it, that sees `names` among its globals.

    Its instructions are stock's own. transformers has no hook for one model's rotary embedding or masks.
    """
    namespace, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in closure or ()):
            raise probe.changed("its forward has a decorator that we do not know")
        closure = tuple(
            CellType(with_globals(inner, names)) if c.cell_contents is inner else c for c in closure
        )
    else:
        # Under another name, or torch.compile would look these names up in the stock module.
        namespace = {**namespace, **names}
        del namespace["__name__"]
    code = function.__code__.replace()  # unchanged, but another object, because torch.compile caches by code
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    copy.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return copy


class AttentionRegistry:
    """Stands for transformers' in one forward, and answers with `attend(the function asked for, ...)`."""

    def __init__(self, stock: ModuleClass, attend: Forward) -> None:
        self.registry, self.attend = globals_of(stock)[REGISTRY], attend

    def get_interface(self, name: str, default: Forward) -> Forward:
        return functools.partial(self.attend, self.registry.get_interface(name, default))
