"""Tensors that are read, converted and stacked only when transformers' loader asks for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmc_hf._quantized.files import DTYPE_NAMES, Entry, Reader
from hmc_patches.quantized.stacks import Stack

Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class Stored:
    """A tensor as it will be in memory.

    Attributes:
        convert: Makes it, given a way to read the file's tensors.
        key: The file's tensor that has the same shape and values, if one has.
        is_view: It needs no copy of the file's bytes.
        bytes_of: The file's tensor that has the same bytes under another dtype, if one has.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    convert: Callable[[Read], Tensor]
    key: str | None = None
    is_view: bool = False
    bytes_of: str | None = None

    @classmethod
    def as_it_is(cls, key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> "Stored":
        return cls(dtype, shape, lambda read: read(key).to(dtype), key, True)

    @classmethod
    def plain(cls, key: str, entry: Entry) -> "Stored":
        return cls(entry.torch_dtype, entry.shape, lambda read: read(key), key, True)

    def read(self, reader: Reader) -> Tensor:
        return self.convert(lambda key: reader.read(key, mapped=self.is_view))

    def read_into(self, reader: Reader, out: Tensor, index: int | None = None) -> None:
        """All of it, or the expert of this index."""
        key = self.key or (self.bytes_of if out.is_contiguous() else None)
        if key and reader.locate(key):
            reader.read_into(key, out, index or 0)
        else:
            out.copy_(self.convert(reader.read)[... if index is None else index])


@dataclass(frozen=True)
class Stacked:
    """Experts' matrices, each of which goes straight to its place. `stored` has them by their keys."""

    stack: Stack
    stored: dict[str, Stored]

    @property
    def dtype(self) -> torch.dtype:
        return self.stored[self.stack.projections[0][0]].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        projections = self.stack.projections
        rows, *rest = self.stored[projections[0][0]].shape
        return len(projections[0]), len(projections) * rows, *rest

    def read(self, reader: Reader, experts: slice = slice(None)) -> Tensor:
        numbers = range(self.shape[0])[experts]
        whole = torch.empty(len(numbers), *self.shape[1:], dtype=self.dtype, device="cpu")
        for number, expert in zip(numbers, whole, strict=True):
            self.read_into(reader, expert, number)
        return whole

    def read_into(self, reader: Reader, out: Tensor, index: int) -> None:
        for keys, rows in zip(self.stack.projections, self.stack.rows(out), strict=True):
            self.stored[keys[index]].read_into(reader, rows)


@dataclass(frozen=True)
class Lazy:
    """What the loader takes for one of safetensors' slices.

    Attributes:
        is_packed: It is part of a quantized weight, so that no cast may touch it.
        transposed: The loader gets the transpose of what is read.
    """

    tensor: Stored | Stacked
    reader: Reader
    is_packed: bool
    transposed: bool = False

    def get_dtype(self) -> str:
        return DTYPE_NAMES[self.tensor.dtype]

    def get_shape(self) -> Sequence[int]:
        shape = list(self.tensor.shape)
        return [*shape[:-2], *shape[:-3:-1]] if self.transposed else shape

    def read_expert(self, index: int, out: Tensor) -> None:
        self.tensor.read_into(self.reader, out.mT if self.transposed else out, index)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(self.tensor, Stacked) and isinstance(index, tuple):  # a rank reads only its own experts
            tensor, index = self.tensor.read(self.reader, index[0]), (slice(None), *index[1:])
        else:
            tensor = self.tensor.read(self.reader)
        return (tensor.mT if self.transposed else tensor)[index].contiguous()
