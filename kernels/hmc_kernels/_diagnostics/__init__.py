"""Dumps, the watch for NaN, and profiles. All see kernels through `hmc_kernels._core.observers`."""
