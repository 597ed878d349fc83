"""Datasets in temporary files that have no name.

No cache can go stale, no two processes share a path, and a process that is killed leaves nothing behind.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

import datasets
import numpy as np
import pyarrow as pa

from hmc_hf._finetune.data.rows import DataError


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise DataError(
            f"The tokens cannot be written to {tempfile.gettempdir()} ({error}). "
            "Set TMPDIR to a folder with more room."
        ) from error


def mapped(file: IO[bytes]) -> np.ndarray:
    """The file's int32 values, which outlive its closing."""
    file.flush()
    return np.memmap(file, np.int32, "r+") if file.tell() else np.empty(0, np.int32)


def zeros(count: int) -> np.ndarray:
    with scratch_file() as file:
        # Written out, since a full disk under a sparse mapping kills the process with SIGBUS.
        for start in range(0, count, 2**20):
            file.write(bytes(4 * min(2**20, count - start)))
        return mapped(file)


def as_dataset(columns: dict[str, np.ndarray], lengths: np.ndarray, fingerprint: str) -> datasets.Dataset:
    """Cuts each flat column into rows of these lengths, without a copy."""
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int64())
    table = pa.table({name: pa.LargeListArray.from_arrays(offsets, flat) for name, flat in columns.items()})
    return datasets.Dataset(table, fingerprint=fingerprint)  # or it would pickle the table to make one
