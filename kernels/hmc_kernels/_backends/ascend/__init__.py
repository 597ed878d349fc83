"""The `ascend` backend: torch_npu's operators. Importing this package does not import torch_npu."""

from hmc_kernels._backends.ascend import (
    attention,
    cann_attention,
    cann_mhc,
    dense,
    experts,
    indexer,
    indexer_kl,
    linear,
    mhc,
    mxfp8,
    route,
)
from hmc_kernels._backends.ascend.runtime import Npu, find
from hmc_kernels._backends.ascend.task_queue import fatal_reason
from hmc_kernels._backends.device.toolkit import Toolkit

_MODULES = (route, experts, mhc, indexer, indexer_kl, attention, mxfp8, linear, dense)


def toolkit(npu: Npu, device_types: tuple[str, ...] = ("npu",)) -> Toolkit:
    kernels = {kernel.declaration.name: kernel.on(npu) for module in _MODULES for kernel in module.KERNELS}
    for preferred in (*cann_mhc.KERNELS, *cann_attention.KERNELS):
        own, kernel = kernels[name := preferred.declaration.name], preferred.on(npu)
        if not isinstance(kernel, str):
            kernels[name] = kernel.before(own)
        elif isinstance(own, str):
            kernels[name] = f"{own}, and {kernel}"
    # An operator that has no kernel for this chip or CANN says so with a RuntimeError, at its first call.
    return Toolkit(kernels, device_types, (RuntimeError,), npu, fatal_reason)


def load() -> Toolkit:
    return toolkit(find())
