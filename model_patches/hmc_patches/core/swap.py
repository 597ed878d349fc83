"""Gives one module another forward, and leaves its class, and every other module of that class, alone."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from hmc_patches.compat.accelerate import HOOK, OLD_FORWARD
from hmc_patches.compat.torch import has_global_hooks, has_hooks, hooks_of, own_children
from hmc_patches.core.copies import Members, ModuleClass, make_subclass
from hmc_patches.core.state import Forward, Patch, UnsupportedError
from hmc_patches.core.weights import quantization_of
from hmc_patches.families.specs import Stock


def stock_class(module: nn.Module) -> ModuleClass:
    cls = type(module)  # torch.compile cannot always look into vars(cls)
    return cls.__bases__[0] if getattr(cls, "_hmc_stock", None) is cls.__bases__[0] else cls


#: Makes the forward of a stock class under a patch. It is a module-level function, so that it pickles.
Build = Callable[[ModuleClass, Patch], Forward]
Row = TypeVar("Row")


def patched_members(stock: ModuleClass, build: Build, patch: Patch) -> Members:
    return {"forward": build(stock, patch), "_hmc_stock": stock}


def _slot(module: nn.Module) -> str | None:
    """The instance attribute that hides the class's forward. accelerate keeps the one that it wraps."""
    own = vars(module)
    if HOOK in own and OLD_FORWARD in own:
        return OLD_FORWARD
    return "forward" if "forward" in own else None


def has_forward_override(module: nn.Module) -> bool:
    """Whether another library has put its own forward on the instance."""
    slot = _slot(module)
    return slot is not None and getattr(vars(module)[slot], "__func__", None) is not type(module).forward


def is_subclassed(module: nn.Module) -> bool:
    """Whether another library has put a subclass on top of ours, so that ours would be taken for stock."""
    return hasattr(stock_class(module), "_hmc_stock")


def unwrapped(module: nn.Module) -> nn.Module:
    """PEFT keeps a module that it trains whole beside its copy."""
    inner = own_children(module).get("original_module")
    return module if inner is None else inner


def base_layer_of(module: nn.Module) -> nn.Module:
    """Under all of PEFT's wrappers."""
    while (inner := own_children(module).get("base_layer")) is not None:
        module = inner
    return module


def is_hooked(module: nn.Module) -> bool:
    return has_hooks(module) or has_global_hooks()


def is_watched(module: nn.Module) -> bool:
    """Whether a hook may look at its inputs or outputs. FSDP's hooks only need it to be called."""
    origins = [getattr(hook, "__module__", "") for hook in hooks_of(module)]
    return not all(origin.startswith("torch.distributed.") for origin in origins) or has_global_hooks()


def check_swappable(module: nn.Module) -> None:
    if quantization_of(module):
        raise UnsupportedError("its weights are packed, and are dequantized on each call")
    if has_forward_override(module):
        raise UnsupportedError("another library has replaced its forward")


def swappable_row(module: nn.Module, table: Mapping[str, Row | Stock]) -> Row:
    """The module's row of the family table, unless that row or another library keeps it stock."""
    name = stock_class(module).__name__
    row = table.get(name, Stock(f"{name} is not in the family table"))
    if isinstance(row, Stock):
        raise UnsupportedError(row.reason)
    check_swappable(module)
    return row


def inherited_row(module: nn.Module, table: Mapping[str, Row]) -> Row:
    """A patched module's row. Parametrizations and FSDP may since have given it a subclass of their own."""
    return next(table[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in table)


def set_class(module: nn.Module, cls: ModuleClass) -> None:
    slot = None if has_forward_override(module) else _slot(module)
    module.__class__ = cls
    if slot:
        vars(module)[slot] = MethodType(cls.forward, module)


def swap(module: nn.Module, build: Build, patch: Patch) -> None:
    set_class(module, make_subclass(stock_class(module), patched_members, build, patch))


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
