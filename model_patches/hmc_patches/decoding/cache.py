"""The stages that write to a cache, and what tells them where at each step."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from transformers import cache_utils

from hmc_kernels._interface import Moving, NoStageError, Recorder
from hmc_patches.core import probe
from hmc_patches.decoding.masks import DenseMask, Mask
from hmc_patches.decoding.step import Integers, Placeholder, Source, Step
from hmc_patches.decoding.storage import form_of, storage_for
from hmc_patches.decoding.units import is_foreign

_KNOWN = ("", "SlidingWindow", "Compressed", "SlidingWindowCompressed")
_LAYERS = {getattr(cache_utils, f"Dynamic{name}Layer", None) for name in _KNOWN}
Made = TypeVar("Made", bound=Source)


def _rows(held: int, added: int, window: int | None, records_past: bool) -> tuple[int, int]:
    """After an update, how many of the last rows attention reads, and how many the cache keeps."""
    if window is None:
        return held + added, held + added
    if records_past:
        return min(held, window - 1) + added, held + added
    return held + added, min(held + added, window - 1)


@functools.cache
def _check_update(cls: type, update: object) -> None:
    """Raises unless the layer's `update` appends, slides and counts as `KeysAndValues` does."""
    for records_past in (False, True):
        layer, rows = cls(sliding_window=4), torch.arange(8.0, device="cpu").view(1, 1, -1, 1)
        window, held, total = getattr(layer, "sliding_window", None), 0, 0
        layer.record_past = records_past
        for added in (2, 1, 3, 2):
            new, total = rows[:, :, total : total + added], total + added
            read, held = _rows(held, added, window, records_past)
            got = [*layer.update(new, -new), layer.keys, layer.values]
            want = [sign * rows[:, :, total - count : total] for count in (read, held) for sign in (1, -1)]
            if is_foreign(update) or layer.get_seq_length() != total or not all(map(torch.equal, got, want)):
                raise NoStageError(f"with {probe.version()} a {cls.__name__} is updated in another way")


class Rows(Source):
    """Tensors of a cache's layer that grow. Its first variables are where their rows start, and how many."""

    def __init__(self, recorder: Recorder, step: Step, index: int, variables: int) -> None:
        layer = step.cache.layers[index]
        self._index, self._class, self._variables = index, type(layer), recorder.add_variables(variables)
        if type(layer) not in _LAYERS or "update" in vars(layer):
            raise NoStageError(f"its cache is a {type(layer).__name__} that we do not know")
        _check_update(layer.__class__, type(layer).update)

    def layer(self, step: Step) -> Any:
        layers = step.cache.layers
        return (
            layers[self._index]
            if self._index < len(layers) and type(layers[self._index]) is self._class
            else None
        )

    def by_sequence(self, recorder: Recorder, rows: Tensor, width: int) -> Tensor:
        """The first columns of all sequences' rows as one matrix, with `capacity` rows for each."""
        count = (len(rows) - 1) * rows.stride(0) // rows.stride(-2) + rows.shape[-2]
        flat = rows.as_strided((count, width), rows.stride()[-2:])
        return recorder.add_moving(flat, Moving(self._variables[0], length=self._variables[1]))


class KeysAndValues(Rows):
    """
    Attributes:
        mask: That of the attention which reads them, if that is dense.
    """

    def __init__(self, recorder: Recorder, step: Step, index: int, keys: Tensor, values: Tensor) -> None:
        super().__init__(recorder, step, index, 6)
        self.window: int | None = getattr(self.layer(step), "sliding_window", None)
        self.mask: DenseMask | None = None
        self.widths, self._form = (keys.shape[-1], values.shape[-1]), form_of((keys, values))
        if (
            self._form is None
            or keys.shape[::2] != (step.batch, step.queries)
            or keys.ndim != 4
            or self.window == 1
        ):
            raise NoStageError("its keys and values differ in their heads or their dtypes")

    def prepare(self, step: Step, variables: list[int]) -> bool:
        layer, added = self.layer(step), step.queries
        if layer is None or getattr(layer, "sliding_window", None) != self.window:
            return False
        if (storage := storage_for(layer, "", (layer.keys, layer.values), self._form, added)) is None:
            return False
        end, size, at = storage.end + added, storage.row_bytes, self._variables
        read, kept = _rows(
            storage.end - storage.start, added, self.window, bool(self.window and layer.record_past)
        )
        first, slot = storage.address + (end - read) * size, storage.address + storage.end * size
        flat = (step.batch - 1) * storage.capacity + read
        variables[at.start : at.stop] = first, flat, read, slot, *storage.strides[:2]
        step.values[self] = layer, storage, end, read, kept
        return self.mask is None or self.mask.fits(step, read)

    def commit(self, step: Step) -> None:
        layer, storage, end, _, kept = step.values[self]
        layer.keys, layer.values = storage.publish(end - kept, end)
        if self.window:
            layer.cumulative_length += step.queries

    def extent(self, step: Step) -> tuple[int, int]:
        """The rows from one sequence to the next, and those that attention reads."""
        _, storage, _, read, _ = step.values[self]
        return storage.capacity, read

    def append(self, recorder: Recorder, step: Step, *new: Tensor) -> None:
        _, storage, end, _, _ = step.values[self]
        *_, slot, entry_stride, head_stride = self._variables
        for tensor, place, column in zip(
            new, storage.view(storage.end, end), (0, self.widths[0]), strict=True
        ):
            recorder.add_moving(
                place, Moving(slot, column * place.itemsize, None, (entry_stride, head_stride))
            )
            recorder.copy(place, tensor)

    def columns(self, recorder: Recorder, step: Step, first: int, last: int) -> Tensor:
        """[B, M, S, last - first] of the rows that attention reads, in which the values follow the keys."""
        _, storage, end, read, _ = step.values[self]
        address, _, length, _, *strides = self._variables
        rows = storage.buffer[:, :, end - read : end, first:last]
        return recorder.add_moving(rows, Moving(address, first * rows.itemsize, length, tuple(strides)))


