"""Repeats a kernel launch without the Python that led to it.

Decoding makes hundreds of tiny calls for each token, and checking and describing their operands takes longer
than the kernels do. All of that depends only on shapes, strides, dtypes and settings. So the first such call
is watched, and later ones put their own addresses into a copy of its arguments. No tensor and no value is
kept.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hmc_kernels._cpu import library
from hmc_kernels._cpu.abi import LOW_ADDRESS, has_storage
from hmc_kernels._cpu.library import launch
from hmc_kernels._observers import PLAIN_TENSORS, is_observed

Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_KEPT = 1024  # attention has a new shape for every token


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


#: Compiled models allocate with this, which skips the dispatcher.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty_strided)


class _Launch(NamedTuple):
    kernel: str
    words: Any  # the arguments, as an array
    slots: tuple[tuple[int, int], ...]  # a word, and whose address goes in it: the inputs count first
    outputs: tuple[tuple[Any, ...] | None, ...]  # shape, strides and dtype
    single: bool


#: None where a call is more than one launch on its own inputs and outputs.
known: dict[tuple[Any, ...], _Launch | None] = {}


def _pointer_offsets(struct: Any, start: int = 0) -> Iterator[int]:
    for name, kind in struct._fields_:
        offset = start + getattr(struct, name).offset
        if kind is ctypes.c_void_p:
            yield offset
        elif issubclass(kind, ctypes.Structure):
            yield from _pointer_offsets(kind, offset)


@functools.cache
def _pointer_words(struct: Any) -> tuple[int, ...]:
    return tuple(offset // 8 for offset in _pointer_offsets(struct))


def _learn(launches: list[tuple[str, Any]], inputs: list[int], result: Any) -> _Launch | None:
    """A cast or a copy on either side of the kernel shows as an address that is not accounted for."""
    results = result if isinstance(result, tuple) else (result,)
    outputs = [output for output in results if output is not None]
    if len(launches) != 1 or not isinstance(launches[0][1], ctypes.Structure):
        return None
    if not all(isinstance(t, Tensor) and t.nbytes == t.untyped_storage().nbytes() for t in outputs):
        return None
    (kernel, args), addresses = launches[0], inputs + [tensor.data_ptr() for tensor in outputs]
    words = (ctypes.c_int64 * (ctypes.sizeof(args) // 8)).from_buffer_copy(args)
    struct: Any = type(args)
    pointers = {word: words[word] for word in _pointer_words(struct) if words[word]}
    if len(set(addresses)) < len(addresses) or set(pointers.values()) != set(addresses):
        return None
    slots = tuple((word, addresses.index(address)) for word, address in pointers.items())
    shapes = tuple(t if t is None else (tuple(t.shape), t.stride(), t.dtype) for t in results)
    return _Launch(kernel, words, slots, shapes, results is not result)


def repeatable(function: Function) -> Function:
    """For a function of tensors and hashable settings, which neither reads nor writes values itself."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() or is_observed():
            return function(*args)
        parts = [
            function,
            library.active(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        ]
        addresses = []
        for arg in args:
            if arg is None:
                parts.append(None)
            elif type(arg) in PLAIN_TENSORS:
                if not arg.is_cpu or arg.is_nested or arg.layout is not torch.strided or arg.is_neg():
                    return function(*args)
                addresses.append(address := arg.data_ptr())
                if address < LOW_ADDRESS and not (address and has_storage(arg)):
                    return function(*args)
                parts += (arg.dtype, arg.shape, arg.stride())
            elif isinstance(arg, Tensor):
                return function(*args)
            else:
                parts.append(arg)
        key = tuple(parts)
        try:
            found: Any = known.get(key, False)
        except TypeError:  # a setting that cannot be hashed, which the function will refuse in its own words
            found = None
        if found is False:
            with library.watching() as launches:
                result = function(*args)
            if len(known) >= _MOST_KEPT:
                known.clear()
            known[key] = _learn(launches, addresses, result)
            return result
        if found is None:
            return function(*args)
        kernel, template, slots, shapes, single = found
        words, outputs = type(template).from_buffer_copy(template), []
        for shape in shapes:
            outputs.append(output := shape and _allocate(*shape))
            if shape:
                addresses.append(output.data_ptr())
        for word, index in slots:
            words[word] = addresses[index]
        launch(kernel, words)
        return outputs[0] if single else tuple(outputs)

    return call  # type: ignore[return-value]
