"""The `ascend` backend: torch_npu's operators. Importing this package does not import torch_npu."""

from hmc_kernels._ascend import (
    attention,
    experts,
    indexer,
    indexer_kl,
    mhc,
    mxfp8,
    route,
    runtime,
    task_queue,
)
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._device.kernels import Kernel, Toolkit

RECIPES = {
    function: recipe
    for module in (route, experts, mhc, indexer, indexer_kl, attention, mxfp8)
    for function, recipe in module.RECIPES.items()
}


def toolkit(npu: Npu, device_types: tuple[str, ...] = ("npu",)) -> Toolkit:
    kernels: dict[str, Kernel | str] = {function: recipe.on(npu) for function, recipe in RECIPES.items()}
    # An operator that has no kernel for this chip or CANN says so with a RuntimeError, at its first call.
    return Toolkit(kernels, device_types, (RuntimeError,), npu, task_queue.fatal_reason)


def load() -> Toolkit:
    return toolkit(runtime.find())
