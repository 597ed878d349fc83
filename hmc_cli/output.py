"""How a command fails."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO


class CommandError(Exception):
    """It is shown as one message, without a traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class OutputError(OSError):
    """Standard output is closed or full."""


class Output:
    """Names standard output in its errors, which otherwise look like any file's."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[..., Any], *text: str) -> Any:
        try:
            return action(*text)
        except OSError as error:
            with contextlib.suppress(OSError), Path(os.devnull).open("w") as sink:
                os.dup2(sink.fileno(), self._stream.fileno())  # or Python's last flush would fail too
            raise OutputError(f"could not write to standard output ({error.strerror})") from error

    def write(self, text: str) -> int:
        return self._attempt(self._stream.write, text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)
