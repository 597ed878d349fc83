"""A linear layer on a quantized weight, and on a plain one for the cases in which torch's is slow.

In decoding, a few rows meet a whole weight and reading it takes all the time. A processor may have no
instructions for a 16-bit dtype. And where the results are large, torch's lie in fresh pages, whose faults
can take a third as long as the product.
"""

from collections.abc import Collection
from typing import Annotated, Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import FLOATS, check, check_dtype, check_quantized
from hmc_kernels._core.decode import values
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Matmul
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.records import Parameter, Record, Reduction, Stored, Tokens
from hmc_kernels._core.size_classes import MANY_ROWS, RowClass, aligned_alike
from hmc_kernels._core.strides import Allocator, as_rows
from hmc_kernels._reference.quantize import int8_input

_MOST_STREAMED_ROWS = 32
_LARGE_WEIGHT, _LEAST_ROWS_FOR_LARGE = 2 << 20, 2048


def has_few_rows(x: Tensor) -> bool:
    return x.numel() <= _MOST_STREAMED_ROWS * x.shape[-1]


def linear_size(x: Tensor, weight: Tensor) -> Matmul:
    if has_few_rows(x):
        return "few"
    is_large = x.dtype == torch.bfloat16 and weight.numel() >= _LARGE_WEIGHT
    return "many" if is_large and x.numel() >= _LEAST_ROWS_FOR_LARGE * x.shape[-1] else "dense"


def _check_plain(x: Tensor, weight: Tensor) -> None:
    dtypes = (x.dtype, torch.bfloat16, torch.float16) if x.dtype == torch.float32 else (x.dtype,)
    check("weight", weight, "outputs, inputs", (weight.shape[0], x.shape[-1]), x, dtypes)
    if not weight.numel():
        raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    if bias is None:
        torch.mm(as_rows(x), weight.T, out=as_rows(y))
    else:
        torch.addmm(bias.to(x.dtype), as_rows(x), weight.T, out=as_rows(y))


class Projected(Record):
    y: Tokens[Tensor]


class LinearGradients(Record):
    grad_x: Tokens[Tensor | None] = None
    grad_weight: Reduction[Tensor | None] = None
    grad_bias: Annotated[Tensor | None, Stored(None)] = None  # a plain sum, which no kernel makes

    def count_products(self) -> int:
        return (self.grad_x is not None) + (self.grad_weight is not None)


class Linear(KernelOperator[Projected]):
    """x [..., inputs] times weight [outputs, inputs], plus bias. A float32 x widens a 16-bit weight."""

    name = "linear"

    x: Tokens[Tensor]
    weight: Parameter[Tensor]
    bias: Parameter[Tensor | None] = None

    def check(self) -> None:
        _check_plain(self.x, self.weight)
        if self.bias is not None:
            check("bias", self.bias, "outputs", self.weight.shape[:1], self.x, (self.x.dtype,))

    def matmul(self) -> Matmul:
        return linear_size(self.x, self.weight)

    def outputs(self, empty: Allocator, needs: Needs) -> Projected:
        return Projected(y=empty(self.x, (*self.x.shape[:-1], self.weight.shape[0])))

    def reference(self, out: Projected) -> None:
        _project(self.x, self.weight.to(self.x.dtype), self.bias, out.y)

    def save_for_backward(self, out: Projected, needs: Needs) -> object:
        return self.weight, self.x if "weight" in needs else None

    def backward(self, out: Projected, grad: Projected, needs: Needs, backend: str) -> LinearGradients:
        grads = LinearGradients()
        if "x" in needs or "weight" in needs:
            grads = LinearBackward(x=self.x, weight=self.weight, grad_y=grad.y).apply(backend, needs)
        grads.grad_bias = as_rows(grad.y).sum(0) if "bias" in needs else None
        return grads

    def flop(self, out: Projected) -> float:
        return 2 * self.x.numel() * self.weight.shape[0]


