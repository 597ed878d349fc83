"""Limits for work whose cost a file decides. They hold for the whole process, so only commands set them."""

import contextlib
import resource
import signal
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def memory(more_bytes: int) -> Iterator[None]:
    """An allocation past it fails at once. Only Linux enforces it."""
    previous = resource.getrlimit(resource.RLIMIT_DATA)
    used = psutil.Process().memory_info()
    wanted = getattr(used, "data", used.vms) + more_bytes
    limit = wanted if previous[0] == resource.RLIM_INFINITY else min(wanted, previous[0])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, previous)


@contextlib.contextmanager
def processor_time(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TimeoutError(f"it ran past the limit of {seconds:g} seconds")

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
