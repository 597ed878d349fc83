"""Those of torch's own operators that a step may hold, as calls of our kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._core.kernel import Kernel
from hmc_kernels._core.records import Record
from hmc_kernels._ops.elementwise import FUNCTIONS, Elementwise, Gather, Gathered, Result
from hmc_kernels._ops.linear import Linear, Projected
from hmc_kernels._options import require

Calls = Iterator[tuple[Kernel[Any], Record]]
#: Each takes the operator's result, which its calls must fill, and then the operator's arguments.
Lowering = Callable[..., Calls]


def elementwise(operation: str, out: Tensor, x: Tensor, y: Tensor | float = 0.0) -> Calls:
    if out.numel():
        other: dict[str, Any] = {"y": y} if isinstance(y, Tensor) else {"scalar": float(y)}
        yield Elementwise(x=x, operation=operation, **other), Result(out=out)


def _plain(operation: str, *scalar: float, **defaults: object) -> Lowering:
    """Any further argument of the operator must have the value in `defaults`."""

    def lower(out: Tensor, x: Tensor, *others: Any, **options: object) -> Calls:
        require(isinstance(x, Tensor) and len(others) <= 1, "it has further arguments")
        require(all(defaults.get(name, ...) == value for name, value in options.items()), f"it has {options}")
        return elementwise(operation, out, x, *scalar, *others)

    return lower


def _gelu(out: Tensor, x: Tensor, approximate: str = "none") -> Calls:
    require(approximate == "tanh", "it is not approximated by tanh")
    return elementwise("gelu_tanh", out, x)


def _softplus(out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> Calls:
    require(beta == 1 and threshold >= 20, "it has a beta or a threshold")
    return elementwise("softplus", out, x)


def _clamp(
    out: Tensor, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Calls:
    if min is not None:
        yield from elementwise("at_least", out, x, min)
    if max is not None:
        yield from elementwise("at_most", out, x if min is None else out, max)


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Calls:
    parts = [part for part in parts if part.numel()]
    for part, place in zip(parts, out.split([part.shape[dim] for part in parts], dim), strict=True):
        yield from elementwise("copy", place, part)


def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Calls:
    for part, place in zip(parts, out.unbind(dim), strict=True):
        yield from elementwise("copy", place, part)


def _mean(out: Tensor, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Calls:
    require([axis % x.ndim for axis in dim] == [x.ndim - 1], "it is not over the last axis")
    return elementwise("mean", out if keepdim else out[..., None], x)


def _layer_norm(
    out: Sequence[Tensor],
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Calls:
    require(len(shape) == 1, "it is not over the last axis")
    y, mean, scale = out
    centered, squares = (x.new_empty(x.shape, dtype=torch.float32) for _ in range(2))
    wide = x.new_empty(mean.shape, dtype=torch.float32)
    steps: list[tuple[Any, ...]] = [("mean", wide, x), ("copy", mean, wide), ("subtract", centered, x, wide)]
    steps += [("multiply", squares, centered, centered), ("mean", wide, squares), ("add", wide, wide, eps)]
    steps += [("rsqrt", wide, wide), ("copy", scale, wide), ("multiply", centered, centered, wide)]
    steps += [("multiply", centered, centered, 1 if weight is None else weight)]
    for step in (*steps, ("add", y, centered, 0 if bias is None else bias)):
        yield from elementwise(*step)


def _linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Calls:
    call = Linear(x=x, weight=weight, bias=bias)
    require(weight.ndim == 2, "its weight is no matrix")
    call.check()
    yield call, Projected(y=out)


def _rows(out: Tensor, table: Tensor, dim: int, ids: Tensor) -> Calls:
    require(table.ndim == 2 and dim == 0, "it does not take whole rows of a matrix")
    yield Gather(ids=ids.flatten(), table=table), Gathered(out=out.view(-1, table.shape[1]))


#: By the name in `torch.ops.aten`. The form that works in place has the same.
LOWERINGS: Mapping[str, Lowering] = {
    **{name: _plain(name) for name in (*FUNCTIONS, "silu")},
    "add": _plain("add", alpha=1),
    "sub": _plain("subtract", alpha=1),
    "mul": _plain("multiply"),
    "div": _plain("divide", rounding_mode=None),
    "pow": _plain("power"),
    "neg": _plain("multiply", -1),
    "reciprocal": _plain("power", -1),
    "relu": _plain("at_least", 0),
    "clamp_min": _plain("at_least"),
    "clamp_max": _plain("at_most"),
    "clamp": _clamp,
    "gelu": _gelu,
    "softplus": _softplus,
    "_to_copy": lambda out, x, **_: elementwise("copy", out, x),
    "clone": lambda out, x, **_: elementwise("copy", out, x),
    "copy": lambda out, _, x, *__: elementwise("copy", out, x),
    "cat": _cat,
    "stack": _stack,
    "mean": _mean,
    "native_layer_norm": _layer_norm,
    "linear": _linear,
    "mm": lambda out, x, matrix: _linear(out, x, matrix.T),
    "addmm": lambda out, bias, x, matrix: _linear(out, x, matrix.T, bias),
    "embedding": lambda out, table, ids, *_: _rows(out, table, 0, ids),
    "index_select": _rows,
}
