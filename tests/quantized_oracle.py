"""The narrow formats in float64, written from their definitions and not from their bits."""

import torch
from torch.nn import functional

from hmc_kernels._core.quantized import QuantizedWeight

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def nibbles(packed):
    pairs = packed.view(torch.uint8).long()
    return torch.stack((pairs % 16, pairs // 16), -1).flatten(-2)


def spread(by_block, shape, block):
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    return by_block.double()[..., rows[:, None], columns]


def decode(codes, scales, block):
    values = E2M1[nibbles(codes)] if codes.dtype in (torch.uint8, torch.int8) else codes.double()
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        byte = scales.view(torch.uint8).double()
        scales = torch.where(byte == 255, torch.nan, 2 ** (byte - 127))
    return values * spread(scales, values.shape, block)


def in_int8(x, block=32):
    """In blocks, as multiples of the largest magnitude over 127. Gradients pass straight through."""
    blocks = functional.pad(x.detach(), (0, -x.shape[-1] % block)).unflatten(
        -1, (-(-x.shape[-1] // block), block)
    )
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    codes = (blocks.float() * (127 / amax).float()).round()  # a tie falls as in float32
    return x + ((codes * amax / 127).flatten(-2)[..., : x.shape[-1]] - x).detach()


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
    "fp8_by_row": ("e4m3_float32", E4M3, torch.float32, (1, 4096)),
}
#: Integers, and NVFP4. The ones called "zero" have zero points.
INTEGER_KINDS = {
    "int4": ("uint4_bfloat16", torch.uint8, torch.bfloat16, (1, 32)),
    "int4_zero": ("uint4_bfloat16", torch.uint8, torch.bfloat16, (1, 32)),
    "int4_zero_16": ("uint4_float32", torch.uint8, torch.float32, (1, 16)),
    "int4_zero_128": ("uint4_float16", torch.uint8, torch.float16, (1, 128)),
    "int4_by_row": ("uint4_float32", torch.uint8, torch.float32, (1, 4096)),
    "int8": ("uint8_bfloat16", torch.uint8, torch.bfloat16, (1, 32)),
    "int8_zero_48": ("uint8_float16", torch.uint8, torch.float16, (1, 48)),
    "int8_by_row": ("uint8_float32", torch.uint8, torch.float32, (1, 4096)),
    "nvfp4": ("e2m1_e4m3_divided", torch.uint8, E4M3, (1, 16)),
    "nvfp4_modelopt": ("e2m1_e4m3_multiplied", torch.uint8, E4M3, (1, 16)),
}


def draw_quantized(kind, *shape):
    """A weight whose neighbouring scales differ, and whose products are of about unit size."""
    name, element, scale_dtype, block = (KINDS | INTEGER_KINDS)[kind]
    *batch, rows, columns = shape
    per_byte = 2 if name.startswith(("e2m1", "uint4")) else 1
    if element.is_floating_point:
        codes, size = (torch.randn(shape) * 4).to(element), 4
    else:
        codes = torch.randint(256, (*batch, rows, columns // per_byte), dtype=torch.uint8).view(element)
        size = {"e2m1": 3, "uint4": 6, "uint8": 100}[name.partition("_")[0]]
    blocks = (*batch, -(-rows // block[0]), -(-columns // block[1]))
    scales, rest = 2 ** (4 * torch.rand(blocks) - 3) / size / columns**0.5, {}
    if "zero" in kind:
        rest["zero_point"] = torch.randint(256, (*blocks[:-1], -(-blocks[-1] // per_byte)), dtype=torch.uint8)
    if scale_dtype == E4M3:
        factor = 2000 * (1 + torch.rand(*batch, rows, 1))
        scales, rest["global_scale"] = scales * factor, factor if name.endswith("divided") else 1 / factor
    if name.endswith("e8m0"):
        scales = (scales.log2().round() + 127).to(torch.uint8).view(scale_dtype)
    return QuantizedWeight(codes, scales.to(scale_dtype), name, block, **rest)


def values_of(packed):
    if packed.format.startswith("uint"):
        unpack, middle = (nibbles, 8) if packed.format.startswith("uint4") else (torch.Tensor.long, 128)
        codes, block = unpack(packed.qdata), packed.block
        zero = middle if packed.zero_point is None else spread(unpack(packed.zero_point), codes.shape, block)
        values = (codes - zero) * spread(packed.scale, codes.shape, block)
    else:
        values = decode(packed.qdata, packed.scale, packed.block)
    if packed.global_scale is not None:
        values = values * packed.global_scale.double() ** (-1 if packed.format.endswith("divided") else 1)
    return values.mT if packed.transposed else values
