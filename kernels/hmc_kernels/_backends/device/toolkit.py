"""What a backend for an accelerator offers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hmc_kernels._core.draw import Draw


class UnavailableError(Exception):
    """The backend's library is missing or does not load. The message says why, and what to do."""


class DeclinedError(Exception):
    """A kernel found, before it wrote anything, that it cannot take this call. The message says why."""


class DeviceLostError(RuntimeError):
    """The device runs nothing more, not even the reference. The message says why, and what to do."""


class DeviceKernel(NamedTuple):
    """Its functions take a call and its outputs.

    Attributes:
        run: Leaves in the outputs what the reference does, in the same layout, because either pass may fall
            back without the other.
        unsupported_reason: Why `run` cannot take this call, if so. It looks at shapes, dtypes and strides,
            never values.
        library: The optional one that it runs on.
        otherwise: The kernel for the calls that this one cannot take, or gets wrong.
        sample: Stands for the call's own in the self-check, where the kernel would decline that.
        reference: Likewise, where the device has its own way of rounding.
    """

    run: Callable[[Any, Any], None]
    unsupported_reason: Callable[[Any, Any], str | None] = lambda call, out: None
    library: str | None = None
    otherwise: "DeviceKernel | None" = None
    sample: Callable[[Any, Any, Draw], tuple[Any, Any]] = lambda call, out, draw: call.sample(out, draw)
    reference: Callable[[Any, Any], None] = lambda call, out: call.reference(out)

    def before(self, other: "DeviceKernel | str | None") -> "DeviceKernel":
        return self._replace(otherwise=other if isinstance(other, DeviceKernel) else None)


class Toolkit(NamedTuple):
    """
    Attributes:
        kernels: By the name in their declaration. A string says why this machine has no such kernel.
        device_types: Where they run.
        failures: The errors that mean that a kernel cannot be built or launched here.
        library: What else the backend knows of the library that it runs on.
        fatal_reason: Why nothing may run on the device after an error, if so.
    """

    kernels: dict[str, DeviceKernel | str]
    device_types: tuple[str, ...]
    failures: tuple[type[Exception], ...]
    library: Any = None
    fatal_reason: Callable[[Exception], str | None] = lambda error: None
