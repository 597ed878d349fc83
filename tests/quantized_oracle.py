"""The narrow formats in float64, written from their definitions and not from their bits."""

import torch
from torch.nn import functional

from hmc_kernels._core.quantized import QuantizedWeight

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def decode(codes, scales, block):
    if codes.dtype in (torch.uint8, torch.int8):
        pairs = codes.view(torch.uint8).long()
        values = torch.stack((E2M1[pairs % 16], E2M1[pairs // 16]), -1).flatten(-2)
    else:
        values = codes.double()
    if scales.element_size() == 1:
        byte = scales.view(torch.uint8).double()
        scales = torch.where(byte == 255, torch.nan, 2 ** (byte - 127))
    rows, columns = (torch.arange(size) // step for size, step in zip(values.shape[-2:], block, strict=True))
    return values * scales.double()[..., rows[:, None], columns]


def rounded(x, axis=-1):
    """To the nearest E4M3 value, under the least power of two that keeps a block of 32 from saturating."""
    moved = x.detach().double().movedim(axis, -1)
    if not moved.numel():
        return x.detach().double()
    blocks = functional.pad(moved, (0, -moved.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127)
    step = scale * 2 ** ((blocks / scale).abs().log2().floor().clamp(min=-6) - 3)
    return ((blocks / step).round() * step).flatten(-2)[..., : moved.shape[-1]].movedim(-1, axis)


#: The format, the codes' dtype, the scales' dtype and the block.
KINDS = {
    "mxfp8": ("e4m3_e8m0", E4M3, torch.uint8, (1, 32)),
    "e5m2": ("e5m2_e8m0", E5M2, torch.uint8, (1, 32)),
    "fp8": ("e4m3_float32", E4M3, torch.float32, (128, 128)),
    "fp8_e8m0": ("e4m3_e8m0", E4M3, torch.float8_e8m0fnu, (128, 128)),
    "fp4": ("e2m1_e8m0", torch.int8, torch.float8_e8m0fnu, (1, 32)),
    "columnwise": ("e4m3_e8m0", E4M3, torch.uint8, (32, 1)),
}


def draw_quantized(kind, *shape):
    """A weight whose neighbouring scales differ, and whose products are of about unit size."""
    name, element, scale_dtype, block = KINDS[kind]
    *batch, rows, columns = shape
    if kind == "fp4":
        codes, size = torch.randint(256, (*batch, rows, columns // 2), dtype=torch.uint8).view(element), 3
    else:
        codes, size = (torch.randn(shape) * 4).to(element), 4
    scales = (
        2 ** (4 * torch.rand(*batch, -(-rows // block[0]), -(-columns // block[1])) - 3) / size / columns**0.5
    )
    if scale_dtype != torch.float32:
        scales = (scales.log2().round() + 127).to(torch.uint8).view(scale_dtype)
    return QuantizedWeight(codes, scales, name, block)


def values_of(packed):
    values = decode(packed.qdata, packed.scale, packed.block)
    return values.mT if packed.transposed else values
