"""Fills the struct of an entry point by the names of its fields."""

import contextlib
import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends.cpu import api, library
from hmc_kernels._backends.cpu.api import DTYPES
from hmc_kernels._core.binding import LOW_ADDRESS, has_storage
from hmc_kernels._core.expert_cache import ExpertCache
from hmc_kernels._core.kernel import Kernel
from hmc_kernels._core.quantized import BLOCK, FP8, QuantizedWeight, Weight
from hmc_kernels._core.records import Record

Fields = Mapping[str, object]
#: What a tensor is converted to for a pointer to these. Any other pointer takes it as it lies.
_ELEMENTS = {"float": torch.float32, "int64_t": torch.int64, "int32_t": torch.int32, "KeySpan": torch.int64}
ROUNDED = {"coding": "rounded"}


class Launch:
    """A tensor fills a pointer or a View, a string or a dtype an enum, and a mapping a struct. None is zero.

    The members of `records` fill the fields of their own names, unless `fields` names them too. A value that
    no field takes is an error, so nothing is dropped in silence.

    Attributes:
        pointers: The tensor whose address is in each such word. This keeps copies alive for the kernel.
        cache: Where the kernel gets its experts, if they are on disk.
    """

    cache: ExpertCache | None = None

    def __init__(self, entry: str, /, *records: object, **fields: object) -> None:
        self.entry, self.pointers, self._api = entry, dict[int, Tensor](), api.read()
        struct = self._api.entry_points[entry]
        self.words = (ctypes.c_int64 * (ctypes.sizeof(self._api.structs[struct]) // 8))()
        members = {name: value for record in records for name, value in vars(record).items()}
        self._fill(struct, 0, members | fields)

    def _fill(self, struct: str, start: int, fields: Mapping[str, Any]) -> None:
        members, words = self._api.members[struct], self.words
        for name, value in fields.items():
            if value is None:
                continue
            if name not in members:
                raise TypeError(f"{struct} in the installed api.h has no field {name}: reinstall hmc_hf")
            kind, pointer, word = members[name]
            word += start
            if pointer:
                tensor = value.to(_ELEMENTS[kind]).contiguous() if kind in _ELEMENTS else value
                self.pointers[word] = tensor
                words[word] = address = tensor.data_ptr()
                if address < LOW_ADDRESS and tensor.numel() and not has_storage(tensor):
                    raise ValueError(
                        f"a tensor of shape {list(tensor.shape)} has no storage: was it freed or sharded?"
                    )
            elif kind == "i64":
                words[word] = int(value)
            elif kind == "double":
                ctypes.c_double.from_buffer(words, 8 * word).value = value
            elif kind in self._api.enums:
                words[word] = self._api.enums[kind].index(DTYPES.get(value, value))
            else:
                self._fill(kind, word, view(value) if isinstance(value, Tensor) else value)

    def word(self, path: str) -> int:
        """Of a field, with dots between nested structs."""
        struct, word = self._api.entry_points[self.entry], 0
        for name in path.split("."):
            struct, _, start = self._api.members[struct][name]
            word += start
        return word

    def run(self) -> None:
        with self.cache.serving() if self.cache else contextlib.nullcontext():
            library.launch(self.entry, self.words)


@functools.singledispatch
def describe(call: Kernel[Any], out: Record) -> Launch:
    """The launch that completes this call. The modules of `launchers` register one for each kernel."""
    raise NotImplementedError(f"the cpu backend has no kernel for {call.name}")


def strided(data: Tensor, *strides: int) -> dict[str, object]:
    """A View of the tensor as it lies."""
    batch, row, column = (0, 0, *(strides or data.stride()))[-3:]
    dtype = data.dtype if data.dtype in DTYPES else None
    return {"data": data, "dtype": dtype, "batch_stride": batch, "row_stride": row, "column_stride": column}


def view(tensor: Tensor, either_axis: bool = False) -> dict[str, object]:
    """Up to three axes. The last is made contiguous, unless `either_axis` and the middle one is."""
    if tensor.dtype == torch.float64:  # a bias or gain beside narrower activations
        tensor = tensor.float()
    if tensor.stride(-1) == 1 or (either_axis and tensor.stride(-2) == 1):
        return strided(tensor)
    tensor = tensor.contiguous()
    return strided(tensor, *tensor.stride()[:-1], 1)


def matrix(
    weight: Weight, rounded: bool = False, either_axis: bool = True, int8_activations: bool = False
) -> tuple[Fields, Fields | None]:
    """A weight's View, and its Quantization. A plain one may be `rounded` to MXFP8 as it is read."""
    if not isinstance(weight, QuantizedWeight):
        return view(weight, either_axis), ROUNDED if rounded else None
    qdata, spec, (height, width) = weight.qdata, weight.spec, weight.block
    by_column = either_axis and qdata.dtype in FP8 and qdata.stride(-2) == 1
    by_column = by_column and (height == 1 or height % BLOCK == 0)
    strides = qdata.stride()
    if strides[-1] != 1 and not by_column:
        qdata = qdata.contiguous()
        strides = (*qdata.stride()[:-1], 1)
    batch, row, column = (0, *strides)[-3:]
    scale_batch, scale_row, scale_column = (0, *weight.scale.stride())[-3:]
    rows, columns = (row * spec.per_byte, scale_row, height), (column, scale_column, width)
    if weight.transposed:
        rows, columns = columns, rows
    return strided(qdata, batch * spec.per_byte, rows[0], columns[0]), {
        "coding": spec.element,
        "scales": weight.scale,
        "scale_type": spec.scale,
        "batch_stride": scale_batch,
        "row_stride": rows[1],
        "column_stride": columns[1],
        "block_rows": rows[2],
        "block_columns": columns[2],
        "zero_points": weight.zero_point,
        "global_scales": weight.global_scale,
        "divides": spec.global_scale == "divides",
        "int8_activations": int8_activations and weight.takes_int8,
    }


def heads(tensor: Tensor) -> Fields:
    """[batch, head, position, width]"""
    tensor = tensor if tensor.stride(3) == 1 else tensor.contiguous()
    return {"view": strided(tensor, *tensor.stride()[1:3], 1), "entry_stride": tensor.stride(0)}


def groups(ends: Tensor | None) -> Fields | None:
    return None if ends is None else {"count": len(ends), "ends": ends}


def sizes(names: str, *values: int) -> dict[str, int]:
    return dict(zip(names.split(), values, strict=True))
