"""Transfers between ranks, which run beside the kernels."""

import torch

from hmc_kernels._diagnostics.profile.spans import Direction, Span
from hmc_kernels._diagnostics.profile.timeline import Timeline, track_of

KERNEL = "transfer"


class CommSpan:
    """Made just before the launch. `launched` follows that, and `waiting` and `arrived` flank the wait."""

    def __init__(
        self, timeline: Timeline, device: torch.device, backend: str, stage: str, backward: bool, lane: int
    ) -> None:
        direction: Direction = "backward" if backward else "forward"
        invocation = timeline.next_invocation(f"{KERNEL} {stage} {lane}", direction)
        self._span = Span(
            "stage", backend, KERNEL, direction, invocation, track_of(device), 0, 0, stage, lane
        )
        self._timeline, self._device = timeline, device
        self._start = self._waiting = timeline.moment(device)

    def launched(self) -> None:
        self._waiting = self._timeline.moment(self._device)
        self._timeline.add(self._span, self._start, self._waiting)

    def waiting(self) -> None:
        self._waiting = self._timeline.moment(self._device)

    def arrived(self, size: int) -> None:
        """`size` is the bytes that went to other ranks and came from them."""
        end, span = self._timeline.moment(self._device), self._span
        self._timeline.add(span, self._waiting, end, waiting=True)
        track = f"{span.stage} {span.task}".replace("_grad", "")
        self._timeline.add(span._replace(role="flight", track=track, bytes=size), self._start, end)
