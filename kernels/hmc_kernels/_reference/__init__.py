"""The `reference` backend: plain torch on any device. It is the specification and the fallback."""

import torch

from hmc_kernels._reference.attention import attention, attention_backward
from hmc_kernels._reference.dense import (
    cross_entropy,
    linear,
    linear_backward,
    pair_rotary,
    rms_norm,
    rms_norm_backward,
    rotary,
)
from hmc_kernels._reference.indexer import indexer, indexer_kl
from hmc_kernels._reference.mhc import mhc, mhc_backward
from hmc_kernels._reference.mla import mla, mla_backward
from hmc_kernels._reference.moe_ffn import moe_ffn, moe_ffn_backward
from hmc_kernels._reference.packed_matmul import (
    mxfp8_linear,
    mxfp8_linear_backward,
    mxfp8_matmul,
    mxfp8_outer,
    packed_linear,
)
from hmc_kernels._reference.quantize import dequantize, quantize
from hmc_kernels._reference.route import route, route_backward

__all__ = [
    "attention",
    "attention_backward",
    "cross_entropy",
    "dequantize",
    "indexer",
    "indexer_kl",
    "linear",
    "linear_backward",
    "mhc",
    "mhc_backward",
    "mla",
    "mla_backward",
    "moe_ffn",
    "moe_ffn_backward",
    "mxfp8_linear",
    "mxfp8_linear_backward",
    "mxfp8_matmul",
    "mxfp8_outer",
    "new_empty",
    "packed_linear",
    "pair_rotary",
    "quantize",
    "refusal",
    "rms_norm",
    "rms_norm_backward",
    "rotary",
    "route",
    "route_backward",
]

new_empty = torch.Tensor.new_empty


def refusal(device_type: str, dtype: torch.dtype) -> str | None:
    return None
