"""The backends with fused kernels. Importing this registers them, and imports none of their libraries."""

from hmc_kernels._backends import ascend, cpu, triton
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core.dispatch import BACKENDS

BACKENDS["cpu"] = cpu.CpuBackend()
BACKENDS["ascend"] = DeviceBackend("ascend", ascend.load)
BACKENDS["triton"] = DeviceBackend("triton", triton.load)
