"""What every reader yields, raises and reports."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

#: In characters. About a million tokens, and a tokenizer needs several hundred bytes for each.
ROW_LIMIT = 4_000_000
#: Of the lists and objects in a conversation.
DEPTH_LIMIT = 100
#: A compressed file may hold this many bytes, and this many more for each of its own.
EXPANDED, EXPANDED_PER_BYTE = 32_000_000, 500


class DataError(ValueError):
    """Data that cannot be trained on."""


class RowError(Exception):
    """A fault in a row, from code that does not know where the row is."""


class Row(NamedTuple):
    where: str  # "train.jsonl, line 7"
    fields: Any
    is_whole: bool = True  # or else only the known columns have their values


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


def check_expansion(name: object, size: int, expanded: int) -> None:
    if expanded > (limit := EXPANDED + EXPANDED_PER_BYTE * size):
        raise DataError(
            f"{name} has {size:,} bytes, and expands past their limit of {limit:,}. "
            "If it is meant to repeat itself so much, save it as JSON Lines without compression."
        )


def size_of(value: object, depth: int = 0) -> int:
    """About the length of its JSON."""
    if isinstance(value, str):
        return len(value) + 4
    if not isinstance(value, dict | list | tuple):
        return 4
    if depth > DEPTH_LIMIT:
        raise RowError(f"lists and objects are nested over {DEPTH_LIMIT} deep. Flatten them.")
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return 4 + sum(size_of(one, depth + 1) for one in inside)


def printable(text: str) -> str:
    """With Python's escapes for whatever a terminal would obey or not show."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def listed(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name if len(name) <= 80 else name[:77] + "..." for name in names[:limit]) + more
