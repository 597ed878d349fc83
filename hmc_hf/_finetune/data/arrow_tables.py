"""Parquet files, and the tables of `datasets`. Each is measured whole before its first row is made."""

import datetime
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from hmc_hf._finetune.data.arrow_sizes import sizes
from hmc_hf._finetune.data.cells import column_name
from hmc_hf._finetune.data.layouts import DECIDING_COLUMNS, KNOWN_COLUMNS
from hmc_hf._finetune.data.rows import ROW_LIMIT, DataError, Notes, Row, check_expansion, too_large

#: The most rows and about the most bytes that are decoded at once, and the most rows made into objects.
BATCH_ROWS, BATCH_BYTES, SLICE_ROWS = 65_536, 16_000_000, 64
#: What a row and a value count towards a file's expansion, beside their text: about what JSON would need.
ROW_BYTES, VALUE_BYTES = 20, 4
#: A column that only decides what becomes of a row needs no more of a value. It may be an image.
GLANCE = 1000
#: How a buffer that zstd or LZ4 compressed goes on, after its true length.
FRAMES = (0xFD2FB528, 0x184D2204)
FAILURES = (OSError, UnicodeError, OverflowError, RecursionError, pa.ArrowException)

#: Gives the record batches of these columns.
Batches = Callable[[list[str]], Iterable[pa.RecordBatch]]


