"""What every reader yields, raises and reports."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

#: In characters. About a million tokens, and a tokenizer needs several hundred bytes for each.
ROW_LIMIT = 4_000_000


class DataError(ValueError):
    """Data that cannot be trained on."""


class RowError(Exception):
    """A fault in a row, from code that does not know where the row is."""


class Row(NamedTuple):
    where: str  # "train.jsonl, line 7"
    fields: Any


class Notes:
    """Remarks for the user, each made once however many rows give rise to it."""

    def __init__(self) -> None:
        self.first: dict[str, str | None] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.ignored: dict[str, set[str]] = {}

    def say(self, remark: str) -> None:
        self.first.setdefault(remark, None)

    def count(self, remark: str, where: str) -> None:
        self.first.setdefault(remark, where)
        self.counts[remark] += 1

    def ignore(self, remark: str, names: Iterable[str]) -> None:
        self.ignored.setdefault(remark, set()).update(names)

    def lines(self) -> list[str]:
        remarks = [
            remark if where is None else f"{remark}: {self.counts[remark]:,} (first: {where})"
            for remark, where in self.first.items()
        ]
        ignored = ((remark, sorted(map(repr, names))) for remark, names in self.ignored.items() if names)
        return remarks + [f"{remark}: {listed(names, 30)}" for remark, names in ignored]


def too_large(where: str) -> DataError:
    return DataError(
        f"{where}: the row is over the limit of {ROW_LIMIT:,} characters. "
        "Split it into several rows, or close a quote that was left open."
    )


def listed(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name if len(name) <= 80 else name[:77] + "..." for name in names[:limit]) + more
