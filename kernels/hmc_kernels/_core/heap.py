"""glibc keeps freed tensors that lie between small, lasting allocations, and seldom uses them again."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    """Gives them back to the system."""
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))
