"""A kernel's declaration: a record of its inputs, from which the rest of the package learns all it needs."""

import typing
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeVar

from torch import Tensor

from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.records import Field, Record, fields_of, tensors_in

if TYPE_CHECKING:
    from hmc_kernels._core.compare import Error
    from hmc_kernels._core.draw import Draw

Out = TypeVar("Out", bound=Record)
Other = TypeVar("Other", bound=Record)
#: What a kernel's matrix products are like: so few rows that reading the weights takes all the time, many
#: rows inside a fused operator, or one large product that torch could do just as well by itself.
Matmul = Literal["few", "many", "dense"]
#: Up to this many rows, a product streams its weights without packing them: kFewRows in code_stream.h.
_FEW_ROWS = 4

KERNELS: dict[str, type["Kernel[Any]"]] = {}


def matmul_size(rows: int, matrices: int = 1) -> Matmul:
    """Whether products with this many rows in all are bound by reading their weights."""
    return "few" if rows <= _FEW_ROWS * matrices else "many"


class Call(Record, Generic[Out]):
    """The inputs of a call that fills a record of type `Out`. Only a subclass with a `name` can be called."""

    name: ClassVar[str]
    Outputs: ClassVar[type[Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            (cls.Outputs,) = typing.get_args(vars(cls)["__orig_bases__"][0])

    def check(self) -> None:
        """Raises unless shapes, dtypes and devices fit. Kernels trust them."""

    def like(self) -> Tensor:
        """A tensor whose device and dtype choose the backend."""
        return next(tensors_in(self))

    def cast_to(self, other: type[Other]) -> Other:
        """A call on those of its members that `other` has too, as forward's are among backward's."""
        return other(**{field.attribute: getattr(self, field.attribute) for field in fields_of(other)})

    def matmul(self) -> Matmul | None:
        """None where torch's matmul could not stand in for ours."""
        return None


class Kernel(Call[Out]):
    """What backends implement. Each leaves in `out` what `reference` does, in the same layout.

    Attributes:
        name: It and the stored names of the operands are in dumps, so they never change.
        both_passes: It has no backward kernel, and serves in backward too.
        stages: The stored names of what each stage of the CPU's megakernel reads and writes. A call runs a
            stage if it has one of those before the bar. A stage with none has only private workspace.
        task_tokens: The token rows in one task, if a call can be cut so.
    """

    both_passes: ClassVar[bool] = False
    stages: ClassVar[dict[str, str]] = {}
    task_tokens: ClassVar[int | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            KERNELS[cls.name] = cls

    def reference(self, out: Out) -> None:
        """The specification, in plain torch."""
        raise NotImplementedError

    def sample(self, out: Out, draw: "Draw") -> tuple[Self, Out]:
        """A call of few rows on the CPU, with this one's dtypes, strides, options and widths.

        Its outputs hold noise. It reads no value of this call. By default, all axes but the last of its
        `Tokens` count as rows.
        """
        return draw.record(self, flat=True), draw.record(out, flat=True)

    def sample_sizes(self) -> Hashable:
        """Calls in which these are equal get samples of one shape."""
        return tuple(x.shape[1:][-1:] if field.kind == "tokens" else x.shape for field, x in operands(self))

    def flop(self, out: Out) -> float:
        """0 where shapes alone do not tell."""
        return 0

    def bytes(self, out: Out) -> float:
        return sum(tensor.nbytes for tensor in tensors_in((self, out)))

    def unused(self, stored: str, outputs: Collection[str]) -> Any:
        """The index of the part of an operand that no kernel must write or may read, for these outputs."""
        return None

    def tolerance(self) -> float | None:
        """The relative error that is allowed, where the dtypes do not tell."""
        return None

    def choice_errors(self, got: Out, want: Out, allowed: float) -> dict[str, "Error"]:
        """For the outputs that hold a choice, in which a near tie may fall either way."""
        return {}

    def sample_errors(self, got: Out, want: Out, allowed: float) -> Iterable["Error"]:
        """What the self-check holds against a kernel, though a replay lets it pass."""
        return ()


def values_in(record: object, fields: tuple[Field, ...] | None = None) -> Iterator[tuple[Field, Any]]:
    """Each operand that is present and each option, with its field. A quantized weight is one operand."""
    for field in fields_of(type(record)) if fields is None else fields:
        value = getattr(record, field.attribute)
        if isinstance(value, Tensor | QuantizedWeight) or (field.type is not Tensor and not field.members):
            yield field, value
        elif value is not None:
            yield from values_in(value, field.members)


def operands(record: object) -> Iterator[tuple[Field, Weight]]:
    return (
        (field, value) for field, value in values_in(record) if isinstance(value, Tensor | QuantizedWeight)
    )
