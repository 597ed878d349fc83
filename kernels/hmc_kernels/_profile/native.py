"""The buffers into which the C++ kernels' workers write, and the spans that they come to."""

import ctypes
import functools
import os
from collections import Counter

import numpy as np
import torch

from hmc_kernels._cpu.abi import DTYPES
from hmc_kernels._profile.spans import Direction, Span, split_name

_INTEGERS = ("kernel", "stage", "call", "task", "owner", "team", "start", "end", "wait", "trigger")
#: hmc::Record and hmc::kCountStride.
_RECORD = np.dtype([*((name, "i8") for name in _INTEGERS), ("flop", "f8"), ("bytes", "f8"), ("dtype", "i8")])
_COUNT_STRIDE = 8
_HOMELESS = 5  # a word of hmc::Recording


class Buffers:
    """Recording begins at once. Memory is taken only as records fill it."""

    def __init__(self, handle: ctypes.CDLL, capacity: int) -> None:
        workers = max(torch.get_num_threads(), os.cpu_count() or 1)
        self._records = np.empty((workers, capacity), _RECORD)
        self._counts = np.zeros((workers, _COUNT_STRIDE), np.int64)
        addresses = (self._records.ctypes.data, self._counts.ctypes.data)
        self._recording = (ctypes.c_int64 * 6)(workers, capacity, *addresses)
        self._handle = handle
        if not hasattr(handle, "hmc_record") or self._record(self._recording):
            raise RuntimeError("the compiled kernels do not match the Python package: reinstall hmc_hf")

    def _record(self, recording: object) -> int:
        return self._handle.hmc_record(recording, ctypes.c_int64(_RECORD.itemsize))

    def stop(self) -> None:
        self._record(None)

    @property
    def dropped(self) -> int:
        beyond = self._counts[:, 0] - self._records.shape[1]
        return int(beyond.clip(0).sum()) + self._recording[_HOMELESS]

    def spans(self) -> list[Span]:
        by_worker = [
            records[:count].tolist() for records, count in zip(self._records, self._counts[:, 0], strict=True)
        ]
        invocations, seen = {}, Counter[tuple[str, str]]()
        for call, kernel in sorted({(record[2], record[0]) for records in by_worker for record in records}):
            invocations[call] = seen[_kernel(kernel)]
            seen[_kernel(kernel)] += 1
        dtypes = list(DTYPES)
        return [
            Span(
                "stage" if team else "call",
                "cpu",
                *_kernel(kernel),
                invocations[call],
                worker,
                start,
                end,
                _text(stage) if stage else None,
                task if stage and task >= 0 else None,
                owner if owner >= 0 else None,
                max(team, 1),
                wait,
                trigger,
                flop,
                size,
                dtypes[kind],
            )
            for worker, records in enumerate(by_worker)
            for kernel, stage, call, task, owner, team, start, end, wait, trigger, flop, size, kind in records
        ]


@functools.cache
def _text(address: int) -> str:
    """A literal in a library, which is never unloaded."""
    return ctypes.string_at(address).decode()


@functools.cache
def _kernel(address: int) -> tuple[str, Direction]:
    return split_name(_text(address).removeprefix("hmc_").removesuffix("_forward").replace("moe", "moe_ffn"))
