"""How far a result is from the reference's. The self-checks, replay and the doctor all judge by this."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.decode import PIECE, decode_into
from hmc_kernels._core.kernel import Kernel, Out, operands
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.records import Field, map_tensors, tensors_in

#: The relative L2 error that rounding explains, by the narrowest dtype of a call.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-3, torch.float64: 1e-9}
#: Where a product is rounded to 8 bits, a difference in its last bit can move it by a whole code.
MXFP8_TOLERANCE, INT8_TOLERANCE = 5e-2, 2e-2
#: Samples hold values near 1. A result far below that is zero by cancellation, and has no relative error.
SAMPLE_FLOOR = 1e-2
#: A norm hides one wrong row among thousands. So no value may be off by this many tolerances of the largest.
_ONE_VALUE = 4


class Error(NamedTuple):
    """`relative` is the L2 error, and infinite for what no tolerance allows."""

    text: str
    wrong: bool
    relative: float


MISSHAPEN = Error("absent, or of another shape or dtype", True, math.inf)


def is_bad(piece: Tensor, masked: bool) -> Tensor:
    """NaN and Inf, but for a -inf that stands for "nothing here"."""
    return piece.isnan() | piece.isposinf() if masked else ~piece.isfinite()


def measure(
    got: Iterable[Tensor], want: Iterable[Tensor], allowed: float, floor: float = 0.0, masked: bool = False
) -> Error:
    """Of one result in pieces. A NaN or an Inf is right only where the reference has one."""
    squares, size, largest, reach, misplaced = 0.0, 0.0, 0.0, floor, 0
    for one, other in zip(got, want, strict=True):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return MISSHAPEN
        one, other = one.detach().to(other.device), other.detach()
        finite = one.isfinite() & other.isfinite()
        misplaced += int((~(finite | (one == other) | is_bad(one, masked) & is_bad(other, masked))).sum())
        one, other = (side.double().masked_fill(~finite, 0) for side in (one, other))
        difference = (one - other).abs()
        squares, size = squares + float(difference.square().sum()), size + float(other.square().sum())
        if difference.numel():
            largest, reach = max(largest, float(difference.max())), max(reach, float(other.abs().max()))
    size = max(size, floor**2)
    relative = math.sqrt(squares / size) if size else math.inf if squares else 0
    text = f"{relative:.1e} (up to {largest:.1e} in values up to {reach:.1e})" if largest else "0"
    if misplaced:
        return Error(f"{misplaced:,} non-finite on one side, else {text}", True, math.inf)
    return Error(text, relative > allowed or largest > _ONE_VALUE * allowed * reach, relative)


def choices(differ: Tensor, near: Tensor) -> Error:
    """From the rows whose choices differ, and those in which that is a near tie."""
    wrong, ties = (differ & ~near).nonzero()[:, 0], int((differ & near).sum())
    texts = [f"{len(wrong):,} of {len(differ):,} rows, first {int(wrong[0])}"] if len(wrong) else []
    text = ", ".join(texts + [f"{ties:,} near ties"] * bool(ties)) or "0"
    return Error(text, bool(texts), math.inf if texts else 0.0)


def movable(tensor: Tensor) -> Tensor:
    """8-bit floats as bytes, which every device can copy."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def on_host(value: Weight, unused: Any = None) -> Weight:
    """A contiguous copy on the CPU, with zeros at the index `unused`."""

    def copy(tensor: Tensor) -> Tensor:
        source = movable(tensor.detach())
        target = torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)
        if unused is not None:
            target[unused] = 0
        return target.view(tensor.dtype)

    return map_tensors(copy, value)


def _decoded(weight: QuantizedWeight, ends: Tensor | None = None) -> Tensor:
    out = decode_into(torch.empty(weight.stored_shape, dtype=torch.float32, device="cpu"), weight, ends)
    return out.mT if weight.transposed else out


def pieces(call: Kernel[Any], field: Field, value: Weight, outputs: Collection[str]) -> Iterator[Tensor]:
    """An operand's values on the CPU, cut along the first axis. What is unused reads as 0."""
    unused = call.unused(str(field.stored), outputs)
    if isinstance(value, QuantizedWeight) or unused is not None:
        value = on_host(value, unused)
    if isinstance(value, Tensor):
        rows = torch.atleast_1d(value.detach())
        yield from (piece.cpu() for piece in rows.split(max(1, PIECE // max(1, rows.shape[1:].numel()))))
    elif len(value.shape) > 2:
        yield from (_decoded(value[matrix])[None] for matrix in range(value.shape[0]))
    else:
        yield _decoded(value, getattr(call, "ends", None) if "grouped" in field.traits else None)


def tolerance_of(call: Kernel[Out], out: Out) -> float:
    if (own := call.tolerance()) is not None:
        return own
    found = (value for side in (call, out) for _, value in operands(side))
    return max(TOLERANCE.get(value.dtype, 0.0) for value in found if isinstance(value, Tensor))


def errors(call: Kernel[Out], got: Out, want: Out, allowed: float, floor: float = 0.0) -> dict[str, Error]:
    """By stored name, for each output in `want`, which is the reference's for this call on the CPU."""

    def form(value: Weight | None) -> object:
        return [(tensor.shape, tensor.dtype) for tensor in tensors_in(value)]

    own = {field.stored or field.name: value for field, value in operands(got)}
    wanted = {field.stored or field.name: (field, value) for field, value in operands(want)}
    found = {name: MISSHAPEN for name, (_, value) in wanted.items() if form(own.get(name)) != form(value)}
    found = found or call.choice_errors(got, want, allowed)
    return {
        name: found.get(name)
        or measure(
            pieces(call, field, own[name], wanted),
            pieces(call, field, value, wanted),
            allowed,
            floor,
            "masked" in field.traits,
        )
        for name, (field, value) in wanted.items()
    }
