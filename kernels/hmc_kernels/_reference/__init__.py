"""The `reference` backend: plain torch on any device. It is the specification and the fallback."""

import torch

from hmc_kernels._reference.attention import attention, attention_backward
from hmc_kernels._reference.dense import linear, linear_backward, rms_norm, rms_norm_backward, rotary
from hmc_kernels._reference.moe_ffn import moe_ffn, moe_ffn_backward
from hmc_kernels._reference.route import route, route_backward

__all__ = [
    "attention",
    "attention_backward",
    "linear",
    "linear_backward",
    "moe_ffn",
    "moe_ffn_backward",
    "new_empty",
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
