"""The buffers into which the C++ kernels' workers write, and the spans that they come to."""

import ctypes
import functools
import os
from collections import Counter, namedtuple
from typing import Any

import numpy as np
import torch

from hmc_kernels._backends.cpu import api
from hmc_kernels._diagnostics.profile.spans import STEP, Direction, Span, kernel_and_direction


class Buffers:
    """Recording begins at once. Memory is taken only as records fill it."""

    def __init__(self, handle: ctypes.CDLL, capacity: int) -> None:
        header, workers = api.read(), max(torch.get_num_threads(), os.cpu_count() or 1)
        self._records = np.empty((workers, capacity), np.dtype(header.structs["Record"]))
        self._counts = np.zeros((workers, header.constants["kCountStride"]), np.int64)
        self._recording = header.structs["Recording"](
            workers=workers,
            capacity=capacity,
            records=self._records.ctypes.data,
            counts=self._counts.ctypes.data,
        )
        self._handle = handle
        if not hasattr(handle, "hmc_record") or self._record(ctypes.byref(self._recording)):
            raise RuntimeError("the compiled kernels do not match the Python package: reinstall hmc_hf")

    def _record(self, recording: object) -> int:
        return self._handle.hmc_record(recording, ctypes.c_int64(self._records.itemsize))

    def stop(self) -> None:
        self._record(None)

    @property
    def dropped(self) -> int:
        beyond = self._counts[:, 0] - self._records.shape[1]
        return int(beyond.clip(0).sum()) + self._recording.dropped

    def spans(self) -> list[Span]:
        header = api.read()
        named = namedtuple("named", header.members["Record"])  # type: ignore[misc]
        records: list[tuple[int, Any]] = [
            (worker, named(*values))
            for worker, count in enumerate(self._counts[:, 0])
            for values in self._records[worker, :count].tolist()
        ]
        invocations, seen = {}, Counter[tuple[str, str]]()
        for call, kernel in sorted({(record.call, record.kernel) for _, record in records}):
            invocations[call] = seen[_kernel(kernel)]
            seen[_kernel(kernel)] += 1
        dtypes = {header.enums["Dtype"].index(name): dtype for dtype, name in api.DTYPES.items()}
        return [
            Span(
                "stage" if record.team else "launch" if _kernel(record.kernel)[0] == STEP else "call",
                "cpu",
                *_kernel(record.kernel),
                invocation=invocations[record.call],
                track=worker,
                start=record.start,
                end=record.end,
                stage=_text(record.stage) if record.stage else None,
                task=record.task if record.stage and record.task >= 0 else None,
                owner=record.owner if record.owner >= 0 else None,
                team=max(record.team, 1),
                wait=record.wait,
                trigger=record.trigger,
                flop=record.flop,
                bytes=record.bytes,
                dtype=dtypes[record.dtype],
            )
            for worker, record in records
        ]


@functools.cache
def _text(address: int) -> str:
    """A literal in a library, which is never unloaded."""
    return ctypes.string_at(address).decode()


@functools.cache
def _kernel(address: int) -> tuple[str, Direction]:
    return kernel_and_direction(
        _text(address).removeprefix("hmc_").removesuffix("_forward").replace("moe", "moe_ffn")
    )
