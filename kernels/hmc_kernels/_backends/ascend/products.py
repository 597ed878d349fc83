"""torch_npu's quantizers and matrix products, on operands in its own layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import unless
from hmc_kernels._backends.ascend.runtime import HALF, Npu
from hmc_kernels._backends.ascend.scales import Operand
from hmc_kernels._core.decode import values
from hmc_kernels._core.quantized import BLOCK, MXFP8, ROWWISE, QuantizedWeight, count_blocks
from hmc_kernels._core.strides import is_transposed

E4M3 = torch.float8_e4m3fn
QUANTIZERS = ("npu_dynamic_mx_quant", "npu_dynamic_mx_quant_with_dual_axis")
LINEAR = (*QUANTIZERS, "npu_quant_matmul", "float8_e8m0fnu")
GROUPED = ("npu_grouped_dynamic_mx_quant", "npu_grouped_matmul")
MOST_GROUPS = 1024
Factor = Tensor | Operand


def fits(*sizes: int) -> tuple[bool, str]:
    return all(0 < size <= 65535 for size in sizes), "torch_npu's products take 1 to 65535 rows and columns"


def unquantizable(x: Tensor, *axes: int) -> str | None:
    long_enough = x.dtype in HALF or all(x.shape[axis] >= BLOCK for axis in axes)
    return unless(
        (long_enough, "torch_npu quantizes float32 only along 32 or more values"),
        (x.ndim <= 7, "torch_npu quantizes at most 7 axes"),
    )


def quantize(npu: Npu, x: Tensor, axis: int, element: torch.dtype = E4M3, ceil: bool = True) -> Operand:
    options = {"axis": axis, "dst_type": element, "scale_alg": int(ceil)}
    return Operand(*npu.npu_dynamic_mx_quant(x.contiguous(), **options))


def quantize_weight(npu: Npu, weight: Tensor) -> Operand:
    """[.., K, N] along K, without a copy."""
    return quantize(npu, weight.mT, -1).mT if is_transposed(weight) else quantize(npu, weight, -2)


def quantize_both(npu: Npu, x: Tensor, element: torch.dtype = E4M3, ceil: bool = True) -> list[Operand]:
    """Row-wise and column-wise, in one pass where the operator takes the dtype."""
    if x.dtype not in HALF:
        return [quantize(npu, x, axis, element, ceil) for axis in (-1, -2)]
    both = npu.npu_dynamic_mx_quant_with_dual_axis(x.contiguous(), dst_type=element, scale_alg=int(ceil))
    return [Operand(*both[:2]), Operand(*both[2:])]


def quantize_groups(
    npu: Npu, x: Tensor, ends: Tensor, element: torch.dtype = E4M3, ceil: bool = True
) -> Operand:
    options = {"dst_type": element, "blocksize": BLOCK, "scale_alg": int(ceil)}
    return Operand(*npu.npu_grouped_dynamic_mx_quant(x.contiguous(), ends.int(), **options))


def multiply(
    npu: Npu, left: Operand, right: Operand, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    return npu.npu_quant_matmul(
        left.qdata,
        right.qdata,
        right.scale,
        pertoken_scale=left.scale,
        bias=None if bias is None else bias.float().contiguous(),
        output_dtype=dtype,
        pertoken_scale_dtype=npu.float8_e8m0fnu,
        scale_dtype=npu.float8_e8m0fnu,
        group_sizes=[1, 1, BLOCK],
    )


def multiply_groups(
    npu: Npu, left: Factor, right: Factor, ends: Tensor, dtype: torch.dtype, axis: int = 0, **scaling: Any
) -> Tensor:
    """Each group of rows of left [R, K] times its own of right [G, K, N]. The int64 `ends` cover all rows.

    With an `axis` of 2, the groups split the contracted axis instead. `scaling` is for integer weights.
    """
    options = {"group_list": ends, "group_type": axis, "group_list_type": 0, "split_item": 2}
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return npu.npu_grouped_matmul([left], [right], **scaling, **options)[0]
    return npu.npu_grouped_matmul(
        [left.qdata],
        [right.qdata],
        bias=[],
        scale=[right.scale],
        per_token_scale=[left.scale],
        output_dtype=dtype,
        scale_dtype=npu.float8_e8m0fnu,
        per_token_scale_dtype=npu.float8_e8m0fnu,
        **options,
    )[0]


def outer_groups(npu: Npu, left: Factor, right: Factor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """[R, M] and [R, N] -> [G, M, N]. Nothing says that the operator writes an empty group's result."""
    idle = ends.diff(prepend=ends.new_zeros(1)) == 0
    return multiply_groups(npu, left.mT, right, ends, dtype, axis=2).masked_fill_(idle[:, None, None], 0)


def in_two_terms(npu: Npu, x: Tensor, product: Callable[[Operand], Tensor]) -> Tensor:
    """A product of bfloat16 x [R, K] with a quantized weight, which the matrix units take only beside MXFP8.

    Rounding x would change a quantized model's results. So each row goes in as two, its rounding and what
    that left over, which together hold about the 8 bits of bfloat16.
    """
    high = quantize(npu, x, -1)
    blocks = high.scale.flatten(-2)[:, : count_blocks(x.shape[1])]
    low = quantize(npu, x - values(QuantizedWeight(high.qdata, blocks, MXFP8, ROWWISE), x.dtype), -1)
    qdata = torch.stack((high.qdata.view(torch.uint8), low.qdata.view(torch.uint8)), dim=1).flatten(0, 1)
    scales = torch.stack((high.scale, low.scale), dim=1).flatten(0, 1)
    return product(Operand(qdata.view(E4M3), scales)).unflatten(0, (-1, 2)).sum(1)


def is_bfloat16(x: Tensor) -> tuple[bool, str]:
    return x.dtype == torch.bfloat16, f"torch_npu's MXFP8 product would round an input in {x.dtype}"
