"""The one hook through which dumps, the watch and profiles see kernels."""

from collections.abc import Callable
from typing import Protocol

from hmc_kernels._compat import needs_dispatcher
from hmc_kernels._core.kernel import Kernel, Out

#: Runs a kernel. It says why the reference ran in the backend's place, if that did.
Run = Callable[[], str | None]


class Observer(Protocol):
    #: Whether it must see the CPU's calls too. While one does, no launch is bound.
    sees_all: bool

    def observe(self, backend: str, call: Kernel[Out], out: Out, run: Run) -> str | None:
        """Calls `run` once, and returns what that does."""


#: Innermost first.
observers: list[Observer] = []


def is_recorded() -> bool:
    return bool(observers) and any(observer.sees_all for observer in observers)


def is_observed() -> bool:
    """Whether every call must go through torch's dispatcher."""
    return needs_dispatcher() or is_recorded()
