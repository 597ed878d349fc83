"""Fused mixture-of-experts operators, and thin modules over them, for people who write their own models.

Shapes use these letters: T tokens, H hidden size, I expert width, E experts, K experts for each token.
"""

from hmc_kernels import _versions  # noqa: F401  # before anything uses torch

# isort: split
from hmc_kernels import _backends  # noqa: F401
from hmc_kernels._fallback import FallbackWarning
from hmc_kernels._modules import Experts, Gate, HyperBoundary
from hmc_kernels._mxfp8_tensor import MXFP8Tensor, mxfp8_quantize
from hmc_kernels._ops.indexer import dense_lightning_indexer_softmax_lse, lightning_indexer
from hmc_kernels._ops.indexer_kl import (
    dense_lightning_indexer_grad_kl_loss,
    indexer_kl_loss,
    sparse_lightning_indexer_grad_kl_loss,
    sparse_lightning_indexer_kl_loss_grad,
)
from hmc_kernels._ops.linear_attention import linear_attention
from hmc_kernels._ops.mhc import mhc_boundary, mhc_collapse, mhc_post, mhc_pre
from hmc_kernels._ops.mla import sparse_flash_mla, sparse_flash_mla_backward
from hmc_kernels._ops.moe_ffn import moe_ffn
from hmc_kernels._ops.mxfp8_linear import mxfp8_linear
from hmc_kernels._ops.mxfp8_matmul import mxfp8_grouped_matmul, mxfp8_matmul
from hmc_kernels._ops.route import route
from hmc_kernels._options import Activation, Layout, Mixing, Recurrence, Routing

__all__ = [
    "Activation",
    "Experts",
    "FallbackWarning",
    "Gate",
    "HyperBoundary",
    "Layout",
    "MXFP8Tensor",
    "Mixing",
    "Recurrence",
    "Routing",
    "dense_lightning_indexer_grad_kl_loss",
    "dense_lightning_indexer_softmax_lse",
    "indexer_kl_loss",
    "lightning_indexer",
    "linear_attention",
    "mhc_boundary",
    "mhc_collapse",
    "mhc_post",
    "mhc_pre",
    "moe_ffn",
    "mxfp8_grouped_matmul",
    "mxfp8_linear",
    "mxfp8_matmul",
    "mxfp8_quantize",
    "route",
    "sparse_flash_mla",
    "sparse_flash_mla_backward",
    "sparse_lightning_indexer_grad_kl_loss",
    "sparse_lightning_indexer_kl_loss_grad",
]
