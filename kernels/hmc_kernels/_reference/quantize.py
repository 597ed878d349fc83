"""Values to MXFP8, and packed codes back to values."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._packed import (
    BLOCK,
    COLUMNWISE,
    E8M0,
    ROWWISE,
    Packed,
    count_blocks,
    empty_mxfp8,
    grouped_scale_rows,
)
from hmc_kernels._reference.codes import decode, encode

_TOP_EXPONENT = {torch.float8_e4m3fn: 8, torch.float8_e5m2: 15}
_NAN_SCALE, _NAN_CODE = 255, 0x7F
_PIECE = 1 << 24  # values in float32 at one time


def spans(ends: Tensor) -> list[slice]:
    return [slice(*span) for span in itertools.pairwise([0, *ends.tolist()])]


def _along_rows(x: Tensor, element: torch.dtype, ceil: bool) -> tuple[Tensor, Tensor]:
    """Codes and scales as bytes. The scale comes from the bits, because a float logarithm misrounds."""
    width, largest = x.shape[-1], torch.finfo(element).max
    blocks = functional.pad(x, (0, -width % BLOCK)).float().unflatten(-1, (-1, BLOCK))
    amax = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    # Both formats end at 1.75 times a power of two.
    exponent = (amax >> 23) + (amax & 0x7FFFFF > 0x600000) if ceil else amax >> 23
    scales, broken = (exponent - _TOP_EXPONENT[element]).clamp(min=0), amax >= 0x7F800000
    scaled = blocks * ((254 - scales) << 23).view(torch.float32)
    codes = encode(scaled.clamp_(-largest, largest), element).masked_fill_(broken, _NAN_CODE)
    return codes.flatten(-2)[..., :width], scales.masked_fill_(broken, _NAN_SCALE)[..., 0].to(torch.uint8)


def _fill(packed: Packed, x: Tensor, ceil: bool) -> None:
    if not x.numel():
        return
    codes, scales = packed.codes, packed.scales
    if packed.block == COLUMNWISE:
        x, codes, scales = x.mT, codes.mT, scales.mT
    step = max(1, _PIECE // x[0].numel())
    for piece, to_codes, to_scales in zip(x.split(step), codes.split(step), scales.split(step), strict=True):
        to_codes.view(torch.uint8)[:], to_scales[:] = _along_rows(piece, codes.dtype, ceil)


def quantize(
    x: Tensor, ends: Tensor | None, ceil: bool, by_row: Packed | None, by_column: Packed | None
) -> None:
    """Fills either or both directions."""
    if by_row is not None:
        _fill(by_row, x, ceil)
    if by_column is None:
        return
    if ends is None:
        _fill(by_column, x, ceil)
        return
    for span, part in zip(spans(ends), split_groups(by_column, ends), strict=True):
        _fill(part, x[span], ceil)


def split_groups(packed: Packed, ends: Tensor) -> list[Packed]:
    parts = []
    for group, span in enumerate(spans(ends)):
        first = grouped_scale_rows(span.start, group)
        scales = packed.scales[first : first + count_blocks(span.stop - span.start)]
        parts.append(Packed(packed.codes[span], scales, COLUMNWISE))
    return parts


def _scale_values(scales: Tensor) -> Tensor:
    if scales.dtype not in E8M0:
        return scales.float()
    byte = scales.view(torch.uint8).int()
    # Byte 0 is a subnormal and byte 255 is NaN: both take the top fraction bit.
    return (byte << 23 | ((byte == 0) | (byte == _NAN_SCALE)).int() << 22).view(torch.float32)


def _decode(packed: Packed) -> Tensor:
    """In float32, as it is stored."""
    values, (height, width) = decode(packed.codes), packed.block
    rows, columns = values.shape[-2:]
    scales = _scale_values(packed.scales)
    if rows % height or columns % width:
        return values.mul_(
            scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
        )
    blocks = values.unflatten(-1, (columns // width, width)).unflatten(-3, (rows // height, height))
    blocks.mul_(scales[..., :, None, :, None])
    return values


def values(packed: Packed, dtype: torch.dtype) -> Tensor:
    decoded = _decode(packed).to(dtype)
    return decoded.mT if packed.transposed else decoded


def dequantize(packed: Packed, ends: Tensor | None, out: Tensor) -> None:
    if ends is not None:
        for span, part in zip(spans(ends), split_groups(packed, ends), strict=True):
            out[span] = _decode(part)
    elif out.ndim > 2 and out.numel() > _PIECE:
        for matrix in range(len(out)):
            dequantize(packed[matrix], None, out[matrix])
    else:
        out.copy_(_decode(packed))


def quantized(x: Tensor) -> Packed:
    """Row-wise E4M3 under ceil scales, as training has it."""
    codes, scales = empty_mxfp8(x, x.shape, ROWWISE)
    packed = Packed(codes, scales, ROWWISE)
    _fill(packed, x, ceil=True)
    return packed


def rounded(x: Tensor, columnwise: bool = False) -> Tensor:
    return values(quantized(x.mT).mT if columnwise else quantized(x), x.dtype)
