"""Integer weights with a scale for each output, as W8A8 and W4A8 checkpoints have them.

torch_npu takes signed bytes, so each call converts the codes that it needs, and nothing is kept.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import is_half, unless
from hmc_kernels._backends.ascend.products import multiply_groups
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._core.quantized import BLOCK, QuantizedWeight, Weight
from hmc_kernels._reference.quantize import int8_input


def is_integer(weight: Weight) -> TypeGuard[QuantizedWeight]:
    return isinstance(weight, QuantizedWeight) and weight.spec.is_integer


def unsupported_reason(npu: Npu, x: Tensor, weight: QuantizedWeight, axis: int, int8: bool) -> str | None:
    """Why x cannot be multiplied along this axis of the weight."""
    along_rows = (axis == -1) != weight.transposed
    return npu.lacks("npu_grouped_matmul", *["npu_dynamic_quant"] * int8) or unless(
        is_half(x),
        (weight.scale.shape[-1] == 1, "torch_npu's products take integers with one scale for each output"),
        (along_rows or weight.zero_point is None, "torch_npu's products take no zero points in backward"),
    )


def _in_integers(weight: Weight) -> bool:
    """Whether, as [outputs, inputs], it multiplies 8-bit activations on the matrix units."""
    if not is_integer(weight):
        return False
    return weight.takes_int8 and weight.zero_point is None and weight.scale.shape[-1] == 1


def rounded(x: Tensor, weight: Weight) -> Tensor:
    """What such a product makes of x: it has one scale for a whole token, as those checkpoints do."""
    return int8_input(x, weight, x.shape[-1] if _in_integers(weight) else BLOCK)


def _signed(codes: Tensor, per_byte: int) -> Tensor:
    """Each less the middle one."""
    if per_byte == 1:
        return (codes ^ 128).view(torch.int8).contiguous()
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2).view(torch.int8).sub_(8)


def multiply(npu: Npu, rows: Tensor, stack: QuantizedWeight, ends: Tensor) -> Tensor:
    """Each group of rows [R, K] times its own of stack [G, K, N]. The rows are not rounded."""
    codes, scale = _signed(stack.qdata, stack.spec.per_byte), stack.scale[..., 0]
    if stack.transposed:
        codes = codes.mT
    else:
        # The scales run along the sum, so they go into the rows: relative to the largest, or those underflow.
        largest = scale.float().abs().amax(1, keepdim=True).clamp_(min=2**-24).to(rows.dtype)
        group = torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)
        rows = torch.mul(rows, (scale.float() / largest)[group], out=torch.empty_like(rows))
        scale = largest.expand(-1, codes.shape[2])
    offset = rows.new_zeros(scale.shape)
    if stack.zero_point is not None:
        offset -= _signed(stack.zero_point, stack.spec.per_byte)[..., 0].to(rows.dtype)
    scaling: dict[str, Any] = {
        "antiquant_scale": [scale.to(rows.dtype).contiguous()],
        "antiquant_offset": [offset],
    }
    return multiply_groups(npu, rows.contiguous(), codes, ends, rows.dtype, **scaling)


def multiply_int8(npu: Npu, rows: Tensor, stack: QuantizedWeight, ends: Tensor) -> Tensor:
    """The `rounded` rows [R, K] times the transposes of stack [G, N, K]."""
    if not _in_integers(stack):
        return multiply(npu, rounded(rows, stack), stack.mT, ends)
    codes, by_token = npu.npu_dynamic_quant(rows.contiguous())
    # The operator ties the dtype of its scales to that of its result.
    scale = stack.scale[..., 0].to(torch.bfloat16 if rows.dtype == torch.bfloat16 else torch.float32)
    weight = _signed(stack.qdata, stack.spec.per_byte).mT
    scaling: dict[str, Any] = {"scale": [scale.contiguous()], "per_token_scale": [by_token]}
    return multiply_groups(npu, codes, weight, ends, rows.dtype, output_dtype=rows.dtype, **scaling)
