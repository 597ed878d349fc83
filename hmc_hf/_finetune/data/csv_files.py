"""Tables of text, as programs and spreadsheets write them."""

import collections
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hmc_hf._finetune.data import other_jobs
from hmc_hf._finetune.data.cells import column_name
from hmc_hf._finetune.data.layouts import EXPECTED, layouts_of
from hmc_hf._finetune.data.rows import ROW_LIMIT, DataError, Notes, Row, too_large
from hmc_hf._finetune.data.text_files import read_lines

SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
#: A table of one column does not show its separator, and its writer may have left commas unquoted.
UNUSED_SEPARATOR = "\x1f"
#: How many lines of titles and comments may come before the header.
TITLE_LINES = 10
#: Two of these make the header of a file for another job, whose first row is then refused as that.
OTHER_HEADERS = {"prompt", "question", "instruction", *other_jobs.COLUMNS}


class Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in read_lines(path) if line.strip())


def as_header(number: int, line: str, separators: str, least: int = 2) -> Header | None:
    """The header is the line that names known columns, and the separator is the one that shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_LIMIT))
    for separator in separators:
        # A space that starts a completion is data, unless the header has such spaces too.
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
        names = [name.strip() for name in next(csv.reader([line], **dialect))]
        columns = set(map(column_name, names))
        if layouts_of(columns) or len(columns & OTHER_HEADERS) >= least:
            return Header(number, names, dialect)
    return None


def find_header(path: Path, notes: Notes) -> Header | None:
    lines = list(itertools.islice(filled_lines(path), TITLE_LINES + 1))
    if not lines:
        return None
    if lines[0][1].startswith("```"):
        raise DataError(f"{path}, line {lines[0][0]}: this is a Markdown fence. Remove it and the last one.")
    separators = ("\t" if ".tsv" in path.name.lower() else "") + "".join(SEPARATORS)
    # Failing all else, one such column in the first line: a file of prompts has no more.
    for (number, line), least in (*((one, 2) for one in lines), (lines[0], 1)):
        if header := as_header(number, line, separators, least):
            if number != lines[0][0]:
                notes.say(f"{path}: took line {number} for the header, and ignored the lines above it")
            if len(header.names) == 1:
                return header._replace(dialect={"delimiter": UNUSED_SEPARATOR})
            if (separator := header.dialect["delimiter"]) != separators[0]:
                notes.say(f"{path}: took {SEPARATORS[separator]} for the separator")
            return header
    number, line = lines[0]
    raise DataError(f"{path}, line {number}: {line.strip()[:80]!r} is no header of known columns. {EXPECTED}")


def records(path: Path, header: Header) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row below the header, and the line where it starts."""
    start, size = header.line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(read_lines(path), header.line, None):
            size += len(line)
            if size > ROW_LIMIT + 1:
                raise too_large(f"{path}, line {start}")
            yield line

    reader = csv.reader(lines(), strict=True, **header.dialect)
    try:
        for cells in reader:
            yield f"{path}, line {start}", cells
            start, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start}: the row's quotes do not pair up ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from error


def read_csv(path: Path, notes: Notes) -> Iterator[Row]:
    if not (header := find_header(path, notes)):
        return
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    if twice := next((name for name, count in collections.Counter(names).items() if count > 1), None):
        raise DataError(f"{path}, line {header.line}: two columns are named {twice!r}. Rename one.")
    needed = max(number for number, name in enumerate(header.names, 1) if name)
    for where, cells in records(path, header):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped):
            continue
        if stripped == header.names:
            notes.count("Repeats of the header, ignored", where)
        elif len(cells) < needed or any(stripped[len(names) :]):
            raise DataError(
                f"{where}: the header has {len(names)} cells and this row has {len(cells)}. Give it one for "
                "each column, with quotes around any that holds the separator or a line end."
            )
        else:
            yield Row(where, dict(zip(names, cells, strict=False)))
