"""Spare rows behind a cache's tensors, so that a step appends to them without copying them.

The cache stays transformers' own. Its tensors are views, and whoever replaces one, as beam search does, just
makes the next step copy it once. No row that anybody can still see is overwritten.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hmc_kernels._interface import storage_of, storage_users

_LEAST_SPARE, _GROWTH = 64, 1.25


class Storage:
    """One buffer [..., rows, width] in which several tensors of a cache lie side by side.

    Attributes:
        views: What the cache was last given: rows `start` up to `end`.
    """

    def __init__(self, tensors: Sequence[Tensor], added: int) -> None:
        self.start, self.end = 0, tensors[0].shape[-2]
        self.form = form_of(tensors)
        self.capacity = max(int(self.end * _GROWTH), self.end + added + _LEAST_SPARE)
        self._leading, self._widths = tuple(tensors[0].shape[:-2]), [x.shape[-1] for x in tensors]
        self.buffer = tensors[0].new_empty(*self._leading, self.capacity, sum(self._widths))
        torch.cat(list(tensors), -1, out=self.buffer[..., : self.end, :])
        self.buffer[..., self.end :, :] = 0  # a saved cache holds these too
        self.address, self.strides = self.buffer.data_ptr(), self.buffer.stride()
        self.row_bytes = self.strides[-2] * self.buffer.itemsize
        self._columns = [sum(self._widths[:part]) for part in range(len(tensors))]
        self._alone = storage_users(self.buffer)
        self.views: Sequence[Tensor] = ()

    def view(self, start: int, end: int) -> list[Tensor]:
        as_strided, rows, first = (
            self.buffer.as_strided,
            (*self._leading, end - start),
            start * self.strides[-2],
        )
        return [
            as_strided((*rows, width), self.strides, first + column)
            for width, column in zip(self._widths, self._columns, strict=True)
        ]

    def publish(self, start: int, end: int) -> Sequence[Tensor]:
        self.start, self.end, self.views = start, end, self.view(start, end)
        return self.views

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        """Whether rows may be appended to these in place: they are its views, or all that `crop` left."""
        if self.views and tensors[0] is self.views[0] and tensors[-1] is self.views[-1]:
            return True
        self.views, start = (), tensors[0].storage_offset() // self.strides[-2]
        if form_of(tensors) != self.form or storage_users(self.buffer) != self._alone + len(tensors):
            return False
        for tensor, column in zip(tensors, self._columns, strict=True):
            place = (storage_of(tensor), tensor.stride(), tensor.storage_offset())
            if place != (self.address, self.strides, start * self.strides[-2] + column):
                return False
        self.start, self.end = start, start + tensors[0].shape[-2]
        return True


def form_of(tensors: Sequence[Tensor | None]) -> object:
    """All but their common length. None for what no storage could hold."""
    plain = [x for x in tensors if type(x) is Tensor and x.is_cpu and x.ndim > 2]
    if len(plain) < len(tensors) or len({(x.shape[:-1], x.dtype) for x in plain}) > 1:
        return None
    return [(x.shape[:-2], x.shape[-1], x.dtype) for x in plain]


_storages = WeakKeyDictionary[object, dict[str, Storage]]()


def storage_for(
    layer: object, name: str, tensors: Sequence[Tensor], form: object, added: int
) -> Storage | None:
    """It holds these tensors of a cache's layer, with room for more rows. None if they have another form."""
    own = _storages.get(layer) or _storages.setdefault(layer, {})
    storage = own.get(name)
    if (
        storage is None
        or tensors[0] is None
        or not storage.takes(tensors)
        or storage.end + added > storage.capacity
    ):
        if form_of(tensors) != form:
            return None
        storage = own[name] = Storage(tensors, added)
    return storage if storage.form == form else None
