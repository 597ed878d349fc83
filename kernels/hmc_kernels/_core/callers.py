"""The modules that a kernel runs for, and the pass that it runs in, while dumps or a watch are on."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from hmc_kernels._core.observers import is_recorded

#: "recompute" is a forward pass that runs again within backward, as under gradient checkpointing.
Direction = Literal["forward", "recompute", "backward"]


class Callers(NamedTuple):
    direction: Direction = "forward"
    modules: tuple[weakref.ref[nn.Module], ...] = ()  # innermost first
    outer: "Callers | None" = None


_callers = ContextVar[Callers | None]("callers", default=None)
_AUTOGRAD = ModuleTracker()  # never entered: it is torch's public way to ask whether backward is running


def current() -> Callers:
    callers = _callers.get() or Callers()
    if callers.direction == "forward" and _AUTOGRAD.is_bw:  # only a recomputation turns gradients on there
        return Callers("recompute" if torch.is_grad_enabled() else "backward")
    return callers


def _is_following() -> bool:
    return not torch.compiler.is_compiling() and is_recorded()


def _inside(module: nn.Module) -> Callers:
    direction: Direction = "recompute" if _AUTOGRAD.is_bw else "forward"
    return Callers(direction, (weakref.ref(module), *current().modules), _callers.get())


def _enter(module: nn.Module, args: object) -> None:
    if _is_following():
        _callers.set(_inside(module))


def _leave(module: nn.Module, args: object, result: object) -> None:
    callers = _callers.get() if _is_following() else None
    if callers and callers.modules and callers.modules[0]() is module:
        _callers.set(callers.outer)


def is_tracking_hook(hook: object) -> bool:
    """Such a hook reads no value, so a kernel may still do its module's work and skip the call."""
    return hook is _enter or hook is _leave


@contextlib.contextmanager
def _within(callers: Callers | None) -> Iterator[None]:
    earlier = _callers.get()
    _callers.set(callers)
    try:
        yield
    finally:
        _callers.set(earlier)


@contextlib.contextmanager
def tracking(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Follows the calls of these modules, on every thread. torch runs no hook after an interrupt."""
    with _within(_callers.get()), contextlib.ExitStack() as hooks:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # they take none
                hooks.enter_context(module.register_forward_pre_hook(_enter))
                hooks.enter_context(module.register_forward_hook(_leave, always_call=True))
        yield


def running(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a `forward` that launches kernels and may run without a call, as a checkpointed layer's does."""
    return _within(_inside(module)) if _is_following() else contextlib.nullcontext()


def backward_of(forward: Callers | None) -> contextlib.AbstractContextManager[None]:
    callers = Callers("backward", () if forward is None else forward.modules)
    return _within(callers) if _is_following() else contextlib.nullcontext()
