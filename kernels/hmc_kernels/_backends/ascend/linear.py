"""A linear layer on a frozen weight in MXFP8, or in integers."""

from dataclasses import replace

import torch

from hmc_kernels._backends.ascend import integers, products
from hmc_kernels._backends.ascend.common import NpuKernel, not_empty, unless
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._backends.ascend.scales import operand, unsupported_operand
from hmc_kernels._core.records import map_tensors
from hmc_kernels._core.strides import as_rows
from hmc_kernels._ops.linear import Projected, QuantizedLinear


def _unsupported_reason(npu: Npu, call: QuantizedLinear, out: Projected) -> str | None:
    x, weight = call.x, call.weight
    if integers.is_integer(weight):
        reason = integers.unsupported_reason(npu, x, weight, -1, call.int8_activations)
    else:
        reason = (
            npu.lacks(*products.LINEAR) or unsupported_operand(weight, -1) or unless(products.is_bfloat16(x))
        )
    return reason or unless(not_empty(x), products.fits(*weight.shape))


def _linear(npu: Npu, call: QuantizedLinear, out: Projected) -> None:
    x = as_rows(call.x)
    if integers.is_integer(call.weight):
        stack, ends = (
            map_tensors(lambda part: part[None], call.weight),
            x.new_full((1,), len(x), dtype=torch.int64),
        )
        y = (
            integers.multiply_int8(npu, x, stack, ends)
            if call.int8_activations
            else integers.multiply(npu, x, stack.mT, ends)
        )
    else:
        weight = operand(call.weight.mT, -2, keep_strides=True)
        y = products.in_two_terms(npu, x, lambda rows: products.multiply(npu, rows, weight, x.dtype))
    as_rows(out.y).copy_(y if call.bias is None else y.add_(call.bias))


def _reference(call: QuantizedLinear, out: Projected) -> None:
    x = integers.rounded(call.x, call.weight) if call.int8_activations else call.x
    replace(call, x=x, int8_activations=False).reference(out)


KERNELS = (NpuKernel(QuantizedLinear, (), _linear, _unsupported_reason, {"reference": _reference}),)
