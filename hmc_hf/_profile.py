"""`profile`: where the time of a piece of code goes, stage by stage, and where its tokens go."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch import Tensor, nn

from hmc_cli.options import MAX_RECORDS
from hmc_hf import _machine
from hmc_hf._profiling import files, routing, stages, trace
from hmc_hf._report import check_model
from hmc_kernels._backends.cpu import library
from hmc_kernels._diagnostics.profile.session import Session
from hmc_kernels._diagnostics.profile.spans import Span, now
from hmc_kernels._options import require_counts


@dataclass(frozen=True)
class _Recorded:
    rank: int
    ranks: int
    machine: str
    start: int
    end: int
    epoch: int  # added to a span's time, it gives the time of day, on which several machines agree
    spans: list[Span]
    dropped: int
    notes: tuple[str, ...]
    load: dict[str, Tensor]


class Profile:
    """What `profile` recorded, once its block has ended. It prints as a table."""

    def __init__(self) -> None:
        self._found: _Recorded | None = None

    @property
    def _recorded(self) -> _Recorded:
        if self._found is None:
            raise RuntimeError("this profile is still being recorded: read it after its `with` block")
        return self._found

    @property
    def seconds(self) -> float:
        """How long the block took."""
        return (self._recorded.end - self._recorded.start) / 1e9

    @functools.cached_property
    def rows(self) -> tuple[stages.Stage, ...]:
        """One for each stage, and last one for the time outside the kernels."""
        return stages.summarise(self._recorded.spans, self.seconds)

    @property
    def dropped(self) -> int:
        """The records for which there was no room."""
        return self._recorded.dropped

    @property
    def expert_load(self) -> dict[str, Tensor]:
        """For each expert block by name, how many of this process's tokens went to each expert."""
        return self._recorded.load

    def _table(self) -> str:
        found = self._recorded
        rank = f"rank {found.rank}, " if found.ranks > 1 else ""
        heading = f"{files.MARK}: {rank}{self.seconds:.4g} s on {found.machine}"
        return "\n".join((heading, "", stages.table(self.rows, self.seconds), *found.notes))

    def __repr__(self) -> str:
        if self._found is None:
            return "This profile is still being recorded."
        return _text([self._table()], self.expert_load)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write trace.json, profile.txt and expert_load.png there, and return their paths.

        Ranks after the first put their number in the names, as in trace.rank1.json. An earlier profile's
        files are replaced. Any other file of such a name is a `FileExistsError`.
        """
        rank = self._recorded.rank
        paths = files.claim(Path(folder), f".rank{rank}" if rank else "")
        return write([self], [self._table()], paths)[1]


def _text(tables: list[str], load: dict[str, Tensor]) -> str:
    return "\n\n".join([*tables, routing.describe(load)] if load else tables)


def write(profiles: Sequence[Profile], tables: list[str], paths: list[Path]) -> tuple[str, list[Path]]:
    """Joins the profiles of several ranks. Returns the text, and the paths that were written."""
    ranks = [one._recorded for one in profiles]
    load: dict[str, Tensor] = {}
    for name, counts in itertools.chain.from_iterable(rank.load.items() for rank in ranks):
        load[name] = counts + load.get(name, 0)
    origin = min(rank.start + rank.epoch for rank in ranks)
    events = (trace.events(rank.spans, rank.rank, origin - rank.epoch) for rank in ranks)
    details = {
        "version": 1,
        "origin_unix_ns": str(origin),
        "dropped": sum(rank.dropped for rank in ranks),
        "notes": list(dict.fromkeys(note for rank in ranks for note in rank.notes)),
        "expert_load": {name: counts.tolist() for name, counts in load.items()},
    }
    text = _text(tables, load)
    return text, files.write(paths, itertools.chain.from_iterable(events), details, text, load)


def _notes(session: Session, totals: dict[str, Tensor | None] | None) -> Iterator[str]:
    if not session.spans and not session.dropped:
        yield "No kernel of hmc_hf ran. Is the model patched?"
    for backend in sorted({span.backend for span in session.spans if span.role == "call"} - {"cpu"}):
        yield f"The {backend} backend cannot see inside its kernels, so each of its calls is one span."
    if session.dropped:
        yield (
            f"{session.dropped:,} records were dropped, so their time counts as outside the kernels or as "
            "waiting: raise max_records, or profile less."
        )
    if totals is not None and not totals:
        yield "The model has no expert blocks, so there is no expert load."
    if unseen := [name for name, counts in (totals or {}).items() if counts is None]:
        yield (
            f"There is no load for {len(unseen)} expert blocks, such as {unseen[0]}: they did not run, ran "
            "compiled, or are not given expert ids."
        )
    yield from session.notes


def _collect(session: Session, tallies: dict[str, routing.Tally] | None) -> _Recorded:
    totals = None if tallies is None else {name: tally.total() for name, tally in tallies.items()}
    place = (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )
    machine = f"{_machine.processor()}, {library.active().name or 'no'} build"
    load = {name: counts for name, counts in (totals or {}).items() if counts is not None}
    times = (session.start, session.end, time.time_ns() - now())
    return _Recorded(
        *place, machine, *times, session.spans, session.dropped, tuple(_notes(session, totals)), load
    )


@contextlib.contextmanager
def profile(model: nn.Module | None = None, *, max_records: int = MAX_RECORDS) -> Iterator[Profile]:
    """Record every kernel that this process runs within the `with` block. Results do not change.

    Args:
        model: If given, the tokens that go to each of its experts are counted too.
        max_records: The room in each worker's buffer, at about 100 bytes a record. Further records are
            dropped and counted.
    """
    if model is not None:
        check_model(model)
    require_counts(max_records=max_records)
    result, session = Profile(), Session(max_records)
    with contextlib.nullcontext() if model is None else routing.counting(model) as tallies:
        try:
            with session:
                yield result
        finally:
            if session.end:
                result._found = _collect(session, tallies)
