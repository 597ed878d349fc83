"""Values to MXFP8, and products of such matrices. One matrix is dequantized at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.decode import NAN_SCALE, PIECE, encode, spans, split_groups, values
from hmc_kernels._core.quantized import BLOCK, COLUMNWISE, ROWWISE, QuantizedWeight, Weight, count_blocks
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._reference.common import without_autocast

_TOP_EXPONENT = {torch.float8_e4m3fn: 8, torch.float8_e5m2: 15}
_NAN_CODE = 0x7F


def _rowwise(x: Tensor, element: torch.dtype, ceil: bool) -> tuple[Tensor, Tensor]:
    """Codes and scales as bytes. The scale comes from the bits, because a float logarithm misrounds."""
    width, largest = x.shape[-1], torch.finfo(element).max
    blocks = functional.pad(x, (0, -width % BLOCK)).float().unflatten(-1, (-1, BLOCK))
    amax = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    # Both formats end at 1.75 times a power of two.
    exponent = (amax >> 23) + (amax & 0x7FFFFF > 0x600000) if ceil else amax >> 23
    scales, broken = (exponent - _TOP_EXPONENT[element]).clamp(min=0), amax >= 0x7F800000
    scaled = blocks * ((254 - scales) << 23).view(torch.float32)
    codes = encode(scaled.clamp_(-largest, largest), element).masked_fill_(broken, _NAN_CODE)
    return codes.flatten(-2)[..., :width], scales.masked_fill_(broken, NAN_SCALE)[..., 0].to(torch.uint8)


def quantize_into(
    out: QuantizedWeight, x: Tensor, ceil: bool = True, ends: Tensor | None = None
) -> QuantizedWeight:
    if ends is not None:
        for span, part in zip(spans(ends), split_groups(out, ends), strict=True):
            quantize_into(part, x[span], ceil)
    elif x.numel():
        x, qdata, scale = (t.mT if out.block == COLUMNWISE else t for t in (x, out.qdata, out.scale))
        step = max(1, PIECE // x[0].numel())
        for piece, codes, scales in zip(x.split(step), qdata.split(step), scale.split(step), strict=True):
            codes.view(torch.uint8)[:], scales[:] = _rowwise(piece, qdata.dtype, ceil)
    return out


def quantized(x: Tensor) -> QuantizedWeight:
    """Row-wise E4M3 under ceil scales, as training has it."""
    return quantize_into(EMPTY.quantized(x, x.shape, ROWWISE), x)


def rounded(x: Tensor, columnwise: bool = False) -> Tensor:
    return values(quantized(x.mT).mT if columnwise else quantized(x), x.dtype)


@without_autocast
def multiply_into(
    out: Tensor, left: QuantizedWeight, right: QuantizedWeight, bias: Tensor | None = None
) -> None:
    # bfloat16 holds the operands exactly, and torch sums it in float32. Only the one rounding must be out's.
    dtype = torch.bfloat16 if out.dtype == torch.bfloat16 and bias is None else torch.float32
    product = values(left, dtype) @ values(right, dtype)
    out.copy_(product if bias is None else product.add_(bias))


def int8_input(x: Tensor, weight: Weight, block: int = BLOCK) -> Tensor:
    """x, rounded to 8 bits under the largest magnitude of each block if the weight can multiply those."""
    if not (isinstance(weight, QuantizedWeight) and weight.takes_int8):
        return x
    width = x.shape[-1]
    blocks = functional.pad(x, (0, -width % block)).float().unflatten(-1, (count_blocks(width, block), block))
    amax = blocks.abs().amax(-1, keepdim=True).clamp_(min=2**-100)
    codes = (blocks * (torch.full_like(amax, 127) / amax)).round_()
    return codes.mul_(amax / 127).flatten(-2)[..., :width].to(x.dtype)