class Entries(Rows):
    """An indexer's keys or a compressor's entries: one for each `ratio` real tokens."""

    def __init__(
        self, recorder: Recorder, step: Step, index: int, name: str, ratio: int, new: Tensor
    ) -> None:
        super().__init__(recorder, step, index, 2 + step.batch)
        self._name, self._ratio, self._form = name, ratio, form_of((new,))

    def prepare(self, step: Step, variables: list[int]) -> bool:
        layer = self.layer(step)
        if (held := getattr(layer, "compressed_states", {}).get(self._name)) is None:
            return False
        count = max(held.shape[1], math.ceil(step.total / self._ratio))
        if (storage := storage_for(layer, self._name, (held,), self._form, count - held.shape[1])) is None:
            return False
        rows = [b * storage.capacity + (step.past - pad) // self._ratio for b, pad in enumerate(step.padding)]
        first, at = storage.address + storage.start * storage.row_bytes, self._variables
        slots = (first + row * storage.row_bytes for row in rows)
        variables[at.start : at.stop] = first, (step.batch - 1) * storage.capacity + count, *slots
        step.values[self] = layer, storage, count
        return True

    def commit(self, step: Step) -> None:
        layer, storage, count = step.values[self]
        (layer.compressed_states[self._name],) = storage.publish(storage.start, storage.start + count)

    def append(self, recorder: Recorder, step: Step, new: Tensor) -> Tensor:
        """Returns all the entries, `by_sequence`."""
        _, storage, count = step.values[self]
        (rows,) = storage.view(storage.start, storage.start + count)
        for b, pad in enumerate(step.padding):
            place = rows[b, (step.past - pad) // self._ratio :][: new.shape[1]]
            recorder.copy(recorder.add_moving(place, Moving(self._variables[2 + b])), new[b])
        return self.by_sequence(recorder, rows, rows.shape[2])

    def spans(self, step: Step) -> list[tuple[int, int, int]]:
        """Of the entries that each query sees."""
        capacity = step.values[self][1].capacity
        return [
            (b * capacity, 0, (position - pad + 1) // self._ratio)
            for b, pad in enumerate(step.padding)
            for position in range(step.past, step.total)
        ]


class _Size:
    """A size that changes with each step. It can be passed on, and no more."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NoStageError("it computes with the length of the cache")

    __bool__ = __index__ = __eq__ = __ne__ = _refuse
    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Cached:
    """What `update` returns while a step is recorded: the keys, part 0, or the values."""

    cache: "RecordedCache"
    rows: KeysAndValues
    part: int
    shape = (_Size(),) * 4

    def __getattr__(self, name: str) -> NoReturn:
        raise NoStageError("it works on the cached keys outside its attention function")


class RecordedCache(Placeholder):
    """
    Attributes:
        step_sources: Those that all parts share.
        sources: Those of the part that is being recorded.
        masks: The dense form of each mask that has one.
    """

    def __init__(self, recorder: Recorder, step: Step) -> None:
        self.recorder, self.step = recorder, step
        self.step_sources: list[Source] = []
        self.sources: list[Source] = []
        self.masks: dict[Mask, DenseMask] = {}
        self._shared: dict[Hashable, Tensor] = {}

    def real(self, step: Step) -> Any:
        return step.cache

    def __getattr__(self, name: str) -> NoReturn:
        raise NoStageError(f"it asks the cache for {name}")

    def add(self, make: Callable[..., Made], *args: object) -> Made:
        with self.recorder.paused():
            source = make(self.recorder, self.step, *args)
            if not source.prepare(self.step, self.recorder.variables):
                raise NoStageError("its cache is empty, or holds tensors of another form than it adds")
        self.sources.append(source)
        return source

    def integers(self, compute: Callable[[Step], object], shared: Hashable = None) -> Tensor:
        """An input. With a `shared` key it serves all parts, and must not depend on their sources."""
        if shared in self._shared:
            return self._shared[shared]
        with self.recorder.paused():
            source = Integers(compute, self.step)
        (self.sources if shared is None else self.step_sources).append(source)
        if shared is not None:
            self._shared[shared] = source.tensor
        return self.recorder.add_input(source.tensor)

    def counts(self) -> Tensor:
        """[B, 1 + Q]: the real tokens before the step, and up to each of its own."""
        return self.integers(
            lambda step: [range(step.past - pad, step.total - pad + 1) for pad in step.padding], "counts"
        )

    def get_seq_length(self) -> Tensor:
        """A tensor, as a static cache gives."""
        return self.integers(lambda step: step.past, "past")

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Cached, Cached]:
        if any(
            isinstance(source, KeysAndValues) and source.layer(self.step) is self.step.cache.layers[layer_idx]
            for source in self.sources
        ):
            raise NoStageError("it updates its cache twice")
        rows = self.add(KeysAndValues, layer_idx, keys, values)
        rows.append(self.recorder, self.step, keys, values)
        return Cached(self, rows, 0), Cached(self, rows, 1)
