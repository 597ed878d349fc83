"""The reference's decoder and encoder. Where a device may have no 8-bit floats, they are only ever bytes."""

import functools
import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.quantized import (
    FORMATS,
    FP8,
    MXFP8,
    Format,
    QuantizedWeight,
    count_blocks,
    grouped_scale_rows,
)

NAN_SCALE = 255
PIECE = 1 << 24  # values in float32 at one time
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
#: The value of each code, for the elements that torch has no dtype for.
_NIBBLES = {"e2m1": (*E2M1, *(-value for value in E2M1)), "uint4": tuple(range(16))}


def _casts_fp8(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


@functools.cache
def _table(spec: Format, device: torch.device) -> Tensor:
    """The one or two values of each byte."""
    if spec.per_byte == 1:
        return torch.arange(256, device="cpu").byte().view(spec.qdata_dtypes[0]).float()[:, None].to(device)
    halves = torch.tensor(_NIBBLES[spec.element], dtype=torch.float32, device="cpu")
    return torch.stack((halves.repeat(16), halves.repeat_interleave(16)), dim=1).to(device)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Bytes below 16. An odd row is padded."""
    nibbles = functional.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def decode(qdata: Tensor, spec: Format) -> Tensor:
    """The codes' own values, in float32."""
    if spec.is_integer and (spec.per_byte == 1 or _casts_fp8(qdata)):  # an NPU may lack shifts of bytes
        return (qdata if spec.per_byte == 1 else unpack_nibbles(qdata)).float()
    if qdata.dtype in FP8 and _casts_fp8(qdata):
        return qdata.float()
    return functional.embedding(qdata.view(torch.uint8).int(), _table(spec, qdata.device)).flatten(-2)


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


def spans(ends: Tensor) -> list[slice]:
    return [slice(*span) for span in itertools.pairwise([0, *ends.tolist()])]


def split_groups(weight: QuantizedWeight, ends: Tensor) -> list[QuantizedWeight]:
    parts = []
    for group, span in enumerate(spans(ends)):
        first = grouped_scale_rows(span.start, group)
        scale = weight.scale[first : first + count_blocks(span.stop - span.start)]
        parts.append(replace(weight, qdata=weight.qdata[span], scale=scale))
    return parts


def e8m0_values(scale: Tensor) -> Tensor:
    byte = scale.view(torch.uint8).int()
    # Byte 0 is a subnormal and byte 255 is NaN: both take the top fraction bit.
    return (byte << 23 | ((byte == 0) | (byte == NAN_SCALE)).int() << 22).view(torch.float32)


def _scales(weight: QuantizedWeight) -> Tensor:
    if weight.global_scale is not None:
        scale = decode(weight.scale, FORMATS[MXFP8])
        return (
            scale / weight.global_scale
            if weight.spec.global_scale == "divides"
            else scale * weight.global_scale
        )
    return e8m0_values(weight.scale) if weight.spec.scale == "e8m0" else weight.scale.float()


def _scaled(weight: QuantizedWeight) -> Tensor:
    """In float32, as it is stored."""
    spec = weight.spec
    values, scales = decode(weight.qdata, spec), _scales(weight)
    rows, columns = values.shape[-2:]
    height, width = (max(1, min(sizes)) for sizes in zip(weight.block, (rows, columns), strict=True))
    is_ragged = rows % height or columns % width

    def spread(by_block: Tensor) -> Tensor:
        if is_ragged:
            return by_block.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
        return by_block[..., :, None, :, None]

    blocks = values
    if not is_ragged:
        blocks = values.unflatten(-1, (columns // width, width)).unflatten(-3, (rows // height, height))
    if weight.zero_point is not None:
        blocks.sub_(spread(decode(weight.zero_point, spec)[..., : scales.shape[-1]]))
    elif spec.is_integer:
        blocks.sub_(spec.middle)
    blocks.mul_(spread(scales))
    return values


def values(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    decoded = _scaled(weight).to(dtype)
    return decoded.mT if weight.transposed else decoded


def decode_into(out: Tensor, weight: QuantizedWeight, ends: Tensor | None = None) -> Tensor:
    """Its values as they are stored, a piece at a time."""
    if ends is not None:
        for span, part in zip(spans(ends), split_groups(weight, ends), strict=True):
            out[span] = _scaled(part)
    elif out.ndim > 2 and out.numel() > PIECE:
        for matrix in range(len(out)):
            decode_into(out[matrix], weight[matrix])
    else:
        out.copy_(_scaled(weight))
    return out
