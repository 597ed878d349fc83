"""A linear layer that trains in MXFP8."""

from typing import Annotated, Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import QUANTIZABLE, check, check_rank, check_tensor
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.operator import KernelOperator, Needs, compute_dtype, require_saved
from hmc_kernels._core.quantized import COLUMNWISE, QuantizedWeight
from hmc_kernels._core.records import Parameter, Record, Stored, Tokens
from hmc_kernels._core.size_classes import RowClass
from hmc_kernels._core.strides import Allocator, as_rows
from hmc_kernels._ops.linear import LinearGradients
from hmc_kernels._reference.quantize import multiply_into, quantize_into, quantized


def mxfp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """x [..., K] times weight [N, K], plus bias [N], with each product's operands in E4M3 under ceil scales.

    Rounding is straight-through, and the bias and its gradient are not quantized. Backward keeps x in 8 bits,
    and only if the weight needs a gradient. It quantizes the weight again, since a kept copy would add half
    its size.
    """
    check_rank("weight", weight, "N, K", QUANTIZABLE)
    if check_tensor("x", x, QUANTIZABLE).ndim == 0:
        raise ValueError("x has shape [], but must be [..., K]")
    y = Mxfp8Linear(x=as_rows(x), weight=weight, bias=bias, dtype=compute_dtype(x, weight)).apply(backend).y
    return y.view(*x.shape[:-1], weight.shape[0])


class Mxfp8Projected(Record):
    y: Tokens[Tensor]
    x_by_column: QuantizedWeight | None = None


class Mxfp8LinearCall(KernelOperator[Out]):
    """Its first operand has a row for each token."""

    def sample_sizes(self) -> tuple[int, torch.Size]:
        return RowClass.of(len(self.like()), quantized=True).fewest(), vars(self)["weight"].shape

    def sample(self, out: Out, draw: Draw) -> tuple[Self, Out]:
        rows, _ = self.sample_sizes()
        return draw.record(self, rows, others=rows), draw.record(out, rows, others=rows)


class Mxfp8Linear(Mxfp8LinearCall[Mxfp8Projected]):
    name = "mxfp8_linear"

    x: Tokens[Tensor]  # [T, K]
    weight: Parameter[Tensor]
    bias: Parameter[Tensor | None] = None
    dtype: Annotated[torch.dtype | None, Stored(None)] = None  # of y

    def check(self) -> None:
        x, weight = self.x, self.weight
        check("weight", weight, "N, K", (weight.shape[0], x.shape[-1]), x)
        if self.bias is not None:
            check("bias", self.bias, "N", weight.shape[:1], x)
        if not weight.numel():
            raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")

    def outputs(self, empty: Allocator, needs: Needs) -> Mxfp8Projected:
        return Mxfp8Projected(
            y=empty(self.x, (self.x.shape[0], self.weight.shape[0]), self.dtype),
            x_by_column=empty.quantized(self.x, self.x.shape, COLUMNWISE) if "weight" in needs else None,
        )

    def reference(self, out: Mxfp8Projected) -> None:
        if out.x_by_column is not None:
            quantize_into(out.x_by_column, self.x)
        multiply_into(out.y, quantized(self.x), quantized(self.weight).mT, self.bias)

    def save_for_backward(self, out: Mxfp8Projected, needs: Needs) -> object:
        return self.weight, out.x_by_column

    def backward(
        self, out: Mxfp8Projected, grad: Mxfp8Projected, needs: Needs, backend: str
    ) -> LinearGradients:
        saved = require_saved(out.x_by_column, self.name) if "weight" in needs else None
        grads = LinearGradients()
        if "x" in needs or "weight" in needs:
            call = Mxfp8LinearBackward(
                grad_y=grad.y, x_by_column=saved, weight=self.weight, x_dtype=self.x.dtype
            )
            grads = call.apply(backend, needs)
        grads.grad_bias = grad.y.sum(0, dtype=torch.float32) if "bias" in needs else None
        return grads

    def flop(self, out: Mxfp8Projected) -> float:
        return 2 * self.x.numel() * len(self.weight)


class Mxfp8LinearBackward(Mxfp8LinearCall[LinearGradients]):
    name = "mxfp8_linear_backward"

    grad_y: Tokens[Tensor]
    x_by_column: QuantizedWeight | None  # for the weight's gradient
    weight: Parameter[Tensor]
    x_dtype: Annotated[torch.dtype | None, Stored(None)] = None

    def check(self) -> None:
        inputs = (self.weight if self.x_by_column is None else self.x_by_column).shape[1]
        check("weight", self.weight, "N, K", (self.grad_y.shape[1], inputs), self.grad_y, QUANTIZABLE)

    def outputs(self, empty: Allocator, needs: Needs) -> LinearGradients:
        shape = (self.grad_y.shape[0], self.weight.shape[1])
        return LinearGradients(
            grad_x=empty(self.grad_y, shape, self.x_dtype) if "x" in needs else None,
            grad_weight=empty(self.weight) if "weight" in needs else None,
        )

    def reference(self, out: LinearGradients) -> None:
        if out.grad_x is not None:
            multiply_into(out.grad_x, quantized(self.grad_y), quantized(self.weight.mT).mT)
        if out.grad_weight is not None and self.x_by_column is not None:
            multiply_into(out.grad_weight, quantized(self.grad_y.mT), self.x_by_column)

    def flop(self, out: LinearGradients) -> float:
        return 2 * len(self.grad_y) * self.weight.numel() * out.count_products()
