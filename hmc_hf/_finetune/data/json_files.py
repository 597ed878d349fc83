"""JSON Lines and JSON arrays, a row at a time and with line numbers, which `json.load` cannot give."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from hmc_hf._finetune.data.rows import ROW_LIMIT, DataError, Notes, Row, too_large
from hmc_hf._finetune.data.text_files import open_text

GAP = re.compile(r"[\s,\ufeff]*")
SCALAR_FIELD = r'"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)'
#: `{"version": 1, "data": [`, up to the first row.
WRAPPER_START = re.compile(
    rf'\{{\s*(?:{SCALAR_FIELD}\s*,\s*)*+"(data|rows|examples|records|instances|items)"\s*:\s*\[(?=\s*\{{)',
    re.IGNORECASE,
)
WRAPPER_END = re.compile(rf"(?:{SCALAR_FIELD}[\s,]*)*+\}}")
ARRAY_START, ARRAY_END = re.compile(r"\["), re.compile(r"\]")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} comes twice")
        content[key] = value
    return content


class Cursor:
    """A place in a file, with more text in view than the largest row."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line, self.exhausted = "", 0, 1, False
        self.decoder = json.JSONDecoder(object_pairs_hook=unique_keys)

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        if not self.exhausted and len(self.text) - position <= ROW_LIMIT:
            more = self.file.read(2 * ROW_LIMIT)
            self.text, self.position, self.exhausted = self.text[position:] + more, 0, not more

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.move(match.end())
        return match

    def has_more(self) -> bool:
        self.move(self.position)
        while (gap := self.take(GAP)) and gap[0]:
            pass
        return self.position < len(self.text)

    def row(self) -> Row:
        where, start = self.where, self.position
        try:
            value, end = self.decoder.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            reach = len(self.text) if error.msg.startswith("Unterminated") else error.pos
            if reach - start >= ROW_LIMIT:
                raise too_large(where) from error
            line = self.line + self.text.count("\n", start, error.pos)
            near = self.text[max(start, error.pos - 30) : error.pos + 10]
            raise DataError(
                f"{where}: the row is not valid JSON ({error.msg.removesuffix(' at')} on line {line}, "
                f"near {near!r}). Correct the row or remove it."
            ) from error
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where}: the row cannot be read ({error}). Correct it or remove it.") from error
        if end - start > ROW_LIMIT:
            raise too_large(where)
        self.move(end)
        return Row(where, value)

    def array(self) -> Iterator[Row]:
        opened = self.where
        while self.has_more():
            if self.take(ARRAY_END):
                return
            yield self.row()
        raise DataError(f"{opened}: the array that opens here never closes. Copy the whole file again.")


def read_json(path: Path, notes: Notes) -> Iterator[Row]:
    """The content decides between lines and an array, since `.json` is a common name for both."""
    with open_text(path) as file:
        cursor = Cursor(path, file)
        while cursor.has_more():
            if cursor.take(ARRAY_START):
                yield from cursor.array()
            elif wrapper := cursor.take(WRAPPER_START):
                notes.say(f"{path}: read the rows under {wrapper[1]!r}, and ignored any other key beside it")
                yield from cursor.array()
                if not (cursor.has_more() and cursor.take(WRAPPER_END)):
                    raise DataError(
                        f"{cursor.where}: the object should end after {wrapper[1]!r}. "
                        "Save the rows alone, as an array or as JSON Lines."
                    )
            else:
                yield cursor.row()
