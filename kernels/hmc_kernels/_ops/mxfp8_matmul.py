"""Products of two MXFP8 tensors, plain and grouped."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import (
    QUANTIZABLE,
    check,
    check_dtype,
    check_quantized,
    check_same,
    check_type,
    checked_ends,
    group_ends,
)
from hmc_kernels._core.decode import spans, split_groups
from hmc_kernels._core.dispatch import run_kernel, select
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Kernel
from hmc_kernels._core.operator import Needs, Operator
from hmc_kernels._core.quantized import QuantizedWeight
from hmc_kernels._core.records import Grouped, NoGrad, Parameter, Record, Reduction, Tokens, map_tensors
from hmc_kernels._core.size_classes import GROUPS, RowClass, aligned_alike, sample_ends
from hmc_kernels._core.strides import Allocator, as_rows
from hmc_kernels._mxfp8_tensor import MXFP8Tensor
from hmc_kernels._options import require
from hmc_kernels._reference.quantize import multiply_into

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
    one, other = _operands(left, right, layout, (2, 2) if layout == "TN" else (None, 2), grouped=False)
    call = Mxfp8Product(left=one, right=other, layout=layout, dtype=output_dtype or left.dtype)
    return call.apply(backend).out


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
    ends = group_ends(group_list, group_list_type, one.qdata)
    if not contracted:
        groups = ends.shape[0]
        require(
            right.shape[0] == groups,
            f"group_list has {groups} groups, but right has {right.shape[0]} matrices",
        )
        if bias is not None:
            check("bias", bias, "G, N", (groups, right.shape[1 if layout == "NT" else 2]), one.qdata)
    call = Mxfp8Product(
        left=one, right=other, bias=bias, ends=ends, layout=layout, dtype=output_dtype or left.dtype
    )
    if contracted:
        call.left_ends, call.right_ends = left.group_ends, right.group_ends
    return call.apply(backend).out


def _operands(
    left: MXFP8Tensor, right: MXFP8Tensor, layout: str, ranks: tuple[int | None, int], grouped: bool
) -> tuple[QuantizedWeight, QuantizedWeight]:
    check_type("left", left, MXFP8Tensor)
    check_type("right", right, MXFP8Tensor)
    require(layout in _DIRECTIONS, f"unknown layout {layout!r}: use one of {tuple(_DIRECTIONS)}")
    found = []
    for name, tensor, direction, rank in zip(
        ("left", "right"), (left, right), _DIRECTIONS[layout], ranks, strict=True
    ):
        found.append(tensor._quantized(name, direction))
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
    return found[0], found[1]


class Product(Record):
    out: Tokens[Tensor]


class Sums(Record):
    out: Reduction[Tensor]


class Mxfp8Matmul(Kernel[Product]):
    """out [M, N] = left [M, K] times right [K, N], or each group of rows times its own of right [G, K, N]."""

    name = "mxfp8_matmul"
    both_passes = True

    left: Tokens[QuantizedWeight]
    right: Parameter[QuantizedWeight]
    ends: Tensor | None = None
    bias: Parameter[Tensor | None] = None

    def reference(self, out: Product) -> None:
        if self.ends is None:
            return multiply_into(out.out, self.left, self.right, self.bias)
        for group, span in enumerate(spans(self.ends)):
            if span.start < span.stop:
                bias = None if self.bias is None else self.bias[group]
                multiply_into(out.out[span], self.left[span], self.right[group], bias)

    def flop(self, out: Product) -> float:
        return 2 * out.out.numel() * self.left.shape[1]

    def sample_sizes(self) -> tuple[RowClass, tuple[int, ...]]:
        groups = None if self.ends is None else len(self.ends)
        return RowClass.of(self.left.shape[0], groups, quantized=True), self.right.shape[-2:]

    def sample(self, out: Product, draw: Draw) -> tuple[Self, Product]:
        groups = None if self.ends is None else GROUPS
        rows = self.sample_sizes()[0].fewest(groups)
        return draw.record(self, rows, groups, ends=sample_ends(self.ends, rows)), draw.record(out, rows)


class Mxfp8Outer(Kernel[Sums]):
    """out [M, N] = left [K, M] transposed times right [K, N], or out [G, M, N] over each group's rows."""

    name = "mxfp8_outer"
    both_passes = True

    left: Grouped[QuantizedWeight]
    right: Grouped[QuantizedWeight]
    ends: Tensor | None = None

    def reference(self, out: Sums) -> None:
        if self.ends is None:
            return multiply_into(out.out, self.left.mT, self.right)
        parts = split_groups(self.left, self.ends), split_groups(self.right, self.ends)
        for target, left, right in zip(out.out, *parts, strict=True):
            multiply_into(target, left.mT, right)

    def flop(self, out: Sums) -> float:
        return 2 * math.prod(self.left.shape) * self.right.shape[1]

    def sample_sizes(self) -> tuple[int, int, int]:
        return aligned_alike(self.left.shape[0], 32), self.left.shape[1], self.right.shape[1]

    def sample(self, out: Sums, draw: Draw) -> tuple[Self, Sums]:
        rows, height, width = self.sample_sizes()
        ends = sample_ends(self.ends, rows)
        left = draw.like(self.left, rows, height, ends=ends)
        right = draw.like(self.right, rows, width, ends=ends)
        out = draw.record(out, experts=None if ends is None else GROUPS)
        return replace(self, left=left, right=right, ends=ends), out


class Mxfp8Product(Operator[Product]):
    """Either kernel, on operands whose shapes fit."""

    name = "mxfp8_matmul"

    left: QuantizedWeight
    right: QuantizedWeight
    bias: NoGrad[Tensor | None] = None
    ends: Tensor | None = None
    #: Those with which the operands were quantized.
    left_ends: Tensor | None = None
    right_ends: Tensor | None = None
    layout: str
    dtype: torch.dtype

    def check(self) -> None:
        check_dtype("output_dtype", self.dtype, QUANTIZABLE)

    def like(self) -> Tensor:
        return self.left.qdata.new_empty(0, dtype=self.dtype)

    def outputs(self, empty: Allocator, needs: Needs) -> Product:
        left, right = self.left.shape, self.right.shape
        if self.layout == "TN":
            shape = (*(() if self.ends is None else self.ends.shape), left[1], right[1])
        else:
            shape = (*left[:-1], right[-2 if self.layout == "NT" else -1])
        return Product(out=empty(self.left.qdata, shape, self.dtype))

    def run(self, out: Product, backend: str) -> None:
        ends, backend = checked_ends(self.ends, self.left.shape[0]), select(backend, out.out)
        for name, operand, own in (
            ("left", self.left, self.left_ends),
            ("right", self.right, self.right_ends),
        ):
            if own is not None and ends is not None:
                check_same(own, ends, f"{name} has other groups: quantize it with this group_list")
            check_quantized(name, operand, self.left.qdata, ends if self.layout == "TN" else None)
        if self.layout == "TN":
            run_kernel(Mxfp8Outer(left=self.left, right=self.right, ends=ends), Sums(out=out.out), backend)
        elif out.out.numel():
            right = self.right.mT if self.layout == "NT" else self.right
            call = Mxfp8Matmul(left=map_tensors(as_rows, self.left), right=right, ends=ends, bias=self.bias)
            # The kernels take no empty sum.
            run_kernel(call, map_tensors(as_rows, out), backend if self.left.shape[-1] else "reference")
