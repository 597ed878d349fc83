"""A recorded list of stages, ready for launching. It holds the addresses of the weights, and no weight."""

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from hmc_kernels._backends.cpu import library
from hmc_kernels._backends.cpu.launch import Launch
from hmc_kernels._steps.recorder import Moving, NoStageError, Recorder, storage_of

#: For each pointer that may move, the fields of its length and of its first strides.
_MOVABLE: dict[str, dict[str, tuple[str, ...]]] = {
    "hmc_attention_forward": {
        "k.view.data": ("keys", "k.entry_stride", "k.view.batch_stride"),
        "v.view.data": ("keys", "v.entry_stride", "v.view.batch_stride"),
        "mask": ("", "mask_batch_stride", "mask_row_stride"),
    },
    "hmc_mla_forward": {f"{keys}.rows.data": (f"{keys}.count",) for keys in ("original", "compressed")},
    "hmc_indexer": {"keys.rows.data": ("keys.count",)},
    "hmc_elementwise": {"out.data": ("", "out.stride0", "out.stride1"), "x.data": ("",)},
    "hmc_linear_attention_forward": {"state": ("",), "final_state": ("",)},
    "hmc_compress": {"tail.data": ("",), "next_tail.data": ("",)},
}


def _links(launch: Launch, word: int, where: Moving) -> Iterator[tuple[int, int, int]]:
    """Words, each with its variable and what is added to that."""
    fields = {launch.word(path): rest for path, rest in _MOVABLE.get(launch.entry, {}).items()}
    if word not in fields:
        raise NoStageError(f"{launch.entry} takes the cache in a place where it cannot move")
    yield word, where.address, where.offset
    for field, variable in zip(fields[word], (where.length, *where.strides), strict=False):
        if field and variable is not None:
            yield launch.word(field), variable, 0


def _share_storage(recorder: Recorder, needed: Iterable[tuple[Tensor, int]]) -> dict[int, Tensor]:
    """For each result's storage, a tensor on the one that it takes. A few storages stay in cache."""
    spans: dict[int, tuple[int, int, Tensor]] = {}
    used = ((x, stage) for stage, launch in enumerate(recorder.launches) for x in launch.pointers.values())
    for tensor, stage in (*used, *needed):
        if (storage := storage_of(tensor)) in recorder.born:
            first, last, _ = spans.get(storage, (recorder.born[storage], stage, tensor))
            spans[storage] = min(first, stage), max(last, stage), tensor
    homes, by_size = {}, defaultdict[int, list[tuple[int, Tensor]]](list)
    for storage, (first, last, tensor) in sorted(spans.items(), key=lambda item: item[1][0]):
        taken = by_size[tensor.untyped_storage().nbytes()]
        free = next((place for place, (until, _) in enumerate(taken) if until < first), None)
        homes[storage] = tensor if free is None else taken.pop(free)[1]
        taken.insert(0, (last, homes[storage]))
    return homes


class StageList:
    """
    Args:
        needed: Tensors that are read or written from outside, each with the stage before which that happens.

    Attributes:
        variables: Their owners set them before each launch.
    """

    def __init__(self, recorder: Recorder, needed: Iterable[tuple[Tensor, int]]) -> None:
        launches, self.variables = recorder.launches, recorder.variables
        self._homes = _share_storage(recorder, needed)
        self._words = np.concatenate([np.ctypeslib.as_array(launch.words) for launch in launches])
        self._stages = np.empty((len(launches), 3), np.int64)  # as StepStage
        self._alive: dict[int, Tensor] = {}
        self.touched = {storage_of(x) for launch in launches for x in launch.pointers.values()}
        self._caches = {launch.cache for launch in launches if launch.cache}
        links, start = [], 0
        entries = {entry: library.address_of(entry) for entry in {launch.entry for launch in launches}}
        for stage, launch in zip(self._stages, launches, strict=True):
            stage[:] = entries[launch.entry], self._words.ctypes.data + 8 * start, ctypes.sizeof(launch.words)
            for word, tensor in launch.pointers.items():
                storage = storage_of(tensor)
                if where := recorder.moving.get(id(tensor)):
                    links += [(start + own, *rest) for own, *rest in _links(launch, word, where)]
                elif storage in self._homes:
                    self._words[start + word] += storage_of(self._homes[storage]) - storage
                elif storage not in recorder.weights:
                    self._alive[storage] = tensor
            start += len(launch.words)
        self._linked, self._sources, self._offsets = np.array(links, np.int64).reshape(-1, 3).T.copy()
        self._first = self._stages.ctypes.data

    def placed(self, tensor: Tensor) -> Tensor:
        """Where the launch has a recorded tensor that is among those `needed`."""
        if (home := self._homes.get(storage_of(tensor))) is None:
            return tensor
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(home.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def launch(self, stages: range) -> None:
        if stages:
            self._words[self._linked] = np.array(self.variables, np.int64)[self._sources] + self._offsets
            first = self._first + stages.start * self._stages.strides[0]
            with contextlib.ExitStack() as stack:
                for cache in self._caches:
                    stack.enter_context(cache.serving())
                library.launch("hmc_step", (ctypes.c_int64 * 2)(len(stages), first))
