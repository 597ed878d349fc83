"""Records of named, annotated operands. Schemas, dumps and samples are all read from their annotations."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")
Kind = Literal["tokens", "parameter", "reduction", "other"]


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """mypy does not take a class for hashable."""
    return functools.cache(function)


class Stored(NamedTuple):
    """Its name in dumps, if not its own. "{}" is that of the record around it. None is left out."""

    name: str | None


#: It has a row for each token.
Tokens = Annotated[T, "tokens"]
#: It is only read, and is the same for all tokens.
Parameter = Annotated[T, "parameter"]
#: It is a sum over tokens.
Reduction = Annotated[T, "reduction"]
#: -inf is one of its ordinary values.
Masked = Annotated[T, "masked"]
#: Its blocks restart at the call's `ends`, if there are any.
Grouped = Annotated[T, "grouped"]
#: Forward left it for backward, which only reads it. So a dump takes a view of it.
Shared = Annotated[T, "shared"]
#: No gradient flows through it.
NoGrad = Annotated[T, "no_grad"]


@typing.dataclass_transform(kw_only_default=True, eq_default=False)
class Record:
    """A subclass is a dataclass whose members are given by name, so that no two can be swapped."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, kw_only=True, eq=False)


@dataclasses.dataclass(frozen=True)
class Field:
    """A member of a record: a value, a record in turn, or either.

    Attributes:
        name: The attributes that lead to it, joined by underscores.
        type: That of its value, if it may hold one.
        record: The class of its record, if it may hold one.
    """

    attribute: str
    name: str
    stored: str | None
    traits: frozenset[str]
    optional: bool
    type: Any
    record: Any
    members: tuple["Field", ...] = ()

    @property
    def kind(self) -> Kind:
        return next((kind for kind in typing.get_args(Kind) if kind in self.traits), "other")


@_per_class
def _attributes(record: type) -> tuple[str, ...]:
    """Empty for a class that is no record."""
    if dataclasses.is_dataclass(record):
        return tuple(field.name for field in dataclasses.fields(record))
    return getattr(record, "_fields", ())


def _fields(record: type, parent: Field | None) -> Iterator[Field]:
    hints = typing.get_type_hints(record, include_extras=True)
    for attribute in _attributes(record):
        hint, marks = hints[attribute], getattr(hints[attribute], "__metadata__", ())
        hint = hint.__origin__ if marks else hint
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        choices = typing.get_args(hint) if is_union else (hint,)
        plain = (choice for choice in choices if choice is not type(None) and not _attributes(choice))
        stored = next((mark.name for mark in marks if isinstance(mark, Stored)), attribute)
        stored = stored if parent is None or parent.stored else None
        traits = frozenset(mark for mark in marks if isinstance(mark, str))
        field = Field(
            attribute,
            f"{parent.name}_{attribute}" if parent else attribute,
            stored and stored.format(parent and parent.stored),
            traits | (parent.traits if parent else frozenset()),
            len(choices) > 1 or (parent is not None and parent.optional),
            next(plain, None),
            next(filter(_attributes, choices), None),
        )
        members = tuple(_fields(field.record, field)) if field.record else ()
        yield dataclasses.replace(field, members=members)


@_per_class
def fields_of(record: type) -> tuple[Field, ...]:
    return tuple(_fields(record, None))


def leaves(fields: tuple[Field, ...]) -> Iterator[Field]:
    """Those that may hold a value, in the order of `flatten`."""
    for field in fields:
        if field.type is not None:
            yield field
        yield from leaves(field.members)


#: For each member: its attribute, whether it may hold a value, and its own members. It is made of
#: literals, which cost torch.compile no guards.
Outline = tuple[tuple[str, bool, Any], ...]


def outline_of(fields: tuple[Field, ...]) -> Outline:
    return tuple((field.attribute, field.type is not None, outline_of(field.members)) for field in fields)


def flatten(record: object, outline: Outline) -> list[Any]:
    """A value for each leaf, and None for those that are absent."""
    flat = []
    for attribute, has_value, members in outline:
        value = None if record is None else getattr(record, attribute)
        if not members:
            flat.append(value)
        elif has_value and isinstance(value, Tensor):
            flat += [value, *flatten(None, members)]
        else:
            flat += [None] * int(has_value) + flatten(value, members)
    return flat


@_per_class
def _names_and_outline(record: type) -> tuple[list[str], Outline]:
    return [leaf.name for leaf in leaves(fields_of(record))], outline_of(fields_of(record))


def by_name(record: Record) -> dict[str, Any]:
    names, outline = _names_and_outline(type(record))
    return dict(zip(names, flatten(record, outline), strict=True))


def _members(fields: tuple[Field, ...], flat: Iterator[Any]) -> dict[str, Any]:
    found = {}
    for field in fields:
        value = None if field.type is None else next(flat)
        if field.members:
            members = _members(field.members, flat)
            if not field.optional or any(member is not None for member in members.values()):
                value = field.record(**members)
        found[field.attribute] = tuple(value) if type(value) is list else value
    return found


def unflatten(record: type[T], flat: Iterator[Any]) -> T:
    return record(**_members(fields_of(record), flat))


def map_tensors(function: Callable[[Tensor], Any], value: T) -> T:
    """`value`, built again around what `function` makes of each tensor in its records, tuples and lists."""
    kind: Any = type(value)
    if isinstance(value, Tensor):
        return function(value)
    if attributes := _attributes(kind):
        return kind(**{name: map_tensors(function, getattr(value, name)) for name in attributes})
    if isinstance(value, tuple | list):
        return kind(map_tensors(function, member) for member in value)
    return value


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for member in value:
            yield from tensors_in(member)
    elif value is not None:
        for name in _attributes(type(value)):
            yield from tensors_in(getattr(value, name))