def plain(value: Any) -> Any:
    """As JSON had it. Arrow gives each object in a column all the others' keys, and makes dates of text."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        value = dict(value)
    if isinstance(value, dict):
        kept = ("content", "value") if "role" in value or "from" in value else ()  # an empty message
        return {key: plain(one) for key, one in value.items() if one is not None or key in kept}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return list(map(plain, value)) if isinstance(value, list) else value


def among(names: list[str], known: set[str]) -> list[str]:
    return [name for name in names if column_name(name) in known]


def measure(name: str, batches: Iterable[pa.RecordBatch], size: int | None) -> None:
    rows = expanded = 0
    for batch in batches:
        own = sum(map(sizes, batch.columns), np.zeros(len(batch), np.int64))
        if own.max(initial=0) > ROW_LIMIT:
            raise too_large(f"{name}, row {rows + int(np.argmax(own > ROW_LIMIT)) + 1}")
        rows, expanded = rows + len(batch), expanded + int(own.sum())
        if size is not None:
            check_expansion(name, size, expanded + ROW_BYTES * rows)


def values(array: pa.Array, lengths: np.ndarray, limit: int) -> list[Any]:
    if lengths.max(initial=0) <= limit:
        return array.to_pylist()
    is_text = "string" in str(getattr(array.type, "value_type", array.type)) and not array.type.num_fields
    stand_in = "..." if is_text else ["..."]
    return [array[at].as_py() if length <= limit else stand_in for at, length in enumerate(lengths)]


def table_rows(name: str, columns: list[str], batches: Batches, size: int | None) -> Iterator[Row]:
    """Other columns may be large, and are never read. The first row has their names, to be reported."""
    known, deciding = among(columns, KNOWN_COLUMNS), among(columns, DECIDING_COLUMNS)
    if len({*known, *deciding}) < len(known + deciding):
        raise DataError(f"{name} has two columns of one name. Rename one.")
    measure(name, batches(known), size)
    number, unread = 0, dict.fromkeys(columns)
    for batch in batches(known + deciding):
        lengths = {column: sizes(batch[column]) for column in batch.schema.names}
        largest = sum(int(lengths[column].max(initial=0)) for column in known)
        step = min(SLICE_ROWS, 1 + ROW_LIMIT // (1 + largest))
        for start in range(0, len(batch), step):
            part = slice(start, start + step)
            cells = {
                column: values(batch[column][part], own[part], ROW_LIMIT if column in known else GLANCE)
                for column, own in lengths.items()
            }
            for at in range(min(step, len(batch) - start)):
                number += 1
                fields = unread | {key: plain(one[at]) for key, one in cells.items()}
                yield Row(f"{name}, row {number}", fields, is_whole=False)
                unread = {}


def leaves(file: parquet.ParquetFile, columns: list[str]) -> list[int]:
    """Parquet stores each field of a nested column as a column of its own."""
    paths = (file.schema.column(index).path for index in range(file.metadata.num_columns))
    return [index for index, path in enumerate(paths) if path.partition(".")[0] in columns]


class Plan(NamedTuple):
    """How to read a row group."""

    group: int
    shared: list[int]  # the leaves whose text stays a dictionary
    rows: int  # in a batch


def plan(file: parquet.ParquetFile, group: int, rows: int, chunks: dict[int, Any], stored: int) -> Plan:
    shared, step = [], BATCH_BYTES * rows // (1 + stored)
    for index, chunk in chunks.items():
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        has_deltas = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
        is_json = file.schema.column(index).logical_type.type == "JSON"
        if chunk.has_dictionary_page and not (has_deltas or is_json):
            shared.append(index)
        elif chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings:
            # Arrow reads these only in full, and each value may be as long as all that is stored.
            step = min(step, BATCH_BYTES * rows // (1 + chunk.total_uncompressed_size * chunk.num_values))
    return Plan(group, shared, max(1, min(step, BATCH_ROWS)))


def plans(path: Path, file: parquet.ParquetFile, columns: list[str]) -> Iterator[Plan]:
    """Refuses what the footer shows to be too much."""
    indices, texts = leaves(file, columns), set(leaves(file, among(columns, KNOWN_COLUMNS)))
    widths = {index: max(VALUE_BYTES, file.schema.column(index).length) for index in indices}
    size, rows, expanded = path.stat().st_size, 0, 0
    for number, group in enumerate(map(file.metadata.row_group, range(file.num_row_groups))):
        # Reading no rows raises for a damaged footer, on which `group.column` would abort the process.
        if indices:
            next(file.reader.iter_batches(0, [number], column_indices=indices, use_threads=False), None)
        chunks = {index: group.column(index) for index in indices}
        own = [chunk for index, chunk in chunks.items() if index in texts]
        # A character has four bytes at most.
        least = max((max(one.total_uncompressed_size // 5, one.num_values) for one in own), default=0)
        if least > ROW_LIMIT * max(1, group.num_rows):
            raise too_large(f"{path}, row {rows + 1}" + " or a later one" * (group.num_rows > 1))
        stored = sum(one.total_uncompressed_size + widths[at] * one.num_values for at, one in chunks.items())
        rows, expanded = rows + group.num_rows, expanded + stored
        check_expansion(path, size, max(expanded, ROW_BYTES * rows))
        yield plan(file, number, group.num_rows, chunks, stored)


def parquet_batches(path: Path, file: parquet.ParquetFile, columns: list[str]) -> Iterator[pa.RecordBatch]:
    options = {"metadata": file.metadata, "page_checksum_verification": True, "pre_buffer": False}
    for shared, alike in itertools.groupby(list(plans(path, file, columns)), lambda one: one.shared):
        with parquet.ParquetFile(path, read_dictionary=shared, **options) as reader:
            for group, _, rows in alike:
                for batch in reader.iter_batches(rows, [group], columns, use_threads=False):
                    batch.validate(full=True)
                    yield batch


def read_parquet(path: Path, notes: Notes) -> Iterator[Row]:
    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            batches = functools.partial(parquet_batches, path, file)
            yield from table_rows(str(path), file.schema_arrow.names, batches, path.stat().st_size)
    except FAILURES as error:
        raise DataError(f"{path} cannot be read as Parquet ({error}). Copy or export it again.") from error


def check_buffers(path: Path) -> None:
    """Arrow decompresses a whole batch at once, and has no way to ask for its size."""
    expanded = 0
    with pa.memory_map(str(path)) as file:
        for message in pa.ipc.MessageReader.open_stream(file):
            body = message.body or b""
            words = np.frombuffer(body, "<i8", len(body) // 8)
            if len(words) > 1 and words[1] & 0xFFFFFFFF in FRAMES:
                expanded += sum(map(abs, words[:-1][np.isin(words[1:] & 0xFFFFFFFF, FRAMES)].tolist()))
    check_expansion(path, path.stat().st_size, expanded)


def arrow_batches(path: Path, columns: list[str]) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            (chosen := batch.select(columns)).validate(full=True)  # a damaged offset would be followed
            yield from (chosen[start : start + BATCH_ROWS] for start in range(0, len(chosen), BATCH_ROWS))


def read_arrow(path: Path) -> Iterator[Row]:
    """A file of `save_to_disk`. `load_from_disk` would first copy each text that its rows share."""
    try:
        check_buffers(path)
        with pa.memory_map(str(path)) as file:
            names = pa.ipc.open_stream(file).schema.names
        yield from table_rows(str(path), names, functools.partial(arrow_batches, path), path.stat().st_size)
    except FAILURES as error:
        raise DataError(f"{path} cannot be read as Arrow ({error}). Copy or save it again.") from error


def read_dataset(name: str, dataset: Any) -> Iterator[Row]:
    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        tables = dataset.with_format("arrow").iter(BATCH_ROWS)
        return (batch for table in tables for batch in table.select(columns).to_batches())

    return table_rows(name, dataset.column_names, batches, None)
