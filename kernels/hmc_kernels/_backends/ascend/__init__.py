"""The `ascend` backend: torch_npu's operators. Importing this package does not import torch_npu."""

from hmc_kernels._backends.ascend import attention, experts, indexer, indexer_kl, mhc, mxfp8, route
from hmc_kernels._backends.ascend.runtime import Npu, find
from hmc_kernels._backends.ascend.task_queue import fatal_reason
from hmc_kernels._backends.device.toolkit import Toolkit

_MODULES = (route, experts, mhc, indexer, indexer_kl, attention, mxfp8)


def toolkit(npu: Npu, device_types: tuple[str, ...] = ("npu",)) -> Toolkit:
    kernels = {kernel.declaration.name: kernel.on(npu) for module in _MODULES for kernel in module.KERNELS}
    # An operator that has no kernel for this chip or CANN says so with a RuntimeError, at its first call.
    return Toolkit(kernels, device_types, (RuntimeError,), npu, fatal_reason)


def load() -> Toolkit:
    return toolkit(find())
