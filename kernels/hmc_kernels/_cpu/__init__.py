"""The `cpu` backend: the C++ megakernels."""

import torch

from hmc_kernels._cpu import library
from hmc_kernels._cpu.abi import DTYPES
from hmc_kernels._cpu.attention import attention, attention_backward
from hmc_kernels._cpu.dense import (
    cross_entropy,
    linear,
    linear_backward,
    pair_rotary,
    rms_norm,
    rms_norm_backward,
    rotary,
)
from hmc_kernels._cpu.indexer import indexer, indexer_kl
from hmc_kernels._cpu.mhc import mhc, mhc_backward
from hmc_kernels._cpu.mla import mla, mla_backward
from hmc_kernels._cpu.moe_ffn import moe_ffn, moe_ffn_backward
from hmc_kernels._cpu.packed import (
    dequantize,
    mxfp8_linear,
    mxfp8_linear_backward,
    mxfp8_matmul,
    mxfp8_outer,
    packed_linear,
    quantize,
)
from hmc_kernels._cpu.pool import new_empty
from hmc_kernels._cpu.route import route, route_backward
from hmc_kernels._older_torch import cpu_capabilities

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
    "slower",
]

#: Up to this many rows, a product streams its weights without packing them: kFewRows in
#: csrc/core/code_stream.h.
FEW_ROWS = 4


def refusal(device_type: str, dtype: torch.dtype) -> str | None:
    if device_type != "cpu":
        return f"the tensors are on {device_type}"
    if dtype not in DTYPES:
        return f"the CPU kernels take bfloat16, float16 and float32, not {dtype}"
    return library.active().problem


def slower(dtype: torch.dtype, matmul: str) -> str | None:
    """Why torch's matmul would beat ours on this processor, if it would."""
    if library.active().name == "portable":
        return "torch's matmul is tuned for this processor, and the portable build's is not"
    capabilities = cpu_capabilities()
    unit = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype)
    if matmul != "few" and unit and capabilities.get(unit):
        return "torch's matmul drives this processor's AMX unit, and ours does not"
    native = {
        torch.bfloat16: library.active().name == "avx512_bf16",
        torch.float16: capabilities.get("avx512_fp16"),
    }
    if matmul == "dense" and native.get(dtype, True):
        return f"torch's dense matmul is as fast as ours in {dtype} on this processor"
    return None
