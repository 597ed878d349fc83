"""The table by stage. Its rows add up to the time that the profile took."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from hmc_hf import _machine
from hmc_hf._profiling import limits
from hmc_hf._table import format_table
from hmc_kernels._diagnostics.profile.spans import STEP, Span
from hmc_kernels._diagnostics.profile.transfers import KERNEL as TRANSFER

ALL, WHOLE_CALL, ENDS, OUTSIDE = "(all)", "(whole call)", "(start and finish)", "(outside)"
BETWEEN = "(between its kernels)"


@dataclass(frozen=True)
class Stage:
    """One stage of one kernel, over all its calls.

    Attributes:
        direction: "forward", "backward", or "either" for a kernel that serves both.
        calls: Those of the kernel.
        seconds: The stage's part of the elapsed time: its workers' time, divided by their number.
        waiting: The same for the time before its tasks' inputs were ready.
        flop: The arithmetic that it did, or 0 where that is not counted.
        bytes: Those of the operands that it read and wrote, or 0 likewise.
    """

    kernel: str
    direction: str
    stage: str
    backend: str
    calls: int
    seconds: float
    waiting: float
    flop: float = 0
    bytes: float = 0
    _device: str = field(default="cpu", repr=False)
    _dtype: torch.dtype = field(default=torch.float32, repr=False)
    _in_flight: float = field(default=0, repr=False)


def _row(name: str, spans: list[Span], calls: int) -> Stage:
    first, flights = spans[0], [span for span in spans if span.role == "flight"]
    timed = [span for span in spans if span.role != "flight"]
    return Stage(
        first.kernel,
        first.direction,
        name,
        first.backend,
        calls,
        sum((span.end - span.start + span.trigger) / span.team for span in timed) / 1e9,
        sum(span.wait / span.team for span in timed) / 1e9,
        sum(span.flop for span in spans),
        sum(span.bytes for span in spans),
        first.track if first.role == "call" and isinstance(first.track, str) else "cpu",
        max(spans, key=lambda span: span.flop).dtype,
        _covered(flights) / 1e9,
    )


def _covered(spans: Iterable[Span]) -> int:
    """The time in which any of them ran. They come in the order of their starts."""
    total = reached = 0
    for span in spans:
        total += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def _kernel_rows(spans: list[Span]) -> list[Stage]:
    calls = [span for span in spans if span.role == "call"]
    count = len({span.invocation for span in spans})
    if spans[0].backend != "cpu" and calls:
        return [_row(WHOLE_CALL, calls, count)]
    by_stage = defaultdict(list)
    for span in spans:
        if span.role != "call":
            by_stage[span.stage or ALL].append(span)
    rows = [_row(name, own, count) for name, own in by_stage.items()]
    if calls:
        rest = max(0, _row(ENDS, calls, count).seconds - _total(rows))
        rows.append(Stage(calls[0].kernel, calls[0].direction, ENDS, "cpu", count, 0, rest))
    return rows


def _total(rows: Iterable[Stage]) -> float:
    return sum(row.seconds + row.waiting for row in rows)


def summarise(spans: Iterable[Span], seconds: float) -> tuple[Stage, ...]:
    """The slowest kernel comes first, and its stages in the order in which they began."""
    by_kernel = defaultdict(list)
    for span in spans:
        by_kernel[span.kernel, span.direction, span.backend].append(span)
    launches = by_kernel.pop((STEP, "forward", "cpu"), [])
    kernels = sorted(map(_kernel_rows, by_kernel.values()), key=_total, reverse=True)
    rows = [row for own in kernels for row in own]
    if launches:
        calls = [
            span
            for own in by_kernel.values()
            for span in own
            if span.role == "call" and span.backend == "cpu"
        ]
        starts = [launch.start for launch in launches]
        inside = (
            c
            for c in calls
            if c.start >= starts[0] and c.end <= launches[bisect_right(starts, c.start) - 1].end
        )
        between = sum(launch.end - launch.start for launch in launches) - sum(c.end - c.start for c in inside)
        rows.append(Stage(STEP, "forward", BETWEEN, "cpu", len(launches), 0, max(0, between) / 1e9))
    return (*rows, Stage(OUTSIDE, "", "", "", 0, max(0, seconds - _total(rows)), 0))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _rates(row: Stage, measured: dict[str, str]) -> list[str]:
    """Each rate, and its share of the limit. `measured` collects the limits."""
    if row.kernel == TRANSFER:
        return ["", "", _number(row.bytes / row._in_flight / 1e9) if row._in_flight else "", ""]
    cells, device = [], torch.device(row._device)
    for amount, unit in ((row.flop, "GFLOP/s"), (row.bytes, "GB/s")):
        if not amount or not row.seconds:
            cells += ["", ""]
            continue
        cells.append(_number(amount / row.seconds / 1e9))
        name = "reading" if unit == "GB/s" else f"{str(row._dtype).removeprefix('torch.')} products"
        name += f" on {_machine.device_name(device)}" if device.type != "cpu" else ""
        if measured.get(name) == "no memory to measure":
            cells.append("")
            continue
        try:
            limit = limits.read_rate(device) if unit == "GB/s" else limits.matmul_rate(device, row._dtype)
        except (RuntimeError, MemoryError) as error:
            if "memory" not in f"{error!r}".lower():
                raise
            measured[name] = "no memory to measure"
            cells.append("")
        else:
            measured[name] = f"{_number(limit / 1e9)} {unit}"
            cells.append(f"{amount / row.seconds / limit:.0%}")
    return cells


def table(rows: Sequence[Stage], seconds: float) -> str:
    measured: dict[str, str] = {}
    lines, last = [], None
    for row in rows:
        kernel = (
            row.kernel,
            row.direction.replace("either", ""),
            "" if row.backend == "cpu" else row.backend,
        )
        label = [" ".join(filter(None, kernel)), f"{row.calls:,}" if row.calls else ""]
        times = [_number(time * 1e3) if time else "" for time in (row.seconds, row.waiting)]
        share = f"{(row.seconds + row.waiting) / seconds:.1%}"
        stage = "Python, torch and other libraries" if row.kernel == OUTSIDE else row.stage
        lines.append([*(["", ""] if kernel == last else label), stage, *times, share, *_rates(row, measured)])
        last = kernel
    header = ("kernel", "calls", "stage", "ms", "waiting", "share", "GFLOP/s", "of limit", "GB/s", "of limit")
    text = format_table(header, lines)
    if measured:
        found = "; ".join(f"{name}, {rate}" for name, rate in sorted(measured.items()))
        text += f"\n\nThe limits are torch's best rates here: {found}."
    return text
