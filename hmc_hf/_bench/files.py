"""Writes a benchmark's JSON and plot. An earlier benchmark's are replaced, and any other file is kept."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from hmc_hf._publish import Stage, explained

MARK = "hmc_hf benchmark plot"
_SIGNS = (MARK.encode(), b'\n "cpu_build": ')  # of a plot, and of the JSON
_END_BYTES = 1 << 16


def check_writable(path: Path) -> None:
    real = Path(os.path.realpath(path))
    is_other = os.path.lexists(real) and not real.is_file()
    if is_other or not real.parent.is_dir() or not os.access(real.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: name a file in a folder that exists and is writable")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        ends = file.read(_END_BYTES)
        file.seek(max(path.stat().st_size - _END_BYTES, 0))  # a PDF's metadata comes last
        ends += file.read()
    return not ends or any(sign in ends for sign in _SIGNS)


def publish(path: Path, write: Callable[[Path], object]) -> None:
    check_writable(path)
    path = path.resolve()
    with Stage(path.parent) as stage, explained(stage.path, path.parent):
        write(stage.path / path.name)
        for moved in stage.publish([path.name] * _is_replaceable(path)):
            print(f"{path} was not from an earlier benchmark, and is now {moved}.", file=sys.stderr)
