"""Copies and reads the values of operands, plain or packed, wherever they lie."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._dumps.arguments import Call, Value
from hmc_kernels._packed import Packed, values_shape
from hmc_kernels._reference.common import widened
from hmc_kernels._reference.quantize import dequantize

_PIECE = 1 << 24  # values that are widened at one time
_BY_ROW = ("projected", "gate_up_narrow", "down_narrow")


def parts(value: Value) -> dict[str, Tensor]:
    return {"codes": value.codes, "scales": value.scales} if isinstance(value, Packed) else {"values": value}


def map_parts(function: Callable[[Tensor], Tensor], value: Value) -> Value:
    if isinstance(value, Packed):
        return Packed(function(value.codes), function(value.scales), value.block, value.transposed)
    return function(value)


def size_of(value: Value) -> int:
    return sum(tensor.nbytes for tensor in parts(value).values())


def movable(tensor: Tensor) -> Tensor:
    """8-bit floats as bytes, which every device can copy."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def on_host(value: Value, shared: bool = False) -> Value:
    """A contiguous copy. If it may be `shared`, a contiguous tensor on the CPU is not copied."""
    if shared and isinstance(value, Tensor) and value.is_cpu and value.is_contiguous():
        return value.detach()

    def copy(tensor: Tensor) -> Tensor:
        source = movable(tensor.detach())
        return torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source).view(tensor.dtype)

    return map_parts(copy, value)


def _unused(call: Call, name: str) -> Any:
    """The index of the part that no kernel has to write or may read, and that can hold anything."""
    if call.form.kernel == "moe_ffn" and name in _BY_ROW:
        indices: Any = call.inputs["indices"]
        return slice(int((indices != call.inputs["gate_up"].shape[0]).sum()), None)
    if call.form.kernel == "mla" and name == "out" and call.options.get("original_values") is not None:
        return ..., slice(call.options["original_values"], None)
    if call.form.function == "linear_backward" and name == "x" and "grad_weight" not in call.outputs:
        return ...
    return None


def clear_unused(call: Call, name: str, copy: Value) -> Value:
    if (index := _unused(call, name)) is not None:
        for tensor in parts(copy).values():
            movable(tensor)[index] = 0
    return copy


def _decoded(packed: Packed, ends: Any) -> Tensor:
    out = torch.empty(values_shape(packed.codes), dtype=torch.float32, device="cpu")
    dequantize(packed, ends, out)
    return out.mT if packed.transposed else out


def pieces(call: Call, name: str, value: Value) -> Iterator[Tensor]:
    """Its values on the CPU, in at least float32, cut along the first axis. What is unused reads as 0."""
    if isinstance(value, Packed) or _unused(call, name) is not None:
        value = clear_unused(call, name, on_host(value))
    if isinstance(value, Tensor):
        rows = torch.atleast_1d(value.detach())
        for piece in rows.split(max(1, _PIECE // max(1, rows.shape[1:].numel()))):
            yield widened(piece.cpu())
    elif len(value.shape) > 2:
        yield from (_decoded(value[matrix], None)[None] for matrix in range(value.shape[0]))
    else:
        yield _decoded(value, call.inputs.get("ends") if call.form.operands[name].grouped else None)


def is_bad(call: Call, name: str, piece: Tensor) -> Tensor:
    """NaN and Inf, but for a -inf that stands for "nothing here"."""
    return piece.isnan() | piece.isposinf() if call.form.operands[name].masked else ~piece.isfinite()


class NonFinite(NamedTuple):
    operand: str
    nan: int
    inf: int
    first: list[int]

    def __str__(self) -> str:
        counts = [f"{count:,} {what}" for count, what in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return f"{self.operand} ({' and '.join(counts)}, first at {self.first})"


def _is_surely_finite(value: Value) -> bool:
    """One pass where the operand lies."""
    if isinstance(value, Tensor):
        wide = torch.float32 if value.dtype == torch.float16 else None  # or most sums would overflow
        return not value.is_floating_point() or bool(value.detach().sum(dtype=wide).isfinite())
    if (value.codes.dtype, value.scales.dtype) != (torch.float8_e4m3fn, torch.uint8):
        return False
    return not ((movable(value.codes) & 0x7F == 0x7F).any() | (value.scales == 255).any())


def non_finite(call: Call, operands: dict[str, Value]) -> list[NonFinite]:
    found = []
    for name, value in operands.items():
        nan, count, row, first = 0, 0, 0, list[int]()
        for piece in () if _is_surely_finite(value) else pieces(call, name, value):
            bad = is_bad(call, name, piece)
            if not count and bad.any():
                first = [int(i) for i in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)]
                first[0] += row
            nan, count, row = nan + int(piece.isnan().sum()), count + int(bad.sum()), row + len(piece)
        if count:
            found.append(NonFinite(name, nan, count - nan, first))
    return found
