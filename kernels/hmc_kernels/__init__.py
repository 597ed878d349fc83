"""Fused mixture-of-experts operators, and thin modules over them, for people who write their own models.

Shapes use these letters: T tokens, H hidden size, I expert width, E experts, K experts for each token.
"""

from hmc_kernels._backends import FallbackWarning
from hmc_kernels._modules import Experts, Gate
from hmc_kernels._ops.moe_ffn import moe_ffn
from hmc_kernels._ops.route import route
from hmc_kernels._options import Activation, Routing

__all__ = ["Activation", "Experts", "FallbackWarning", "Gate", "Routing", "moe_ffn", "route"]
