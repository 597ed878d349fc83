"""Gives one module another forward, and leaves its class, and every other module of that class, alone."""

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import nn

from hmc_patches.core.state import Patch, UnsupportedError, has_global_hooks
from hmc_patches.core.weights import packing_of
from hmc_patches.families.specs import Stock


def stock_class(module: nn.Module) -> Any:
    cls = type(module)  # torch.compile cannot always look into vars(cls)
    return cls.__bases__[0] if getattr(cls, "_hmc_stock", None) is cls.__bases__[0] else cls


#: Makes the forward of a stock class under a patch, or several members by name. It is a module-level
#: function, so that it pickles.
Build = Callable[[Any, Patch], Any]


def namesake(stock: type, members: dict[str, Any]) -> type:
    """A subclass with the stock class's names, by which transformers and accelerate recognise modules."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), members | names)


@functools.cache
def _subclass(stock: type, build: Build, patch: Patch) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (stock, build, patch), self.__getstate__()

    built = build(stock, patch)
    members = built if isinstance(built, dict) else {"forward": built}
    return namesake(stock, members | {"__reduce_ex__": reduce, "_hmc_stock": stock})


def _rebuild(stock: type, build: Build, patch: Patch) -> nn.Module:
    return object.__new__(_subclass(stock, build, patch))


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


def is_subclassed(module: nn.Module) -> bool:
    """Whether another library has put a subclass on top of ours, so that ours would be taken for stock."""
    return hasattr(stock_class(module), "_hmc_stock")


def unwrapped(module: nn.Module) -> nn.Module:
    """PEFT keeps a module that it trains whole beside its copy."""
    inner = module._modules.get("original_module")
    return module if inner is None else inner


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_hooked(module: nn.Module) -> bool:
    return has_hooks(module) or has_global_hooks()


def is_watched(module: nn.Module) -> bool:
    """Whether a hook may look at its inputs or outputs. FSDP's hooks only need it to be called."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    own = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("torch.distributed.")]
    return len(own) + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0 or has_global_hooks()


def check_swappable(module: nn.Module) -> None:
    if packing_of(module):
        raise UnsupportedError("its weights are packed, and are dequantized on each call")
    if is_foreign(module):
        raise UnsupportedError("another library has replaced its forward")


def swappable_row(module: nn.Module, table: Mapping[str, Any]) -> Any:
    """The module's row of the family table, unless that row or another library keeps it stock."""
    name = stock_class(module).__name__
    row = table.get(name, Stock(f"{name} is not in the family table"))
    if isinstance(row, Stock):
        raise UnsupportedError(row.reason)
    check_swappable(module)
    return row


def inherited_row(module: nn.Module, table: Mapping[str, Any]) -> Any:
    """A patched module's row. Parametrizations and FSDP may since have given it a subclass of their own."""
    return next(table[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in table)


def set_class(module: nn.Module, cls: Any) -> None:
    slot = None if is_foreign(module) else _slot(module)
    module.__class__ = cls
    if slot:
        vars(module)[slot] = MethodType(cls.forward, module)


def swap(module: nn.Module, build: Build, patch: Patch) -> None:
    set_class(module, _subclass(stock_class(module), build, patch))


def _without_patch(cls: Any) -> Any:
    """A subclass that another library has put on top of ours is made again, on top of the stock class."""
    if "_hmc_stock" in vars(cls):
        return cls._hmc_stock
    if not hasattr(cls, "_hmc_stock"):
        return cls
    members = dict(vars(cls))
    # transformers gives every subclass of a layer a wrapper of the forward that it inherits, which is ours.
    if getattr(members.get("forward"), "__wrapped__", None) is super(cls, cls).forward:
        del members["forward"]
    return type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), members)


def unswap(module: nn.Module) -> None:
    set_class(module, _without_patch(type(module)))
