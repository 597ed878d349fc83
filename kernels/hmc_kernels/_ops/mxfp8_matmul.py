"""Products of two MXFP8 tensors, plain and grouped."""

import math
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, select
from hmc_kernels._mxfp8_tensor import MXFP8Tensor
from hmc_kernels._ops.checks import (
    QUANTIZABLE,
    check,
    check_dtype,
    check_packed,
    check_same,
    check_type,
    checked_ends,
    group_ends,
)
from hmc_kernels._ops.operator import Operator
from hmc_kernels._options import require
from hmc_kernels._packed import COLUMNWISE, ROWWISE, Packed

#: Blocks must run along the contracted axis.
_DIRECTIONS = {
    "NN": ("rowwise", "columnwise"),
    "NT": ("rowwise", "rowwise"),
    "TN": ("columnwise", "columnwise"),
}


def mxfp8_matmul(
    left: MXFP8Tensor,
    right: MXFP8Tensor,
    layout: str = "NN",
    *,
    output_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """The product of the dequantized values, summed in float32 and rounded once, by default to left's dtype.

    "NN": left [..., M, K] row-wise, right [K, N] column-wise. "NT": right [N, K] row-wise.
    "TN": left [K, M] and right [K, N], both column-wise. The result is [..., M, N].
    """
    operands = _operands(left, right, layout, (2, 2) if layout == "TN" else (None, 2), grouped=False)
    return _product(*operands, layout, output_dtype or left.dtype, backend=backend)


def mxfp8_grouped_matmul(
    left: MXFP8Tensor,
    right: MXFP8Tensor,
    layout: str = "NN",
    *,
    group_list: Tensor,
    group_type: int = 0,
    group_list_type: int = 0,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """`mxfp8_matmul` for each of G groups of rows.

    Args:
        group_list: The groups' cumulative ends, or with `group_list_type` 1 their counts.
        group_type: 0 splits the rows of left [M, K] between the matrices of right, [G, K, N] for "NN" or
            [G, N, K] for "NT", and gives [M, N]. 2 splits the contracted axis of "TN": left [M, N] and right
            [M, K], both quantized with this `group_list`, give [G, N, K]. An empty group gives zeros.
        bias: [G, N], added in float32. Only for `group_type` 0.
    """
    require(
        group_type in (0, 2), f"group_type must be 0 (rows) or 2 (the contracted axis), not {group_type!r}"
    )
    contracted = group_type == 2
    if layout in _DIRECTIONS:
        require((layout == "TN") == contracted, f"layout {layout!r} needs group_type {2 - group_type}")
    require(bias is None or not contracted, "group_type 2 takes no bias")
    one, other = _operands(left, right, layout, (2, 2 if contracted else 3), contracted)
    ends = group_ends(group_list, group_list_type, one.codes)
    if not contracted:
        groups = ends.shape[0]
        require(
            right.shape[0] == groups,
            f"group_list has {groups} groups, but right has {right.shape[0]} matrices",
        )
        if bias is not None:
            check("bias", bias, "G, N", (groups, right.shape[1 if layout == "NT" else 2]), one.codes)
    made_with = [left.group_ends, right.group_ends] if contracted else []
    return _product(
        one,
        other,
        layout,
        output_dtype or left.dtype,
        bias=bias,
        ends=ends,
        made_with=made_with,
        backend=backend,
    )


def _operands(
    left: Any, right: Any, layout: str, ranks: tuple[int | None, int], grouped: bool
) -> tuple[Packed, Packed]:
    check_type("left", left, MXFP8Tensor)
    check_type("right", right, MXFP8Tensor)
    require(layout in _DIRECTIONS, f"unknown layout {layout!r}: use one of {tuple(_DIRECTIONS)}")
    packed = []
    for name, tensor, direction, rank in zip(
        ("left", "right"), (left, right), _DIRECTIONS[layout], ranks, strict=True
    ):
        packed.append(tensor._packed(name, direction))
        if rank not in (None, len(tensor.shape)):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs {rank} axes here")
        if direction == "columnwise" and (tensor.group_ends is not None) != grouped:
            raise ValueError(
                f"{name} has other groups: quantize it with {'this' if grouped else 'no'} group_list"
            )
    sizes = left.shape[-2 if layout == "TN" else -1], right.shape[-1 if layout == "NT" else -2]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"layout {layout!r} contracts {sizes[0]} values of left {list(left.shape)} "
            f"with {sizes[1]} of right {list(right.shape)}"
        )
    return packed[0], packed[1]


def _product(
    left: Packed,
    right: Packed,
    layout: str,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    ends: Tensor | None = None,
    made_with: list[Any] | None = None,
    backend: str,
) -> Tensor:
    """The operator, on operands whose shapes fit. `made_with` are the ends that they were quantized with."""
    check_backend(backend)
    check_dtype("output_dtype", dtype, QUANTIZABLE)
    tensors = (left.codes, left.scales, right.codes, right.scales, bias if bias is None else bias.detach())
    return _multiply(*tensors, ends, made_with or [], layout, dtype, backend)


def _result_shape(left: Tensor, right: Tensor, ends: Tensor | None, layout: str) -> torch.Size:
    if layout == "TN":
        return torch.Size((*(() if ends is None else ends.shape), left.shape[1], right.shape[1]))
    return torch.Size((*left.shape[:-1], right.shape[-2 if layout == "NT" else -1]))


def _run(
    left_codes: Tensor, left_scales: Tensor, right_codes: Tensor, right_scales: Tensor, *args: Any
) -> Tensor:
    bias, ends, made_with, layout, dtype, backend = args
    left = Packed(left_codes, left_scales, COLUMNWISE if layout == "TN" else ROWWISE)
    right = Packed(right_codes, right_scales, ROWWISE if layout == "NT" else COLUMNWISE)
    ends = checked_ends(ends, len(left_codes))
    for name, own in zip(("left", "right"), made_with, strict=False):
        assert ends is not None
        check_same(own, ends, f"{name} has other groups: quantize it with this group_list")
    for name, packed in (("left", left), ("right", right)):
        check_packed(name, packed, left_codes, ends if layout == "TN" else None)
    like = left_codes.new_empty(0, dtype=dtype)
    chosen = select(backend, like)
    out = chosen.new_empty(like, _result_shape(left_codes, right_codes, ends, layout))
    if layout == "TN":
        chosen.mxfp8_outer(left, right, ends, out)
    elif out.numel():
        rows = math.prod(out.shape[:-1])
        left.codes, left.scales = left_codes.flatten(0, -2), left_scales.flatten(0, -2)
        if not left_codes.shape[-1]:  # the kernels take no empty sum
            chosen = select("reference", like)
        chosen.mxfp8_matmul(left, right.mT if layout == "NT" else right, ends, bias, out.view(rows, -1))
    return out


def _fake(left: Tensor, _: Tensor, right: Tensor, *args: Any) -> Tensor:
    _, _, ends, _, layout, dtype, _ = args
    return left.new_empty(_result_shape(left, right, ends, layout), dtype=dtype)


_multiply = Operator(
    "mxfp8_matmul",
    "Tensor left, Tensor left_scales, Tensor right, Tensor right_scales, Tensor? bias, Tensor? ends, "
    "Tensor[] made_with, str layout, ScalarType dtype, str backend",
    None,
    "Tensor",
    _run,
    _fake,
)
