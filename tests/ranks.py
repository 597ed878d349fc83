"""Runs a function in several real processes, as torchrun would, under a timeout.

They fork from a server that has done the slow imports once.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


class Ended(NamedTuple):
    codes: list[int]
    output: str


@contextlib.contextmanager
def reserved_port():
    """The system gives it to nobody else meanwhile. torch's store can listen on it, since this does not."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _enter(environment, log, timeout, function, args):
    import torch

    os.environ.update(environment)
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    faulthandler.dump_traceback_later(timeout - 2, file=2)
    sys.exit(function(*args))


def start(count, function, *args, environment=None, timeout=90):
    """No process is stopped when another fails, so each must end by itself."""
    shared = {"OMP_NUM_THREADS": "1", **(environment or {})}
    with tempfile.NamedTemporaryFile() as log, reserved_port() as port:
        if count > 1:
            shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        processes = []
        for rank in range(count):
            own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if count > 1 else {}
            processes.append(
                _CONTEXT.Process(target=_enter, args=(shared | own, log.name, timeout, function, args))
            )
            processes[-1].start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        output = Path(log.name).read_text()
    assert None not in codes, f"a process was still running after {timeout} s:\n{output}"
    return Ended(codes, output)


def run(count, function, *args, **options):
    codes, output = start(count, function, *args, **options)
    assert not any(codes), output
    return output
