"""A kernel's operands and options under the names that users and dumps know, from its declaration."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.kernel import KERNELS, Kernel, Out, operands, values_in
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.records import Field, fields_of

_BACKWARD = "_backward"


def split_name(name: str) -> tuple[str, bool]:
    """The name that a kernel's two directions share, and whether this is the backward one."""
    return name.removesuffix(_BACKWARD), name.endswith(_BACKWARD)


def kernel_names() -> list[str]:
    return sorted({split_name(name)[0] for name in KERNELS})


def kernel_of(name: str, direction: str) -> type[Kernel[Any]]:
    """One that has no backward kernel serves both passes."""
    return KERNELS.get(f"{name}_{direction}") or KERNELS[name]


def is_operand(field: Field) -> bool:
    return field.type is Tensor or field.record is QuantizedWeight


def _stored(fields: tuple[Field, ...]) -> Iterator[tuple[str, Field]]:
    for field in fields:
        if field.members and not is_operand(field):
            yield from _stored(field.members)
        elif field.stored:
            yield field.stored, field


def operand_fields(*records: type) -> dict[str, Field]:
    found = (pair for record in records for pair in _stored(fields_of(record)))
    return {name: field for name, field in found if is_operand(field)}


def option_fields(record: type) -> dict[str, Field]:
    return {name: field for name, field in _stored(fields_of(record)) if not is_operand(field)}


def build(record: type, values: Mapping[str, object], fields: tuple[Field, ...] | None = None) -> Any:
    """The record from its values by stored name. An absent option takes its default."""
    members: dict[str, object] = {}
    for field in fields or fields_of(record):
        if field.members and not is_operand(field):
            present = not field.optional or any(name in values for name, _ in _stored(field.members))
            members[field.attribute] = build(field.record, values, field.members) if present else None
        elif field.stored and (field.stored in values or is_operand(field)):
            members[field.attribute] = values.get(field.stored)
    return record(**members)


class Operand(NamedTuple):
    field: Field
    value: Weight


class NamedCall(Generic[Out]):
    """What is absent has no entry. An operand that the kernel overwrites is both an input and an output."""

    def __init__(self, call: Kernel[Out], out: Out) -> None:
        self.call, self.out = call, out
        self.inputs, self.outputs = (
            {field.stored: Operand(field, value) for field, value in operands(side) if field.stored}
            for side in (call, out)
        )
        self.operands = self.inputs | self.outputs

    @property
    def options(self) -> dict[str, object]:
        found = values_in(self.call)
        return {field.stored: value for field, value in found if field.stored and not is_operand(field)}

    @property
    def tokens(self) -> int:
        return next(value.shape[0] for field, value in self.inputs.values() if field.kind == "tokens")

    @property
    def dtype(self) -> torch.dtype:
        """That of its arithmetic, which a quantized operand does not tell."""
        plain = (value for _, value in self.operands.values() if isinstance(value, Tensor))
        return next((tensor.dtype for tensor in plain if tensor.is_floating_point()), torch.float32)
