"""Turns recording on and off. It covers every thread of the process, as backward may run on others."""

import threading

from hmc_kernels._backends.cpu import library
from hmc_kernels._core.kernel import Kernel, Out
from hmc_kernels._core.observers import Run, observers
from hmc_kernels._diagnostics.calls import NamedCall
from hmc_kernels._diagnostics.profile.native import Buffers
from hmc_kernels._diagnostics.profile.spans import Span, kernel_and_direction, now
from hmc_kernels._diagnostics.profile.timeline import Timeline, track_of

active: "Session | None" = None
_lock = threading.Lock()


class Session:
    """A context manager, after which `spans` and `dropped` are complete.

    Attributes:
        notes: What could not be seen, and why.
    """

    sees_all = False  # the CPU's kernels record themselves, bound or not

    def __init__(self, capacity: int) -> None:
        self.timeline = Timeline(capacity)
        self.notes: dict[str, None] = {}
        self.spans: list[Span] = []
        self.start = self.end = self.dropped = 0
        self._capacity = capacity
        self._buffers: Buffers | None = None

    def observe(self, backend: str, call: Kernel[Out], out: Out, run: Run) -> str | None:
        """One span for each call of a backend that cannot see inside its kernels."""
        if backend == "cpu":
            return run()
        timeline, device, names = self.timeline, call.like().device, kernel_and_direction(call.name)
        start = timeline.moment(device)
        fallback = run()
        end = timeline.moment(device)
        span = Span("call", backend, *names, timeline.next_invocation(*names), track_of(device), 0, 0)
        span = span._replace(flop=call.flop(out), bytes=call.bytes(out), dtype=NamedCall(call, out).dtype)
        timeline.add(span, start, end)
        return fallback

    def __enter__(self) -> "Session":
        global active
        with _lock:
            if active is not None:
                raise RuntimeError("a profile is already being recorded in this process: end it first")
            if handle := library.active().handle:
                self._buffers = Buffers(handle, self._capacity)
            observers.insert(0, self)  # innermost, so that it times no dump
            active = self
        self.start = now()
        return self

    def __exit__(self, *_: object) -> None:
        global active
        with _lock:
            buffers, self._buffers = self._buffers, None
            if buffers:
                buffers.stop()
            observers.remove(self)
            active = None
        self.timeline.finish()
        self.end = now()
        self.spans = self.timeline.spans() + (buffers.spans() if buffers else [])
        self.spans.sort(key=lambda span: (span.start - span.wait, -span.end))
        self.dropped = self.timeline.dropped + (buffers.dropped if buffers else 0)


def note(message: str) -> None:
    if active is not None:
        active.notes[message] = None
