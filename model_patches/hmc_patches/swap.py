"""Gives one module another forward, and leaves its class, and every other module of that class, alone."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from hmc_patches.state import UnsupportedError


def stock_class(module: nn.Module) -> type:
    return vars(type(module)).get("_hmc_stock", type(module))


@functools.cache
def _subclass(stock: type, forward: Callable[..., Any]) -> type:
    """It has the stock class's names, by which transformers and accelerate recognise modules."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (stock, forward), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_hmc_stock": stock}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), members | names)


def _rebuild(stock: type, forward: Callable[..., Any]) -> nn.Module:
    return object.__new__(_subclass(stock, forward))


def _slot(module: nn.Module) -> str | None:
    """The instance attribute that hides the class's forward. accelerate's hook calls `_old_forward`."""
    own = vars(module)
    if "_hf_hook" in own and "_old_forward" in own:
        return "_old_forward"
    return "forward" if "forward" in own else None


def is_foreign(module: nn.Module) -> bool:
    """Whether another library has put its own forward on the instance."""
    slot = _slot(module)
    return slot is not None and getattr(vars(module)[slot], "__func__", None) is not type(module).forward


def check_swappable(module: nn.Module) -> None:
    if is_foreign(module):
        raise UnsupportedError("another library has replaced its forward")


def _set_class(module: nn.Module, cls: Any) -> None:
    slot = None if is_foreign(module) else _slot(module)
    module.__class__ = cls
    if slot:
        vars(module)[slot] = MethodType(cls.forward, module)


def swap(module: nn.Module, forward: Callable[..., Any]) -> None:
    """`forward` is a module-level function named forward, so that it and its bound methods pickle."""
    _set_class(module, _subclass(stock_class(module), forward))


def unswap(module: nn.Module) -> None:
    _set_class(module, stock_class(module))


def stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Also right after unpatching, for a wrapper that still holds the patched forward."""
    return getattr(module, "_hmc_stock", type(module)).forward(module, *args, **kwargs)
