"""A profile as Chrome trace events, in microseconds."""

from collections.abc import Iterable, Iterator
from typing import Any

from hmc_kernels._diagnostics.profile.spans import Span

_FIRST_NAMED_TRACK = 10_000  # beyond any worker's number


def _metadata(kind: str, rank: int, name: str, **track: int) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": rank, **track, "args": {"name": name}}


def events(spans: Iterable[Span], rank: int, origin: int) -> Iterator[dict[str, Any]]:
    """`origin` is the reading of the spans' clock at which the trace's time is 0."""
    yield _metadata("process_name", rank, f"rank {rank}")
    tracks: dict[int | str, int] = {}
    for span in spans:
        if (track := span.track) not in tracks:
            tracks[track] = track if isinstance(track, int) else _FIRST_NAMED_TRACK + len(tracks)
            name = f"worker {track}" if isinstance(track, int) else track
            yield _metadata("thread_name", rank, name, tid=tracks[track])
        args: dict[str, Any] = {"kernel": span.kernel, "direction": span.direction, "backend": span.backend}
        args |= {"invocation": span.invocation, "task": span.task, "owner": span.owner}
        whole = f"{span.kernel}_backward" if span.direction == "backward" else span.kernel
        name = span.stage or whole
        parts = [
            (f"wait for {name}", "wait", span.start - span.wait, span.start),
            (name, "compute" if span.role == "stage" else span.role, span.start, span.end),
        ]
        for label, category, start, end in parts:
            if start == end and (category == "wait" or span.wait):
                continue
            work = {"flop": span.flop, "bytes": span.bytes, "trigger_us": span.trigger / 1e3}
            yield {
                "ph": "X",
                "name": label,
                "cat": category,
                "pid": rank,
                "tid": tracks[track],
                "ts": (start - origin) / 1e3,
                "dur": (end - start) / 1e3,
                "args": args if category == "wait" else args | {key: n for key, n in work.items() if n},
            }
