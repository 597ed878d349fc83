"""The `ascend` backend: torch_npu's operators."""

from hmc_kernels._device.kernels import Toolkit, UnavailableError


def load() -> Toolkit:
    raise UnavailableError("torch_npu is not installed")
