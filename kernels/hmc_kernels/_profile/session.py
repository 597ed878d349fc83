"""Turns recording on and off. It covers every thread of the process, as backward may run on others."""

import threading
from typing import Any

from hmc_kernels import _backends
from hmc_kernels._cpu import library
from hmc_kernels._profile.native import Buffers
from hmc_kernels._profile.opaque import Timed
from hmc_kernels._profile.spans import Span, now
from hmc_kernels._profile.timeline import Timeline

active: "Session | None" = None
_lock = threading.Lock()


class Session:
    """A context manager, after which `spans` and `dropped` are complete.

    Attributes:
        notes: What could not be seen, and why.
    """

    def __init__(self, capacity: int) -> None:
        self.timeline = Timeline(capacity)
        self.notes: dict[str, None] = {}
        self.spans: list[Span] = []
        self.start = self.end = self.dropped = 0
        self._capacity = capacity
        self._buffers: Buffers | None = None

    def _intercept(self, name: str, backend: Any) -> Any:
        return backend if name == "cpu" else Timed(name, backend, self.timeline)

    def __enter__(self) -> "Session":
        global active
        with _lock:
            if active is not None:
                raise RuntimeError("a profile is already being recorded in this process: end it first")
            if handle := library.active().handle:
                self._buffers = Buffers(handle, self._capacity)
            _backends.interceptors.insert(0, self._intercept)  # innermost, so that it times no dump
            active = self
        self.start = now()
        return self

    def __exit__(self, *_: object) -> None:
        global active
        with _lock:
            buffers, self._buffers = self._buffers, None
            if buffers:
                buffers.stop()
            _backends.interceptors.remove(self._intercept)
            active = None
        self.timeline.finish()
        self.end = now()
        self.spans = self.timeline.spans() + (buffers.spans() if buffers else [])
        self.spans.sort(key=lambda span: (span.start - span.wait, -span.end))
        self.dropped = self.timeline.dropped + (buffers.dropped if buffers else 0)


def note(message: str) -> None:
    if active is not None:
        active.notes[message] = None
