"""Writes a profile's files. Each says near its start that it is ours, and only such a file is replaced."""

import contextlib
import json
import os
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from hmc_hf._profiling import routing
from hmc_hf._versions import problem

MARK = "hmc_hf profile"
_NAMES = ("trace{}.json", "profile{}.txt", "expert_load{}.png")


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    signs = (f'{{"otherData": {{"generator": "{MARK}"', f"{MARK}: ")
    return start.startswith(tuple(sign.encode() for sign in signs)) or f"Software\0{MARK}".encode() in start


def claim(folder: Path, suffix: str = "") -> list[Path]:
    """Makes the folder, and returns the paths of the trace, the table and the picture."""
    paths = [folder / name.format(suffix) for name in _NAMES]
    for path in paths:
        if os.path.lexists(path) and not _is_ours(path):
            raise FileExistsError(f"{path} is not from an earlier profile: move it, or name another folder")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: name a folder for the profile")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write in {folder}: name another folder")
    return paths


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with staged.open("xb") as file:
            yield file
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write(
    paths: list[Path],
    events: Iterable[dict[str, Any]],
    details: dict[str, Any],
    text: str,
    load: Mapping[str, Tensor],
) -> list[Path]:
    """Returns the paths that were written. Without a load, or matplotlib, there is no picture."""
    trace, table, picture = paths
    with _replacing(trace) as file:
        file.write(f'{{"otherData": {json.dumps({"generator": MARK} | details)},\n"traceEvents": ['.encode())
        for place, event in enumerate(events):
            file.write(f"{',' if place else ''}\n{json.dumps(event, separators=(',', ':'))}".encode())
        file.write(b"\n]}\n")
    with _replacing(table) as file:
        file.write(f"{text}\n".encode())
    lack = problem("matplotlib") if load else None
    if lack:
        warnings.warn(f"hmc_hf: {picture.name} is skipped, since it {lack}", stacklevel=4)
    if lack or not load:
        picture.unlink(missing_ok=True)  # it would be taken for this profile's
        return [trace, table]
    with _replacing(picture) as file:
        routing.draw(load, file, MARK)
    return paths
