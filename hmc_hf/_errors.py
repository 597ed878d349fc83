"""Turns what libraries raise on a bad file, or when memory runs out, into one message."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

import torch

from hmc_cli.output import OutputError

_NO_MEMORY = re.compile(r"can(not|'t) (allocate memory|start new thread)|out of memory|bad_alloc", re.I)
_LONGEST_CAUSE = 500


class CheckpointError(ValueError):
    """A checkpoint that cannot be loaded as the model it stands for."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch and safetensors report it on a CPU in words alone."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    in_words = not isinstance(error, ValueError) and _NO_MEMORY.search(str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(in_words)


def cause(error: BaseException) -> str:
    """On one line, and short, since it may quote the file."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    text = " ".join(str(error).split())[:_LONGEST_CAUSE]
    return f"{type(error).__name__} {text}".strip() if isinstance(error, KeyError) or not text else text


@contextlib.contextmanager
def reading_file(
    path: str | os.PathLike[str], fault: str, way_out: str = "download or save it again"
) -> Iterator[None]:
    """Blames the file for whatever is raised: a parser can fail with any type, and one in Rust can panic."""
    try:
        yield
    except (CheckpointError, OutputError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except PermissionError as error:
        raise CheckpointError(f"{error.filename or path} cannot be read: check its permissions") from error
    except BaseException as error:
        if is_out_of_memory(error):
            raise MemoryError(f"{path}: {cause(error)}") from error
        raise CheckpointError(f"{path} {fault} ({cause(error)}): {way_out}") from error
