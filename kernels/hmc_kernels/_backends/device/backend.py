"""A backend whose kernels may be unable to take a call, or be wrong. Such calls run on the reference."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from hmc_kernels._backends.device import self_check
from hmc_kernels._backends.device.toolkit import (
    DeclinedError,
    DeviceKernel,
    DeviceLostError,
    Toolkit,
    UnavailableError,
)
from hmc_kernels._core.dispatch import Backend
from hmc_kernels._core.kernel import Kernel, Out
from hmc_kernels._fallback import warn_once

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class DeviceBackend(Backend):
    """
    Attributes:
        verdicts: For each kernel and cache key that was checked, why it is not to be used, or None.
        faults: How many calls have met such a reason.
        ran: The kernels that have run.
        fallbacks: For each kernel, the reasons for which calls ran on the reference.
        notes: For each kernel, which optional library it ran on, or why not.
    """

    def __init__(self, name: str, load: Callable[[], Toolkit]) -> None:
        self.name, self._load = name, load
        self.verdicts: dict[tuple[str, Hashable], str | None] = {}
        self.faults = 0
        self.ran: set[str] = set()
        self.fallbacks: dict[str, dict[str, None]] = defaultdict(dict)
        self.notes: dict[str, dict[str, None]] = defaultdict(dict)
        self._lost: str | None = None

    @functools.cached_property
    def toolkit(self) -> Toolkit | str:
        """Loaded at first use. A string says why it does not load."""
        try:
            return self._load()
        except UnavailableError as error:
            return str(error)

    def unsupported_reason(self, device_type: str, dtype: torch.dtype) -> str | None:
        if isinstance(self.toolkit, str):
            return self.toolkit
        if device_type not in self.toolkit.device_types:
            return f"the tensors are on {device_type}"
        if dtype not in _DTYPES:
            return f"the {self.name} kernels take bfloat16, float16 and float32, not {dtype}"
        return None

    def kernel(self, name: str) -> DeviceKernel | str:
        """A string says why there is none."""
        if isinstance(self.toolkit, str):
            return self.toolkit
        return self.toolkit.kernels.get(name, f"the {self.name} backend has no kernel for {name}")

    def has_kernel(self, name: str) -> bool:
        return not isinstance(self.kernel(name), str)

    def fault_from(self, error: Exception) -> str:
        """What an error says of the kernel that raised it. One that no fallback can mend is raised."""
        assert isinstance(self.toolkit, Toolkit)
        if isinstance(error, DeviceLostError) or self_check.is_out_of_memory(error):
            raise error
        fault = self_check.describe(error)
        if reason := self.toolkit.fatal_reason(error):
            self._lost = f"A kernel of the {self.name} backend {fault}\n{reason}."
            raise DeviceLostError(self._lost) from error
        return fault

    def require_device(self) -> None:
        """A lost device says so only once, and would then leave results unwritten."""
        if self._lost:
            raise DeviceLostError(self._lost)

    def run_checked(
        self,
        key: tuple[str, Hashable],
        check: Callable[[], str | None],
        run: Callable[[], None],
        failures: tuple[type[Exception], ...],
    ) -> str | None:
        """Runs a kernel unless `check`, which is asked once for each key, or an earlier run found a fault.

        The fault is returned, in words that follow "its kernel".
        """
        if key not in self.verdicts:
            self.verdicts[key] = check()
        if not self.verdicts[key]:
            try:
                run()
            except failures as error:
                self.verdicts[key] = self.fault_from(error)
        self.faults += bool(self.verdicts[key])
        return self.verdicts[key]

    def _attempt(self, kernel: DeviceKernel, call: Kernel[Out], out: Out) -> str | None:
        device = call.like().device
        if reason := kernel.unsupported_reason(call, out):
            return reason
        assert isinstance(self.toolkit, Toolkit)
        try:
            with self_check.own_dtypes(device):
                fault = self.run_checked(
                    (call.name, (device, kernel.library, self_check.cache_key(call, out))),
                    lambda: self_check.fault_of(kernel, call, out, self.fault_from),
                    lambda: kernel.run(call, out),
                    self.toolkit.failures,
                )
        except DeclinedError as error:
            return str(error)
        return fault and f"its kernel {fault}"

    def _run_first_able(self, kernel: DeviceKernel, call: Kernel[Out], out: Out) -> str | None:
        faults, reason = self.faults, self._attempt(kernel, call, out)
        if kernel.library and not reason:
            self.notes[call.name][f"{call.name} ran on {kernel.library}"] = None
        if not (reason and kernel.otherwise):
            return reason
        note = f"{kernel.library} was not used for some calls of {call.name}: {reason}"
        self.notes[call.name][note] = None
        if self.faults > faults:
            warn_once(note)
        return self._run_first_able(kernel.otherwise, call, out)

    def run(self, call: Kernel[Out], out: Out) -> str | None:
        self.require_device()
        kernel = self.kernel(call.name)
        if reason := kernel if isinstance(kernel, str) else self._run_first_able(kernel, call, out):
            self.fallbacks[call.name][reason] = None
            warn_once(f"{call.name} is running on the reference backend instead of {self.name}: {reason}")
            call.reference(out)
        else:
            self.ran.add(call.name)
        return reason
