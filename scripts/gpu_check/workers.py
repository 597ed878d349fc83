"""Runs work in processes of its own, so that a hang or a crash of the driver costs one result."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


class WorkerError(Exception):
    """The work raised, died or ran out of time."""


def _serve(connection: Connection, work: Callable[..., Iterator[Any]], args: tuple[Any, ...]) -> None:
    try:
        for result in work(*args):
            connection.send(result)
        connection.send(None)
    except Exception as error:
        traceback.print_exc()
        connection.send(WorkerError(f"{type(error).__name__}: {error}"))


def results_of(work: Callable[..., Iterator[Any]], *args: Any, deadline: float) -> Iterator[Any]:
    """What `work(*args)` yields in a new process, until `time.monotonic()` reaches `deadline`."""
    if time.monotonic() >= deadline:
        raise WorkerError("the part had no time left for it")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(theirs, work, args))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (result := ours.recv()) is None:
                process.join(10)
                return
            if isinstance(result, WorkerError):
                raise result
            yield result
        raise WorkerError("it ran out of time")
    except EOFError:
        process.join(5)
        raise WorkerError(f"its process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join(10)


def run_python(log: Path, *arguments: str, deadline: float) -> int | None:
    """The exit status, or None if it was stopped at the `deadline`."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], cwd=ROOT, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with pytest's workers
