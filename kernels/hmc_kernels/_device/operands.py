"""Walks the arguments of a backend's function, whose tensors lie in tuples, lists and dataclasses."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmc_kernels._low_rank import LowRank
from hmc_kernels._packed import Packed


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value`, built again around what `function` makes of each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Packed | LowRank):
        members = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value)(*(map_tensors(function, member) for member in members))
    if isinstance(value, dict):
        return {name: map_tensors(function, member) for name, member in value.items()}
    if isinstance(value, tuple | list):
        mapped = [map_tensors(function, member) for member in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found
