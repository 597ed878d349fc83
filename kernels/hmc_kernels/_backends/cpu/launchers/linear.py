"""Products with one matrix or with one for each group, and quantization."""

import math

import torch
from torch import Tensor

from hmc_kernels._backends.cpu.launch import Launch, describe, groups, matrix, sizes
from hmc_kernels._core.quantized import FORMATS, QuantizedWeight, Weight
from hmc_kernels._core.records import map_tensors
from hmc_kernels._core.strides import EMPTY, as_rows, as_stack
from hmc_kernels._ops.linear import (
    BatchedLinear,
    Linear,
    LinearBackward,
    LinearGradients,
    Projected,
    QuantizedLinear,
)
from hmc_kernels._ops.mxfp8_linear import Mxfp8Linear, Mxfp8LinearBackward, Mxfp8Projected
from hmc_kernels._ops.mxfp8_matmul import Mxfp8Matmul, Mxfp8Outer, Product, Sums
from hmc_kernels._ops.quantize import Dequantize, Quantize, Quantized, Values
from hmc_kernels._ops.scale_search import ScaleSearch, Searched


def _convert(entry: str, values: Tensor, ends: Tensor | None, **fields: object) -> Launch:
    shape = sizes("batch rows columns", math.prod(values.shape[:-2]), *values.shape[-2:])
    return Launch(entry, values=as_stack(values), groups=groups(ends), **shape, **fields)


@describe.register
def _quantize(call: Quantize, out: Quantized) -> Launch:
    fields: dict[str, object] = {"column_scale_rows": out.by_column and out.by_column.scale.shape[-2]}
    for name, target in (("row", out.by_row), ("column", out.by_column)):
        if target is not None:
            fields["coding"] = target.spec.element
            fields[f"{name}_codes"], fields[f"{name}_scales"] = target.qdata, target.scale
    return _convert("hmc_quantize", call.x, call.ends, ceil_scales=call.ceil, **fields)


@describe.register
def _dequantize(call: Dequantize, out: Values) -> Launch:
    codes, quantization = matrix(map_tensors(as_stack, call.weight), either_axis=False)
    return _convert("hmc_dequantize", out.out, call.ends, codes=codes, quantization=quantization)


@describe.register
def _scale_search(call: ScaleSearch, out: Searched) -> Launch:
    spec, shape = FORMATS[call.format], sizes("groups size candidates", *call.x.shape, len(call.factors))
    return Launch(
        "hmc_scale_search",
        out,
        x=call.x,
        factors=call.factors,
        coding=spec.element,
        scale_type=spec.scale,
        **shape,
    )


def _values(weight: QuantizedWeight, ends: Tensor | None = None) -> Tensor:
    """bfloat16 holds every MXFP8 value."""
    call = Dequantize(weight=weight, ends=ends, dtype=torch.bfloat16)
    _dequantize(call, out := call.outputs(EMPTY, ())).run()
    return out.out


def _forward(
    x: Tensor, weight: Weight, y: Tensor, rounded: bool = False, int8: bool = False, **fields: object
) -> Launch:
    fields["weight"], fields["quantization"] = matrix(weight, rounded, int8_activations=int8)
    shape = sizes("rows outputs inputs", math.prod(x.shape[:-1]), y.shape[-1], x.shape[-1])
    return Launch("hmc_linear_forward", x=as_rows(x), y=as_rows(y), **shape, **fields)


def _backward(
    grad_y: Tensor, weight: Tensor, out: LinearGradients, rounded: bool = False, **fields: object
) -> Launch:
    fields["weight"], fields["quantization"] = matrix(weight, rounded)
    shape = sizes("rows outputs inputs", math.prod(grad_y.shape[:-1]), *weight.shape)
    return Launch("hmc_linear_backward", map_tensors(as_rows, out), y=as_rows(grad_y), **shape, **fields)


@describe.register
def _linear(call: Linear, out: Projected) -> Launch:
    return _forward(call.x, call.weight, out.y, bias=call.bias)


@describe.register
def _quantized_linear(call: QuantizedLinear, out: Projected) -> Launch:
    return _forward(call.x, call.weight, out.y, int8=call.int8_activations, bias=call.bias)


@describe.register
def _batched_linear(call: BatchedLinear, out: Projected) -> Launch:
    count, rows, _ = call.x.shape
    return _forward(call.x, call.weight, out.y, groups=groups(torch.arange(rows, (count + 1) * rows, rows)))


@describe.register
def _linear_backward(call: LinearBackward, out: LinearGradients) -> Launch:
    x = {"dtype": call.x.dtype} if out.grad_weight is None else as_rows(call.x)
    return _backward(call.grad_y, call.weight, out, x=x)


@describe.register
def _mxfp8_matmul(call: Mxfp8Matmul, out: Product) -> Launch:
    return _forward(_values(call.left), call.right.mT, out.out, bias=call.bias, groups=groups(call.ends))


@describe.register
def _mxfp8_outer(call: Mxfp8Outer, out: Sums) -> Launch:
    shape = sizes("rows outputs inputs", call.left.shape[0], *out.out.shape[-2:])
    y, x = _values(call.left, call.ends), _values(call.right, call.ends)
    return Launch("hmc_linear_backward", y=y, x=x, grad_weight=out.out, groups=groups(call.ends), **shape)


@describe.register
def _mxfp8_linear(call: Mxfp8Linear, out: Mxfp8Projected) -> Launch:
    """The operands are rounded as they are read, so that nothing but what backward needs is allocated."""
    if out.x_by_column is not None:
        _quantize(Quantize(x=call.x), Quantized(by_column=out.x_by_column)).run()
    return _forward(call.x, call.weight, out.y, rounded=True, bias=call.bias)


@describe.register
def _mxfp8_linear_backward(call: Mxfp8LinearBackward, out: LinearGradients) -> Launch:
    # Rounding the values of x again leaves them as they are.
    x = call.x_by_column and _values(call.x_by_column)
    return _backward(call.grad_y, call.weight, out, rounded=True, x=x)
