"""Dense MXFP8 products on torch's block-scaled matmul, which Blackwell's tensor cores run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.matrices import describe
from hmc_kernels._core.quantized import BLOCK, MXFP8, QuantizedWeight


@triton.jit(do_not_specialize=["height", "width"])
def _swizzle(out, scales, height, width):
    """One tile of 128 rows by 4 scales becomes 32 lines of 16 bytes: line i has rows i, i + 32, and so on."""
    tile, across, byte = tl.program_id(0).to(tl.int64), (width + 3) // 4, tl.arange(0, 512)
    row, column = tile // across * 128 + byte // 16 + byte // 4 % 4 * 32, tile % across * 4 + byte % 4
    at = row * scales.row_stride + column * scales.column_stride
    tl.store(out + tile * 512 + byte, tl.load(scales.data + at, (row < height) & (column < width), 0))


def swizzled(scales: Tensor) -> Tensor:
    """Scales [rows, blocks] in the order that cuBLAS reads, padded with zeros to whole tiles."""
    tiles = triton.cdiv(len(scales), 128) * triton.cdiv(scales.shape[1], 4)
    out = scales.new_empty(512 * tiles, dtype=torch.uint8)
    launch.launch(_swizzle, (tiles,), out, describe(scales.view(torch.uint8)), *scales.shape)
    return out.view(torch.float8_e8m0fnu)


def is_offered(device: torch.device) -> bool:
    return launch.properties(device).capability // 10 == 10


def is_mxfp8(weight: QuantizedWeight, block: tuple[int, int]) -> bool:
    """With this block, in the matrix that it stands for."""
    own = weight.block[::-1] if weight.transposed else weight.block
    return own == block and weight.spec.per_byte == 1 and weight.spec.scale == "e8m0"


def takes(out: Tensor, left: QuantizedWeight, right: QuantizedWeight, bias: Tensor | None) -> bool:
    """Whether torch takes out = left [M, K] times right [K, N], plus bias."""
    if not is_offered(out.device) or not (out.numel() and left.shape[1]):
        return False
    return (
        left.format == right.format == MXFP8
        and left.shape[1] % BLOCK == 0
        and out.shape[1] % 16 == 0
        and out.is_contiguous()
        and (bias is None or bias.dtype == out.dtype != torch.float32)
    )


def _aligned(tensor: Tensor) -> Tensor:
    dense = tensor.stride() == (*tensor.shape[1:], 1) and tensor.data_ptr() % 16 == 0
    return tensor if dense else tensor.new_empty(tensor.shape).copy_(tensor)


def _by_row(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    if weight.transposed:
        return _aligned(weight.qdata.mT), swizzled(weight.scale.mT)
    return _aligned(weight.qdata), swizzled(weight.scale)


def multiply(out: Tensor, left: QuantizedWeight, right: QuantizedWeight, bias: Tensor | None) -> None:
    """Codes that do not lie along the contracted axis are copied so."""
    (one, one_scales), (other, other_scales) = _by_row(left), _by_row(right.mT)
    bias = bias if bias is None else _aligned(bias)
    try:
        torch._scaled_mm(one, other.T, one_scales, other_scales, bias, out_dtype=out.dtype, out=out)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise launch.LaunchError(f"torch's block-scaled matmul refused the call: {error}") from error
