"""What a backend for an accelerator offers."""

from collections.abc import Callable
from typing import Any, NamedTuple


class UnavailableError(Exception):
    """The backend's library is missing or does not load. The message says why, and what to do."""


class DeclinedError(Exception):
    """A kernel found, before it wrote anything, that it cannot take this call. The message says why."""


class DeviceLostError(RuntimeError):
    """The device runs nothing more, not even the reference. The message says why, and what to do."""


class Kernel(NamedTuple):
    """One function of a backend. Both members take the arguments of the reference's function of that name.

    Attributes:
        run: Leaves in its outputs what the reference does, in the same layout, because either pass may fall
            back without the other.
        limit: Why `run` cannot take this call, if so. It looks at shapes, dtypes and strides, never values.
    """

    run: Callable[..., Any]
    limit: Callable[..., str | None] = lambda *args, **kwargs: None


class Toolkit(NamedTuple):
    """
    Attributes:
        kernels: By the name of the reference's function. A string says why this machine has no such kernel.
        device_types: Where they run.
        failures: The errors that mean that a kernel cannot be built or launched here.
        library: What else the backend knows of the library that it runs on.
        fatal_reason: Why nothing may run on the device after an error, if so.
    """

    kernels: dict[str, Kernel | str]
    device_types: tuple[str, ...]
    failures: tuple[type[Exception], ...]
    library: Any = None
    fatal_reason: Callable[[Exception], str | None] = lambda error: None
