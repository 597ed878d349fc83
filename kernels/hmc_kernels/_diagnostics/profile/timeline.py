"""Spans that are timed from Python. On an accelerator events time them, so that no call waits."""

from collections import Counter
from typing import Any

import torch

from hmc_kernels._diagnostics.profile.spans import Span, now

#: A reading of the clock, or an event and its device.
Moment = int | tuple[Any, torch.device]


class Timeline:
    def __init__(self, capacity: int) -> None:
        self.dropped = 0
        self._capacity = capacity
        self._entries: list[tuple[Span, Moment, Moment, bool]] = []
        self._origins: dict[torch.device, tuple[Any, int]] = {}
        self._invocations = Counter[tuple[str, str]]()

    def next_invocation(self, kernel: str, direction: str) -> int:
        self._invocations[kernel, direction] += 1
        return self._invocations[kernel, direction] - 1

    def moment(self, device: torch.device) -> Moment:
        """When the work that is queued on the device so far ends."""
        if device.type == "cpu":
            return now()
        if device not in self._origins:  # the one wait, which ties the device's clock to ours
            (origin := _event(device)).synchronize()
            self._origins[device] = origin, now()
        return _event(device), device

    def add(self, span: Span, start: Moment, end: Moment, waiting: bool = False) -> None:
        """The span gets these times. With `waiting`, they are those of its wait."""
        if len(self._entries) < self._capacity:
            self._entries.append((span, start, end, waiting))
        else:
            self.dropped += 1

    def finish(self) -> None:
        for device in self._origins:
            torch.accelerator.synchronize(device)

    def spans(self) -> list[Span]:
        spans = []
        for span, first, last, waiting in self._entries:
            try:
                start, end = self._times(first, last)
            except RuntimeError:  # an event that went into a captured graph has no time
                self.dropped += 1
                continue
            spans.append(
                span._replace(start=end if waiting else start, end=end, wait=(end - start) * waiting)
            )
        return spans

    def _times(self, first: Any, last: Any) -> tuple[int, int]:
        if isinstance(first, int):
            return first, last
        origin, time = self._origins[first[1]]
        # Milliseconds come as float32, so a length is not taken as the difference of two long times.
        start = time + round(origin.elapsed_time(first[0]) * 1e6)
        return start, start + round(first[0].elapsed_time(last[0]) * 1e6)


def _event(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(device))
    return event


def track_of(device: torch.device) -> int | str:
    return 0 if device.type == "cpu" else str(device)
