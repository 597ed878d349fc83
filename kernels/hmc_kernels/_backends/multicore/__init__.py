"""Huawei's own megakernels, for users who have built `hyper_multicore`. It is never a dependency.

They bring their own autograd and work only in eager mode, so they stand above our operators and not in a
backend. Each function here takes an operator's call, and gives None where that operator is to run instead.
"""

from hmc_kernels._backends.multicore.boundary import boundary
from hmc_kernels._backends.multicore.experts import experts
from hmc_kernels._backends.multicore.gate import gate

__all__ = ["boundary", "experts", "gate"]
