"""Writes a profile's files. Each says near its start that it is ours, and only such a file is replaced."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hmc_hf._profiling import routing
from hmc_hf._publish import Stage, explained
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


def write(
    paths: list[Path],
    events: Iterable[dict[str, Any]],
    details: dict[str, Any],
    text: str,
    load: Mapping[str, Tensor],
) -> list[Path]:
    """Returns the paths that were written. Without a load, or matplotlib, there is no picture."""
    folder, lack = paths[0].parent, problem("matplotlib") if load else None
    if lack:
        warnings.warn(f"hmc_hf: {paths[2].name} is skipped, since it {lack}", stacklevel=4)
    with Stage(folder) as stage, explained(stage.path, folder):
        trace, table, picture = (stage.path / path.name for path in paths)
        with trace.open("w", encoding="utf-8") as file:
            file.write(f'{{"otherData": {json.dumps({"generator": MARK} | details)},\n"traceEvents": [')
            for place, event in enumerate(events):
                file.write(f"{',' if place else ''}\n{json.dumps(event, separators=(',', ':'))}")
            file.write("\n]}\n")
        table.write_text(f"{text}\n", encoding="utf-8")
        if load and not lack:
            with picture.open("wb") as image:
                routing.draw(load, image, MARK)
        # An earlier picture goes in any case: it would be taken for this profile's.
        for moved in stage.publish([path.name for path in paths if _is_ours(path)]):
            warnings.warn(f"hmc_hf: a file that was in the profile's way is now {moved}", stacklevel=4)
    return paths if load and not lack else paths[:2]
