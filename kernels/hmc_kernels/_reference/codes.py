"""Narrow floats to and from float32. Where a device may have no 8-bit floats, they are only ever bytes."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._packed import FP4

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _casts_fp8(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


@functools.cache
def _table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The one or two values of each byte."""
    if dtype not in FP4:
        return torch.arange(256, device="cpu").byte().view(dtype).float()[:, None].to(device)
    halves = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
    return torch.stack((halves.repeat(16), halves.repeat_interleave(16)), dim=1).to(device)


def decode(codes: Tensor) -> Tensor:
    if codes.dtype not in FP4 and _casts_fp8(codes):
        return codes.float()
    return functional.embedding(codes.view(torch.uint8).int(), _table(codes.dtype, codes.device)).flatten(-2)


def encode(values: Tensor, element: torch.dtype) -> Tensor:
    """float32 `values` within the range of `element`, as bytes. Ties go to the even code."""
    if _casts_fp8(values):
        return values.to(element).view(torch.uint8)
    limits, size = torch.finfo(element), values.abs()
    dropped, lowest = 23 + int(math.log2(limits.eps)), 127 + int(math.log2(limits.tiny))
    bits = size.view(torch.int32) - ((lowest - 1) << 23)
    normal = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    subnormal = (size / (limits.tiny * limits.eps)).round().int()
    return (torch.where(size < limits.tiny, subnormal, normal) + 128 * values.signbit()).byte()
