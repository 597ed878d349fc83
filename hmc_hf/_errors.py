"""Turns what libraries raise on a bad file, or when memory runs out, into one message."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

import torch

_NO_MEMORY = re.compile(r"can(not|'t) allocate memory|not enough memory|out of memory|bad_alloc", re.I)
_LONGEST_CAUSE = 300


class CheckpointError(ValueError):
    """A checkpoint that cannot be loaded as the model it stands for."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch and safetensors report it on a CPU in words alone."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def cause(error: BaseException) -> str:
    """On one line, and short, since it may quote the file."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    text = " ".join(str(error).split())[:_LONGEST_CAUSE]
    return f"{type(error).__name__} {text}".strip() if isinstance(error, KeyError) or not text else text


@contextlib.contextmanager
def reading_file(path: str | os.PathLike[str], fault: str) -> Iterator[None]:
    """Blames the file for whatever is raised: a parser can fail with any type."""
    try:
        yield
    except CheckpointError:
        raise
    except PermissionError as error:
        raise CheckpointError(f"{error.filename or path} cannot be read: check its permissions") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(f"while reading {path}") from error
        raise CheckpointError(f"{path} {fault} ({cause(error)}): download or save it again") from error
