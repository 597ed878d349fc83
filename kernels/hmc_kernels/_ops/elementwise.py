"""The small stages of a decoding step. They have no gradients, and only the CPU has kernels for them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.kernel import Kernel
from hmc_kernels._core.records import Masked, Parameter, Record, Tokens
from hmc_kernels._options import require

#: Their names in `hmc::NumberType`.
NUMBER_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
NUMBER_TYPES |= {torch.int64: "int64", torch.int32: "int32"}
AXES = 4
_ON_INTEGERS = ("copy", "add", "subtract", "multiply", "at_least", "at_most")
#: torch has the same names for these.
FUNCTIONS = ("sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "cos", "sin", "floor")
BINARY: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "at_least": torch.clamp_min,
    "at_most": torch.clamp_max,
    "power": torch.pow,
}
UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "copy": lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": functional.softplus,
    "mean": lambda x: x.mean(-1, keepdim=True),
    **{name: getattr(torch, name) for name in FUNCTIONS},
}


class Result(Record):
    out: Tokens[Masked[Tensor]]


class Elementwise(Kernel[Result]):
    """operation(x, y or else the scalar), broadcast to `out`. "mean" is over the last axis, and keeps it."""

    name = "elementwise"

    x: Tokens[Masked[Tensor]]
    y: Masked[Tensor | None] = None
    scalar: float = 0.0
    operation: str

    def check_for(self, out: Tensor) -> None:
        inputs = [self.x] if self.y is None else [self.x, self.y]
        for tensor in (*inputs, out):
            require(tensor.dtype in NUMBER_TYPES, f"{self.operation} does not take {tensor.dtype}")
        if not out.is_floating_point():
            exact = not any(x.is_floating_point() for x in inputs) and abs(self.scalar) < 2**53
            require(exact and self.operation in _ON_INTEGERS, f"{self.operation} does not give integers")

    def like(self) -> Tensor:
        return self.x if self.x.is_floating_point() else self.x.new_empty(0, dtype=torch.float32)

    def reference(self, out: Result) -> None:
        floats = out.out.is_floating_point()
        x, y = (t.float() if floats and t is not None else t for t in (self.x, self.y))
        assert x is not None
        if self.operation in UNARY:
            out.out.copy_(UNARY[self.operation](x))
        else:
            scalar = self.scalar if floats else int(self.scalar)
            out.out.copy_(BINARY[self.operation](x, scalar if y is None else y))

    def sample(self, out: Result, draw: Draw) -> tuple[Self, Result]:
        x, y = (t if t is None else draw.like(t, TOKENS, 8).abs() + 1 for t in (self.x, self.y))
        assert x is not None
        return replace(self, x=x, y=y), Result(
            out=draw.like(out.out, TOKENS, 1 if self.operation == "mean" else 8)
        )


class Gathered(Record):
    out: Tokens[Tensor]  # [T, W], contiguous


class Gather(Kernel[Gathered]):
    """The rows of a table, of any dtype."""

    name = "gather"

    ids: Tokens[Tensor]  # [T]
    table: Parameter[Tensor]  # [N, W]

    def like(self) -> Tensor:
        return self.table.new_empty(0, dtype=torch.float32)

    def reference(self, out: Gathered) -> None:
        torch.index_select(self.table, 0, self.ids, out=out.out)

    def sample(self, out: Gathered, draw: Draw) -> tuple[Self, Gathered]:
        call = replace(self, ids=draw.integers(self.ids, 5, TOKENS), table=draw.like(self.table, 5, 8))
        return call, Gathered(out=draw.like(out.out, TOKENS, 8))