class LinearBackward(KernelOperator[LinearGradients]):
    """Only the weight's gradient needs the values of x."""

    name = "linear_backward"

    x: Tokens[Tensor]
    weight: Parameter[Tensor]
    grad_y: Tokens[Tensor]

    def check(self) -> None:
        x = self.x
        _check_plain(x, self.weight)
        shape = (*x.shape[:-1], self.weight.shape[0])
        check("the gradient", self.grad_y, ", ".join("." * x.ndim), shape, x, (x.dtype,))

    def matmul(self) -> Matmul:
        return linear_size(self.x, self.weight)

    def outputs(self, empty: Allocator, needs: Needs) -> LinearGradients:
        return LinearGradients(
            grad_x=empty(self.x) if "x" in needs else None,
            grad_weight=empty(self.weight) if "weight" in needs else None,
        )

    def reference(self, out: LinearGradients) -> None:
        if out.grad_x is not None:
            _project(self.grad_y, self.weight.to(self.grad_y.dtype).T, None, out.grad_x)
        if out.grad_weight is not None:
            out.grad_weight.copy_(as_rows(self.grad_y).T @ as_rows(self.x))

    def unused(self, stored: str, outputs: Collection[str]) -> object:
        return ... if stored == "x" and "grad_weight" not in outputs else None

    def flop(self, out: LinearGradients) -> float:
        return 2 * self.x.numel() * len(self.weight) * out.count_products()


class QuantizedLinear(KernelOperator[Projected]):
    """`Linear` on a frozen weight. `int8_activations` rounds x for the product, straight-through."""

    name = "packed_linear"
    both_passes = True

    x: Tokens[Tensor]
    weight: Parameter[QuantizedWeight]
    bias: Parameter[Tensor | None] = None
    int8_activations: bool = False

    def check(self) -> None:
        check_quantized("weight", self.weight, self.x)
        x, shape = self.x, self.weight.shape
        if len(shape) != 2 or x.shape[-1:] != shape[1:] or 0 in shape:
            raise ValueError(
                f"an input of shape {list(x.shape)} does not fit a weight of shape {list(shape)}"
            )
        check_dtype("the input", x.dtype, FLOATS)
        if self.bias is not None:
            check("bias", self.bias, "outputs", shape[:1], x)

    def outputs(self, empty: Allocator, needs: Needs) -> Projected:
        return Projected(y=empty(self.x, (*self.x.shape[:-1], self.weight.shape[0])))

    def reference(self, out: Projected) -> None:
        x = int8_input(self.x, self.weight) if self.int8_activations else self.x
        _project(x, values(self.weight, self.x.dtype), self.bias, out.y)

    def save_for_backward(self, out: Projected, needs: Needs) -> object:
        return self.weight

    def backward(self, out: Projected, grad: Projected, needs: Needs, backend: str) -> LinearGradients:
        grad_x = QuantizedLinear(x=grad.y, weight=self.weight.mT).apply(backend).y if "x" in needs else None
        return LinearGradients(grad_x=grad_x, grad_bias=as_rows(grad.y).sum(0) if "bias" in needs else None)

    def flop(self, out: Projected) -> float:
        return 2 * self.x.numel() * self.weight.shape[0]

    def sample_sizes(self) -> tuple[int, ...]:
        """For many rows the weight is only dequantized."""
        rows, shape = RowClass.of(self.x.shape[:-1].numel()), self.weight.shape
        return rows.fewest(), *(map(aligned_alike, shape) if rows.tile == MANY_ROWS else shape)

    def sample(self, out: Projected, draw: Draw) -> tuple[Self, Projected]:
        rows, outputs, inputs = self.sample_sizes()
        weight = draw.like(self.weight, outputs, inputs, size=inputs**-0.5)
        call = draw.record(self, rows, outputs, x=draw.like(self.x, rows, inputs), weight=weight)
        return call, Projected(y=draw.like(out.y, rows, outputs))


class BatchedLinear(KernelOperator[Projected]):
    """x [G, T, inputs] times each group's own weight [G, outputs, inputs], in a decoding step."""

    name = "batched_linear"

    x: Tokens[Tensor]
    weight: Parameter[Weight]

    def matmul(self) -> Matmul:
        return "few"

    def outputs(self, empty: Allocator, needs: Needs) -> Projected:
        return Projected(y=empty(self.x, (*self.x.shape[:2], self.weight.shape[1])))

    def reference(self, out: Projected) -> None:
        weight = self.weight if isinstance(self.weight, Tensor) else values(self.weight, self.x.dtype)
        torch.bmm(self.x, weight.to(self.x.dtype).mT, out=out.y)

    def flop(self, out: Projected) -> float:
        return 2 * self.x.numel() * self.weight.shape[1]

    def sample_sizes(self) -> tuple[int, ...]:
        return RowClass.of(self.x.shape[1]).tile, *self.weight.shape[1:]

    def sample(self, out: Projected, draw: Draw) -> tuple[Self, Projected]:
        return draw.record(self, 2, 2), draw.record(out, 2)
