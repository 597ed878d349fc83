"""The three MXFP8 quantisers.

Assumed, because Huawei does not say: `scale_alg=0` saturates, a block with the scale byte 0 follows the
usual formula, and a block that holds NaN or infinity gets the codes 0x7F.
"""

import torch
import torch.nn.functional as F

from .common import FLOATS, HALF, check, garbage, one_of, require, spans
from .dispatch import emulates

QUANTIZERS = ("npu_dynamic_mx_quant", "npu_dynamic_mx_quant_with_dual_axis", "npu_grouped_dynamic_mx_quant")
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_ELEMENTS = {24: FP8[0], 292: FP8[0], 23: FP8[1], 291: FP8[1]}
_LARGEST_EXPONENT = {FP8[0]: 8, FP8[1]: 15}


def _element(dst_type, round_mode, scale_alg, dst_type_max):
    require(dst_type in _ELEMENTS, f"dst_type must be an FP8 type, not {dst_type} (296 is packed FP4)")
    one_of("round_mode", round_mode, "rint")
    one_of("scale_alg", scale_alg, 0, 1)
    one_of("dst_type_max", dst_type_max, 0.0, None)
    return _ELEMENTS[dst_type]


def _quantize(values, axis, element, scale_alg):
    """Returns the codes, and the scales with `axis` counting pairs of blocks and the pair last."""
    axis %= values.dim()
    size = values.shape[axis]
    blocks = F.pad(values.movedim(axis, -1).double(), (0, -size % 64)).unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1)
    mantissa, exponent = torch.frexp(largest)  # the mantissa is in [0.5, 1); both formats end at 0.875
    exponent = exponent - 1 - _LARGEST_EXPONENT[element] + ((mantissa > 0.875) & (scale_alg == 1))
    scales = (exponent + 127).clamp(0, 254).where(largest != 0, 0).where(largest.isfinite(), 255)
    limit = torch.finfo(element).max
    scaled = (blocks * torch.exp2(127.0 - scales.double())[..., None]).clamp(-limit, limit)
    codes = scaled.float().to(element).view(torch.uint8).masked_fill((scales == 255)[..., None], 0x7F)
    codes = codes.flatten(-2)[..., :size].movedim(-1, axis).contiguous().view(element)
    return codes, scales.to(torch.uint8).unflatten(-1, (-1, 2)).movedim(-2, axis)


def dequantize(codes, scales, axis):
    """The float64 values of codes whose blocks run along `axis`."""
    axis %= codes.dim()
    size = codes.shape[axis]
    scales = scales.movedim(axis, -2).flatten(-2)
    require(not scales[..., -(-size // 32) :].any(), "an odd count of scales must be padded with a 0 byte")
    factors = torch.exp2(scales.double() - 127).where(scales != 255, torch.nan)
    return codes.double() * factors.repeat_interleave(32, -1)[..., :size].movedim(-1, axis)


def scale_rows(group, start, end):
    """Where a group's pairs lie in grouped scales."""
    first = start // 64 + group
    return slice(first, first + -(-(end - start) // 64))


@emulates("A5")
def npu_dynamic_mx_quant(
    input, axis, round_mode, dst_type, block_size, scale_alg, dst_type_max, max_low_bound
):
    check("input", input, FLOATS)
    require(1 <= input.dim() <= 7, "input must have 1 to 7 dimensions")
    require(-input.dim() <= axis < input.dim(), f"axis {axis} is out of range")
    require(input.dtype in HALF or input.shape[axis] >= 32, "float32 needs 32 or more values on the axis")
    one_of("block_size", block_size, 32)
    one_of("max_low_bound", max_low_bound, 0.0)
    return _quantize(input, axis, _element(dst_type, round_mode, scale_alg, dst_type_max), scale_alg)


@emulates("A5")
def npu_dynamic_mx_quant_with_dual_axis(input, round_mode, dst_type, scale_alg, dst_type_max):
    check("input", input, HALF)
    require(2 <= input.dim() <= 7, "input must have 2 to 7 dimensions")
    element = _element(dst_type, round_mode, scale_alg, dst_type_max)
    return *_quantize(input, -1, element, scale_alg), *_quantize(input, -2, element, scale_alg)


# None is the documented scale_alg for older CANN, but the meta kernel refuses it.
@emulates("A5", for_meta=lambda scale_alg, **_: {"scale_alg": scale_alg or 0})
def npu_grouped_dynamic_mx_quant(x, group_index, round_mode, dst_type, blocksize, scale_alg, dst_type_max):
    check("x", x, HALF, (None, None))
    check("group_index", group_index, torch.int32, (None,))
    one_of("blocksize", blocksize, 32)
    require(scale_alg is not None or dst_type_max is None, "scale_alg=None needs dst_type_max=None")
    scale_alg = scale_alg or 0
    element = _element(dst_type, round_mode, scale_alg, dst_type_max)
    codes = torch.empty(x.shape, dtype=element)
    scales = garbage((len(x) // 64 + len(group_index), x.shape[1], 2), torch.uint8)
    for group, (start, end) in enumerate(spans("group_index", group_index.tolist(), len(x))):
        if end > start:
            rows = scale_rows(group, start, end)
            codes[start:end], scales[rows] = _quantize(x[start:end], 0, element, scale_alg)
    return codes, scales
