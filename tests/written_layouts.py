"""Writers of quantized matrices in other libraries' layouts, from their definitions.

Each takes a shape, and gives random tensors by the ends of their names, and the values that they mean.
"""

import numpy as np
import torch

from tests.quantized_oracle import E2M1, E4M3, spread


def words(values, bits):
    """Each row is one stream of bits, lowest first."""
    stream = (values.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(values), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, 1, bitorder="little")).view(np.int32))


def _draw(shape, block, size, dtype=torch.float32):
    """Scales, and their value at each place. 0 in a block is a whole axis."""
    block = [step or whole for step, whole in zip(block, shape, strict=True)]
    blocks = [-(-whole // step) for step, whole in zip(block, shape, strict=True)]
    scales = ((0.5 + torch.rand(blocks)) / size / shape[1] ** 0.5).to(dtype)
    return scales, lambda by_block: spread(by_block, shape, block)


def _integers(shape, bits, block, zero_points, dtype):
    codes = torch.randint(1 << bits, shape)
    scales, at = _draw(shape, block, 1 << bits - 1, dtype)
    zeros = torch.randint(1 << bits, scales.shape) if zero_points else torch.full(scales.shape, 1 << bits - 1)
    return codes, scales, zeros, (codes - at(zeros)) * at(scales)


def pack_quantized(shape, bits=4, group=32, zero_points=False):
    codes, scales, zeros, values = _integers(shape, bits, (1, group), zero_points, torch.bfloat16)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    return tensors | ({"weight_zero_point": words(zeros.T, bits).T} if zero_points else {}), values


def int8(shape, block=(1, 0), zero_points=False):
    codes, scales, zeros, values = _integers(shape, 8, block, zero_points, torch.float32)
    tensors = {"weight": (codes - 128).char(), "weight_scale": scales if any(block) else scales[0]}
    return tensors | ({"weight_zero_point": (zeros - 128).char()} if zero_points else {}), values


def gptq(shape, bits=4, group=32, less=1):
    codes, scales, zeros, values = _integers(shape, bits, (1, group), True, torch.float16)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words((zeros.T - less) % (1 << bits), bits)}
    return tensors | {
        "scales": scales.T,
        "g_idx": torch.arange(shape[1]).int() // (group or shape[1]),
    }, values


def awq(shape, group=32):
    codes, scales, zeros, values = _integers(shape, 4, (1, group), True, torch.float16)
    qweight, qzeros = (
        words(t.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for t in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def fp8(shape, block=(1, 0), axes=None, name="weight_scale"):
    codes, (scales, at) = (4 * torch.randn(shape)).to(E4M3), _draw(shape, block, 4)
    stored = {None: scales, 0: scales[0, 0], 1: scales[:, 0], 4: scales[:, None, :, None]}[axes]
    return {"weight": codes, name: stored}, codes.double() * at(scales)


def _fp4(shape):
    codes = torch.randint(16, shape)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes]


def mx(shape, bits=8, name="weight"):
    codes, values = _fp4(shape) if bits == 4 else ((fp8 := (4 * torch.randn(shape)).to(E4M3)), fp8.double())
    scales, at = _draw(shape, (1, 32), 4)
    powers = scales.log2().round()
    return {name: codes, "weight_scale": (powers + 127).byte()}, values * at(2**powers)


def nvfp4(shape, modelopt=True):
    (codes, values), (scales, at), factor = _fp4(shape), _draw(shape, (1, 16), 4), 1000 * (1 + torch.rand(()))
    scales = (scales * factor).to(E4M3)
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": 1 / factor, "input_scale": torch.rand(())}
    else:
        tensors = {
            "weight_packed": codes,
            "weight_global_scale": factor[None],
            "input_global_scale": torch.rand(1),
        }
    return tensors | {"weight_scale": scales}, values * at(scales) / factor


def w8a8_dynamic(shape, group=0):
    tensors, values = int8(shape, (1, group))
    return tensors | {"weight_offset": torch.zeros_like(tensors["weight_scale"])}, values


def w8a8(shape, in_64_bits=False, mix=False):
    (tensors, values), input_scale = w8a8_dynamic(shape), 0.5 + torch.rand(1)
    deq_scale = tensors["weight_scale"][:, 0] * input_scale
    static = {"deq_scale": deq_scale.view(torch.int32).long() if in_64_bits else deq_scale}
    static |= {
        "input_scale": input_scale,
        "input_offset": torch.ones(1),
        "quant_bias": torch.ones(shape[0]).int(),
    }
    return (tensors if mix else {"weight": tensors["weight"]}) | static, values


def w4a8(shape):
    codes, scales, _, values = _integers(shape, 4, (1, 0), False, torch.float32)
    nibbles = (codes - 8) % 16
    tensors = {"weight": (nibbles[::2] + 16 * nibbles[1::2]).byte().view(torch.int8), "weight_scale": scales}
    return tensors | {"weight_offset": 0 * scales, "scale_bias": torch.rand(shape[0], 1)}, values


def wfp8(shape):
    tensors, values = fp8(shape)
    return tensors | {"weight_offset": torch.zeros(shape[0], 1)}, values
