"""Parquet files, and the tables of `datasets`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from hmc_hf._finetune.data.layouts import KNOWN_COLUMNS
from hmc_hf._finetune.data.messages import column_name
from hmc_hf._finetune.data.rows import ROW_LIMIT, DataError, Notes, Row, too_large

BATCH_ROWS = 64


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, which a template would print."""
    if isinstance(value, dict):
        kept = ("content", "value") if "role" in value or "from" in value else ()  # an empty message
        return {key: without_nulls(one) for key, one in value.items() if one is not None or key in kept}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def used_columns(names: list[str]) -> list[str]:
    """The others may be images or embeddings, and are never read."""
    return [name for name in names if column_name(name) in KNOWN_COLUMNS]


def table_rows(name: str, columns: list[str], batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for values in batch.select(used_columns(columns)).to_pylist():
            number += 1
            where = f"{name}, row {number}"
            if characters(values) > ROW_LIMIT:
                raise too_large(where)
            yield Row(where, {column: without_nulls(values.get(column)) for column in columns})


def read_parquet(path: Path, notes: Notes) -> Iterator[Row]:
    try:
        with parquet.ParquetFile(path) as file:
            columns = file.schema_arrow.names
            batches = file.iter_batches(BATCH_ROWS, columns=used_columns(columns))
            yield from table_rows(str(path), columns, batches)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError(f"{path} cannot be read as Parquet ({error}). Copy or export it again.") from error


def read_dataset(name: str, dataset: Any) -> Iterator[Row]:
    return table_rows(name, dataset.column_names, dataset.with_format("arrow").iter(BATCH_ROWS))
