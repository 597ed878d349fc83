"""Values to MXFP8, and codes to values."""

from dataclasses import replace
from typing import Annotated, Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import check_quantized, checked_ends
from hmc_kernels._core.decode import decode_into
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.quantized import COLUMNWISE, FP8, MXFP8, ROWWISE, QuantizedWeight
from hmc_kernels._core.records import Grouped, NoGrad, Record, Stored, Tokens
from hmc_kernels._core.size_classes import aligned_alike, sample_ends
from hmc_kernels._core.strides import Allocator, is_transposed
from hmc_kernels._reference.quantize import quantize_into


def quantize(x: Tensor, *, backend: str = "auto") -> QuantizedWeight:
    """Row-wise MXFP8 under ceil scales."""
    by_row = Quantize(x=x).apply(backend).by_row
    assert by_row is not None
    return by_row


def dequantize(
    weight: QuantizedWeight, dtype: torch.dtype, *, ends: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Each code, less any zero point, times its scale in float32, rounded to `dtype`."""
    if ends is None and weight.qdata.dtype in FP8 and is_transposed(weight.qdata):
        weight = weight.flipped()  # codes that lie column by column are decoded as they lie
    stored = weight.mT if weight.transposed else weight
    values = Dequantize(weight=stored, ends=ends, dtype=dtype).apply(backend).out
    return values.mT if weight.transposed else values


def _sample_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A quantizer's binary depends only on what divides its sizes."""
    return aligned_alike(shape[-2], 32), aligned_alike(shape[-1])


class Quantized(Record):
    by_row: Tokens[QuantizedWeight | None] = None
    by_column: Grouped[QuantizedWeight | None] = None


class Quantize(KernelOperator[Quantized]):
    """`ends` are those of a matrix's groups of rows. Kernels learn the directions and format from `out`."""

    name = "quantize"
    both_passes = True

    x: Tokens[NoGrad[Tensor]]  # [..., M, K]
    ends: Tensor | None = None
    ceil: bool = True
    rowwise: Annotated[bool, Stored(None)] = True
    columnwise: Annotated[bool, Stored(None)] = False
    format: Annotated[str, Stored(None)] = MXFP8

    def outputs(self, empty: Allocator, needs: Needs) -> Quantized:
        x, groups = self.x, None if self.ends is None else self.ends.shape[0]
        by_row = empty.quantized(x, x.shape, ROWWISE, self.format) if self.rowwise else None
        by_column = empty.quantized(x, x.shape, COLUMNWISE, self.format, groups) if self.columnwise else None
        return Quantized(by_row=by_row, by_column=by_column)

    def run(self, out: Quantized, backend: str) -> None:
        if self.ends is not None and out.by_column is not None:
            out.by_column.scale.zero_()  # the rows between the groups' scales
        KernelOperator.run(replace(self, ends=checked_ends(self.ends, self.x.shape[-2])), out, backend)

    def reference(self, out: Quantized) -> None:
        if out.by_row is not None:
            quantize_into(out.by_row, self.x, self.ceil)
        if out.by_column is not None:
            quantize_into(out.by_column, self.x, self.ceil, self.ends)

    def tolerance(self) -> float:
        return 0.0

    def sample_sizes(self) -> tuple[int, int]:
        return _sample_shape(self.x.shape)

    def sample(self, out: Quantized, draw: Draw) -> tuple[Self, Quantized]:
        shape = self.sample_sizes()
        ends = sample_ends(self.ends, shape[0])
        out = Quantized(
            by_row=draw.like(out.by_row, *shape), by_column=draw.like(out.by_column, *shape, ends=ends)
        )
        return replace(self, x=draw.like(self.x, *shape), ends=ends), out


class Values(Record):
    out: Tensor


class Dequantize(KernelOperator[Values]):
    name = "dequantize"
    both_passes = True

    weight: Annotated[Grouped[QuantizedWeight], Stored("packed")]
    ends: Tensor | None = None
    dtype: Annotated[torch.dtype, Stored(None)] = torch.float32

    def check(self) -> None:
        check_quantized("the tensor", self.weight, self.weight.qdata, self.ends)

    def like(self) -> Tensor:
        return self.weight.qdata.new_empty(0, dtype=self.dtype)

    def outputs(self, empty: Allocator, needs: Needs) -> Values:
        return Values(out=empty(self.weight.qdata, self.weight.stored_shape, self.dtype))

    def run(self, out: Values, backend: str) -> None:
        KernelOperator.run(replace(self, ends=checked_ends(self.ends, out.out.shape[-2])), out, backend)

    def reference(self, out: Values) -> None:
        decode_into(out.out, self.weight, self.ends)

    def tolerance(self) -> float:
        return 0.0

    def sample_sizes(self) -> tuple[int, int]:
        return _sample_shape(self.weight.shape)

    def sample(self, out: Values, draw: Draw) -> tuple[Self, Values]:
        shape = self.sample_sizes()
        ends = sample_ends(self.ends, shape[0])
        call = replace(self, weight=draw.like(self.weight, *shape, ends=ends), ends=ends)
        return call, Values(out=draw.like(out.out, *shape))
