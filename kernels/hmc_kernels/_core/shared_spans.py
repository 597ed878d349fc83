"""Lets a backend that must read a layout on the host do so once for a forward pass, and not in each layer."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")
_source: contextvars.ContextVar[tuple[Tensor, Hashable] | None] = contextvars.ContextVar(
    "spans", default=None
)
_known = WeakIdKeyDictionary()


@contextlib.contextmanager
def _promise(source: Tensor, settings: Hashable) -> Iterator[None]:
    token = _source.set((source, settings))
    try:
        yield
    finally:
        _source.reset(token)


def spans_follow_from(source: Tensor, settings: Hashable) -> contextlib.AbstractContextManager[None]:
    """Promises that the layouts of the calls inside depend only on these and on the operands' shapes."""
    unversioned = torch.compiler.is_compiling() or source.is_inference()
    return contextlib.nullcontext() if unversioned else _promise(source, settings)


def once(shapes: Hashable, work_out: Callable[[], Result]) -> Result:
    """What `work_out` gives. Under a promise it is remembered until the source changes or is freed."""
    if (promise := _source.get()) is None:
        return work_out()
    source, settings = promise
    version, results = _known.get(source, (None, {}))
    known: dict[Hashable, Any] = results if version == source._version else {}
    _known[source] = source._version, known
    if (settings, shapes) not in known:
        known[settings, shapes] = work_out()
    return known[settings, shapes]
