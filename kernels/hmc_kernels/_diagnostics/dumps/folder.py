"""Puts dumps in a folder that other ranks and runs may share, up to a size."""

import itertools
import os
import re
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hmc_kernels._core.quantized import Weight
from hmc_kernels._core.records import tensors_in
from hmc_kernels._diagnostics.dumps import files
from hmc_kernels._options import require_counts

_LONGEST_LAYER = 120  # characters in a file's name


class NotSavedError(Exception):
    """The message says why, and what to do."""


class Folder:
    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        require_counts(max_bytes=max_bytes)
        self.path, self.paths = Path(path).expanduser().absolute(), list[Path]()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and dumps need a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise PermissionError(f"{self.path} cannot be written to: choose another folder for the dumps")
        self._max_bytes, self._used, self._lock = max_bytes, 0, threading.Lock()
        self._numbers: Iterator[int] | None = None

    def require_room_for(self, operands: list[Weight]) -> None:
        self._require_room(sum(tensor.nbytes for tensor in tensors_in(operands)))

    def _require_room(self, size: int) -> None:
        if self._used + size > self._max_bytes:
            raise NotSavedError(
                f"it needs at least {size:,} bytes, and {self._used:,} of max_bytes={self._max_bytes:,} are "
                "used: raise max_bytes"
            )

    def _claim(self, facts: dict[str, Any]) -> Path:
        """Creates an empty file whose name nothing had. A rank's names sort in the order of its calls."""
        rank = f"rank{facts['rank']}-"
        if self._numbers is None:
            earlier = (re.match(rf"{rank}(\d+)-", path.name) for path in self.path.iterdir())
            self._numbers = itertools.count(max((int(found[1]) + 1 for found in earlier if found), default=0))
        layer = re.sub(r"[^\w.]", "_", facts["layer"] or "", flags=re.ASCII)[-_LONGEST_LAYER:]
        task = "" if facts["task"] is None else f"task{facts['task']}"
        words = (layer, facts["kernel"], facts["direction"], str(facts["invocation"]), task)
        while True:
            path = self.path / f"{rank}{next(self._numbers):05}-{'-'.join(filter(None, words))}{files.SUFFIX}"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path

    def save(self, facts: dict[str, Any], entries: list[files.Entry]) -> Path:
        with self._lock:
            self.require_room_for([entry.copy for entry in entries])
            staged = self.path / f".{uuid.uuid4().hex}.partial"
            try:
                files.write(staged, facts, entries)
                self._require_room(size := staged.stat().st_size)
                with staged.open("rb") as file:
                    os.fsync(file.fileno())
                path = self._claim(facts)
                staged.chmod(path.stat().st_mode)  # safetensors ignores the umask
                staged.replace(path)
            except (OSError, SafetensorError) as error:
                raise NotSavedError(f"writing to {self.path} failed: {error}") from error
            finally:
                staged.unlink(missing_ok=True)
            self._used += size
            self.paths.append(path)
            return path
