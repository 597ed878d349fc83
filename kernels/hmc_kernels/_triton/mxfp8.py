"""Triton kernels."""

from hmc_kernels._device.kernels import Kernel

KERNELS: dict[str, Kernel] = {}
