"""Several examples to a row."""

import bisect
import collections
import uuid
from collections.abc import Iterator

import datasets
import numpy as np
import pyarrow.compute as pc

from hmc_hf._finetune.data import storage
from hmc_hf._finetune.data.rows import DataError

BATCH_TOKENS = 2**21


def best_fit(lengths: np.ndarray, max_length: int) -> np.ndarray:
    """The row of each example. The longest goes first, each to the fullest row that has room for it."""
    order = np.argsort(-lengths, kind="stable")
    rows_with: dict[int, list[int]] = collections.defaultdict(list)  # by the room that is left
    rooms: list[int] = []  # its keys that have rows, sorted: at most max_length, however many rows there are
    rows, count = [], 0
    for length in lengths[order].tolist():
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            room, row, count = max_length, count, count + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        rows.append(row)
        if not rows_with[room - length]:
            bisect.insort(rooms, room - length)
        rows_with[room - length].append(row)
    return np.array(rows, np.int64)[np.argsort(order)]


def pack(dataset: datasets.Dataset, max_length: int) -> datasets.Dataset:
    """Rows of at most `max_length` tokens, with `position_ids` that restart at each example.

    No example is split, and within a row they keep their order. The rows with the longest examples come
    first, so shuffle them.
    """
    tables = dataset.select_columns(["input_ids", "labels"]).with_format("arrow")

    def batches() -> Iterator[tuple[slice, datasets.table.Table]]:
        size = max(1, BATCH_TOKENS // max(1, max_length))
        return ((slice(at, at + size), tables[at : at + size]) for at in range(0, len(tables), size))

    lengths = np.zeros(len(dataset), np.int64)
    for part, table in batches():
        lengths[part] = pc.list_value_length(table["input_ids"]).to_numpy()
    if lengths.max(initial=0) > max_length:
        raise DataError(
            f"Example {lengths.argmax() + 1} has {lengths.max():,} tokens, and a row holds {max_length:,}. "
            "Load and pack with the same --max-length."
        )
    rows = best_fit(lengths, max_length)
    order = np.argsort(rows, kind="stable")
    starts = np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]

    columns = {name: storage.zeros(int(lengths.sum())) for name in ("input_ids", "labels", "position_ids")}
    for part, table in batches():
        own = lengths[part]
        positions = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
        places = np.repeat(starts[part], own) + positions
        columns["position_ids"][places] = positions
        for name in table.column_names:
            columns[name][places] = pc.list_flatten(table[name]).to_numpy()
    return storage.as_dataset(columns, np.bincount(rows, lengths).astype(np.int64), uuid.uuid4().hex)
