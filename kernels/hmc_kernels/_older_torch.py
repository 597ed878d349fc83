"""Tells older releases of torch apart, and reaches what they have only under another name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._versions import release


def is_before(version: str) -> bool:
    return release(torch.__version__) < release(version)


def cpu_capabilities() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):  # from 2.11
        return torch.cpu.get_capabilities()
    amx = torch.cpu._is_amx_tile_supported()  # every processor with AMX has its BF16, and AVX-512 FP16
    return {"amx_bf16": amx, "avx512_fp16": amx, "amx_fp16": torch.cpu._is_amx_fp16_supported()}


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return getattr(functional, "grouped_mm", torch._grouped_mm)(left, right, offs=ends)  # public from 2.10
