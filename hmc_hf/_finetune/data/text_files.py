"""Bytes to lines."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from hmc_hf._finetune.data.rows import ROW_LIMIT, DataError, check_expansion, too_large

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
#: UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def measure(path: Path) -> None:
    """Decompressing is quick beside tokenizing, so a file that expands too far is refused before its rows."""
    if opener := COMPRESSED.get(path.suffix.lower()):
        with readable(path), opener(path, "rb") as file:
            size = path.stat().st_size
            while file.read(2**20):
                check_expansion(path, size, file.tell())


@contextlib.contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, MemoryError, zlib.error, lzma.LZMAError) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Check its name and permissions, or copy it again."
        ) from error


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every line end reads as "\\n". A byte that is not UTF-8 reads as a surrogate, for its row to refuse."""
    with readable(path), COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        head = file.peek(64)[:64]
        encoding = next((name for name, marks in MARKS.items() if head.startswith(marks)), "utf-8-sig")
        if encoding == "utf-8-sig" and 4 * head.count(0) > len(head):  # UTF-16 without a mark
            raise DataError(f"{path}, line 1: this is not UTF-8 text. Save the file as UTF-8.")
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, with their ends."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(ROW_LIMIT + 2), ""), 1):
            if len(line) - line.endswith("\n") > ROW_LIMIT:
                raise too_large(f"{path}, line {number}")
            yield number, line.removeprefix("\ufeff")  # files joined by `cat` keep their marks
