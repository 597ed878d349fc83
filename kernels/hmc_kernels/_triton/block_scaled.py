"""Dense MXFP8 products on torch's block-scaled matmul, which Blackwell's tensor cores run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._packed import BLOCK, E8M0, FP8, Packed
from hmc_kernels._triton import launch
from hmc_kernels._triton.matrices import describe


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


def is_mxfp8(packed: Packed, block: tuple[int, int]) -> bool:
    """With this block, in the matrix that it stands for."""
    own = packed.block[::-1] if packed.transposed else packed.block
    return own == block and packed.codes.dtype in FP8 and packed.scales.dtype in E8M0


def takes(out: Tensor, left: Packed, right: Packed, bias: Tensor | None) -> bool:
    """Whether torch takes out = left [M, K] times right [K, N], plus bias."""
    if not is_offered(out.device) or not (out.numel() and left.shape[1]):
        return False
    return (
        left.codes.dtype == right.codes.dtype == torch.float8_e4m3fn
        and left.shape[1] % BLOCK == 0
        and out.shape[1] % 16 == 0
        and out.is_contiguous()
        and (bias is None or bias.dtype == out.dtype != torch.float32)
    )


def _aligned(tensor: Tensor) -> Tensor:
    dense = tensor.stride() == (*tensor.shape[1:], 1) and tensor.data_ptr() % 16 == 0
    return tensor if dense else tensor.new_empty(tensor.shape).copy_(tensor)


def _by_row(packed: Packed) -> tuple[Tensor, Tensor]:
    codes, scales = (
        (packed.codes.mT, packed.scales.mT) if packed.transposed else (packed.codes, packed.scales)
    )
    return _aligned(codes), swizzled(scales)


def multiply(out: Tensor, left: Packed, right: Packed, bias: Tensor | None) -> None:
    """Codes that do not lie along the contracted axis are copied so."""
    (one, one_scales), (other, other_scales) = _by_row(left), _by_row(right.mT)
    bias = bias if bias is None else _aligned(bias)
    try:
        torch._scaled_mm(one, other.T, one_scales, other_scales, bias, out_dtype=out.dtype, out=out)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise launch.LaunchError(f"torch's block-scaled matmul refused the call: {error}") from error
