"""A file of weights that stays open, and gives the bytes that it had then or an error. It maps nothing."""

import json
import mmap
import os
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hmc_hf._errors import CheckpointError
from hmc_kernels._core.expert_cache import is_direct
from hmc_patches.compat.torch import offset_in_file

#: A direct read takes whole sectors, into memory that is aligned likewise. Small ones are not worth it.
_SECTOR, _LEAST_DIRECT, _MOST_DIRECT = 1 << 12, 1 << 16, 1 << 21


class _Buffer(threading.local):
    def __init__(self) -> None:
        self.bytes = np.frombuffer(mmap.mmap(-1, _MOST_DIRECT, mmap.MAP_PRIVATE), np.uint8)


_buffer = _Buffer()


class Span(NamedTuple):
    dtype: str  # as the file names it
    shape: tuple[int, ...]
    start: int


class OpenFile:
    """
    Attributes:
        spans: Of each tensor that lies in one piece.
    """

    def __init__(self, path: str, is_pickled: bool) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._seen = self._look()
        self._direct: int | None = None
        with open(self._descriptor, "rb", closefd=False) as file:
            if is_pickled:
                tensors = torch.load(file, map_location="meta", weights_only=True)
                self.spans = {
                    key: Span(str(tensor.dtype), tuple(tensor.shape), start)
                    for key, tensor in tensors.items()
                    if isinstance(tensor, Tensor)
                    and tensor.is_contiguous()
                    and (start := offset_in_file(tensor)) is not None
                }
            else:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                self.spans = {
                    key: Span(entry["dtype"], tuple(entry["shape"]), file.tell() + entry["data_offsets"][0])
                    for key, entry in header.items()
                }
        self.check()

    def _look(self) -> tuple[os.stat_result, bool]:
        """Its status, and whether its path still leads to it."""
        status = os.fstat(self._descriptor)
        return status, Path(self.path).exists() and os.path.samestat(status, Path(self.path).stat())

    def expect_random_reads(self) -> None:
        """The system then reads no more than is asked for. What follows an expert is seldom wanted next."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def allow_direct_reads(self) -> None:
        """Raises OSError where the system has no direct reads."""
        if not hasattr(os, "O_DIRECT"):
            raise OSError("this system has no O_DIRECT")
        direct = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_DIRECT)
        weakref.finalize(self, os.close, direct)
        os.preadv(direct, [_buffer.bytes[:_SECTOR].data], _SECTOR)
        self._direct = direct

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(self._seen[0], path.stat())

    def check(self) -> None:
        """Call it after reading: a writer changes the file's times before its bytes.

        A writer can set the time of modification back, but not that of the last change. That one also moves
        when the file is deleted, renamed, linked or given other permissions, which is harmless.
        """
        then, was_there = self._seen
        if (
            now := os.fstat(self._descriptor)
        ).st_ctime_ns == then.st_ctime_ns and now.st_size == then.st_size:
            return
        now, is_there = seen = self._look()
        harmless = ("st_nlink", "st_mode", "st_uid", "st_gid")
        is_explained = is_there != was_there or any(
            getattr(now, one) != getattr(then, one) for one in harmless
        )
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns) or not is_explained:
            raise self._changed(now.st_size < then.st_size)
        self._seen = seen

    def _changed(self, is_shorter: bool) -> CheckpointError:
        return CheckpointError(
            f"{self.path} has been {'truncated' if is_shorter else 'rewritten'} since the model opened it: "
            "restore it, and load the model again"
        )

    def _read_some(self, start: int, out: NDArray[np.uint8]) -> int:
        if self._direct is None or len(out) < _LEAST_DIRECT or not is_direct.get():
            return os.preadv(self._descriptor, [out.data], start)
        before = start % _SECTOR
        sectors = _buffer.bytes[: -(-(before + len(out)) // _SECTOR) * _SECTOR]
        values = sectors[: os.preadv(self._direct, [sectors.data], start - before)][
            before : before + len(out)
        ]
        out[: len(values)] = values
        return len(values)

    def read_into(self, start: int, out: Tensor) -> None:
        """`out` is contiguous."""
        rest = out.view(-1).view(torch.uint8).numpy()
        while len(rest):
            try:
                count = self._read_some(start, rest)
            except OSError as error:
                raise CheckpointError(f"{self.path} cannot be read ({error}): check its disk") from error
            if not count:
                raise self._changed(True)
            rest, start = rest[count:], start + count
        self.check()
