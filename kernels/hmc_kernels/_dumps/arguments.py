"""Turns the arguments of a backend's function into named operands and options, and back.

Only the names are stored, so a function's signature can change while its dumps keep their meaning.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from hmc_kernels._packed import Packed

Value = Tensor | Packed
#: A row for each token; read-only and the same for all tokens; summed over tokens; none of these.
Kind = Literal["tokens", "parameter", "reduction", "other"]
_NOT_IN_JSON = ("inf", "-inf", "nan")
DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
        *("int64", "int32", "int8", "uint8", "bool"),
    )
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Call:
    """What is absent has no entry. An operand that the kernel overwrites is both an input and an output."""

    form: "Form"
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def note_result(self, result: Any) -> None:
        results = result if isinstance(result, tuple) else (result,)
        self.outputs.update(zip((operand.name for operand in self.form.returns), results, strict=False))

    def run(self, backend: Any) -> "Call":
        """Makes this call, which fills the outputs that it holds. Returns it with all its outputs."""
        args = tuple(argument.build(self) for argument in self.form.arguments)
        keywords = {name: self.outputs[name] for name in self.form.keywords if name in self.outputs}
        done = self.form.read(args, keywords)
        done.note_result(getattr(backend, self.form.function)(*args, **keywords))
        return done

    @property
    def sides(self) -> dict[str, dict[str, Value]]:
        return {"input": self.inputs, "output": self.outputs}


class Argument:
    """By itself, a place that always holds None."""

    def read(self, value: Any, call: Call) -> None:
        pass

    def build(self, call: Call) -> Any:
        return None

    def leaves(self) -> Iterator["Argument"]:
        yield self


@dataclass
class Operand(Argument):
    """A tensor, a packed matrix or None.

    Attributes:
        masked: -inf is one of its ordinary values.
        grouped: Its blocks restart at the call's `ends`, if there are any.
        shared: The forward pass left it for backward, which only reads it. So a dump takes a view of it.
    """

    name: str
    kind: Kind
    output: bool = False
    masked: bool = False
    grouped: bool = False
    shared: bool = False

    def read(self, value: Any, call: Call) -> None:
        if value is not None:
            (call.outputs if self.output else call.inputs)[self.name] = value

    def build(self, call: Call) -> Any:
        return call.inputs.get(self.name, call.outputs.get(self.name))


@dataclass
class Option(Argument):
    """A number, a string, a switch, a dtype or None, as JSON can hold it."""

    name: str

    def read(self, value: Any, call: Call) -> None:
        value = value.item() if hasattr(value, "item") else value
        if isinstance(value, torch.dtype):
            value = dtype_name(value)
        elif isinstance(value, float) and not math.isfinite(value):
            value = str(value)
        call.options[self.name] = value

    def build(self, call: Call) -> Any:
        value = call.options[self.name]
        return float(value) if value in _NOT_IN_JSON else DTYPES.get(value, value)


class Row(Argument):
    """A list or a tuple. If it is `optional`, it is None without its first member."""

    def __init__(self, kind: type, *members: Argument, optional: bool = False) -> None:
        self.kind, self.members, self.optional = kind, members, optional

    def read(self, value: Any, call: Call) -> None:
        if value is not None:
            for member, part in zip(self.members, value, strict=True):
                member.read(part, call)

    def build(self, call: Call) -> Any:
        parts = [member.build(call) for member in self.members]
        return None if self.optional and parts[0] is None else self.kind(parts)

    def leaves(self) -> Iterator[Argument]:
        for member in self.members:
            yield from member.leaves()


class Record(Argument):
    """A dataclass or a named tuple, which is None if the call has none of its members.

    An option that a dump lacks is younger than the dump, and takes its default.
    """

    def __init__(self, kind: type, /, **members: Argument) -> None:
        self.kind, self.members = kind, members

    def read(self, value: Any, call: Call) -> None:
        if value is not None:
            for attribute, member in self.members.items():
                member.read(getattr(value, attribute), call)

    def build(self, call: Call) -> Any:
        named = (leaf.name for leaf in self.leaves() if isinstance(leaf, Operand | Option))
        if not any(name in call.inputs or name in call.outputs or name in call.options for name in named):
            return None
        parts = {
            attribute: member.build(call)
            for attribute, member in self.members.items()
            if not isinstance(member, Option) or member.name in call.options
        }
        return self.kind(**parts)

    def leaves(self) -> Iterator[Argument]:
        for member in self.members.values():
            yield from member.leaves()


class Either(Argument):
    def __init__(self, operand: Operand, record: Record) -> None:
        self.operand, self.record = operand, record

    def read(self, value: Any, call: Call) -> None:
        (self.operand if isinstance(value, Tensor) else self.record).read(value, call)

    def build(self, call: Call) -> Any:
        return (self.operand if self.operand.name in call.inputs else self.record).build(call)

    def leaves(self) -> Iterator[Argument]:
        yield self.operand
        yield from self.record.leaves()


class Form:
    """One function of the backends. `settle` corrects the roles of operands that depend on the call."""

    def __init__(
        self,
        function: str,
        *arguments: Argument,
        keywords: dict[str, Operand] | None = None,
        returns: Sequence[Operand] = (),
        settle: Callable[[Call], None] = lambda call: None,
    ) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords or {}
        self.kernel, self.returns, self._settle = function.removesuffix("_backward"), returns, settle
        leaves = [leaf for a in (*arguments, *self.keywords.values(), *self.returns) for leaf in a.leaves()]
        self.operands = {leaf.name: leaf for leaf in leaves if isinstance(leaf, Operand)}
        self.options = {leaf.name for leaf in leaves if isinstance(leaf, Option)}

    def read(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        call = Call(self)
        for argument, value in zip(self.arguments, args, strict=True):
            argument.read(value, call)
        for name, value in keywords.items():
            self.keywords[name].read(value, call)
        self._settle(call)
        return call
