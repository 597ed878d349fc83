"""A backend whose kernels may be unable to take a call, or be wrong. Such calls run on the reference."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from hmc_kernels import _reference
from hmc_kernels._device import self_check
from hmc_kernels._device.kernels import DeclinedError, DeviceLostError, Kernel, Toolkit, UnavailableError
from hmc_kernels._device.operands import tensors_in
from hmc_kernels._fallback import warn_once

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class DeviceBackend:
    """Stands where a backend's module does, and has the same functions.

    Attributes:
        verdicts: For each form of call that was checked, why its kernel is not to be used, or None.
        ran: The functions whose own kernel has run.
        fallbacks: For each function, the reasons for which calls ran on the reference.
    """

    new_empty = staticmethod(torch.Tensor.new_empty)

    def __init__(self, name: str, load: Callable[[], Toolkit]) -> None:
        self.name, self._load = name, load
        self.verdicts: dict[tuple[str, Hashable], str | None] = {}
        self.ran: set[str] = set()
        self.fallbacks: dict[str, dict[str, None]] = defaultdict(dict)
        self._lost: str | None = None

    @functools.cached_property
    def toolkit(self) -> Toolkit | str:
        """Loaded at first use. A string says why it does not load."""
        try:
            return self._load()
        except UnavailableError as error:
            return str(error)

    def refusal(self, device_type: str, dtype: torch.dtype) -> str | None:
        if isinstance(self.toolkit, str):
            return self.toolkit
        if device_type not in self.toolkit.device_types:
            return f"the tensors are on {device_type}"
        if dtype not in _DTYPES:
            return f"the {self.name} kernels take bfloat16, float16 and float32, not {dtype}"
        return None

    def slower(self, dtype: torch.dtype, matmul: str) -> None:
        return None

    def kernel(self, function: str) -> Kernel | str:
        """A string says why there is none."""
        if isinstance(self.toolkit, str):
            return self.toolkit
        return self.toolkit.kernels.get(function, f"the {self.name} backend has no kernel for {function}")

    def require_device(self) -> None:
        """A lost device says so only once, and would then leave results unwritten."""
        if self._lost:
            raise DeviceLostError(self._lost)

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

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function not in _reference.__all__:
            raise AttributeError(function)
        return functools.partial(self._call, function)

    def _call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        self.require_device()
        kernel = self.kernel(function)
        if isinstance(kernel, str):
            return self._fall_back(function, kernel, args, kwargs)
        if reason := kernel.limit(*args, **kwargs):
            return self._fall_back(function, reason, args, kwargs)
        device = tensors_in(args)[0].device
        form = (function, (device, self_check.form_of(function, args, kwargs)))
        if form not in self.verdicts:
            self.verdicts[form] = self_check.fault_of(function, kernel, device, args, kwargs, self.fault_from)
        if not self.verdicts[form]:
            assert isinstance(self.toolkit, Toolkit)
            try:
                with self_check.own_dtypes(device):
                    result = kernel.run(*args, **kwargs)
            except DeclinedError as error:
                return self._fall_back(function, str(error), args, kwargs)
            except self.toolkit.failures as error:
                self.verdicts[form] = self.fault_from(error)
            else:
                self.ran.add(function)
                return result
        return self._fall_back(function, f"its kernel {self.verdicts[form]}", args, kwargs)

    def _fall_back(self, function: str, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.fallbacks[function][reason] = None
        warn_once(f"{function} is running on the reference backend instead of {self.name}: {reason}")
        return getattr(_reference, function)(*args, **kwargs)
