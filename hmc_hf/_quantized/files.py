"""A checkpoint's files, and what their headers say."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from hmc_hf._durable import settle

WEIGHTS = "model.safetensors"
INDEX = ".index.json"
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
#: The arguments of `from_pretrained` that say where files come from.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class CheckpointError(ValueError):
    """A checkpoint that cannot be loaded as the model it stands for."""


class Entry(NamedTuple):
    file: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class Source:
    """A folder or a hub name."""

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.name = os.fspath(name)
        self.options = {key: options[key] for key in HUB_OPTIONS if key in options}

    def find(self, file: str) -> str | None:
        return cached_file(
            self.name,
            file,
            **self.options,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        if path is None:
            return None
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path} is not valid JSON ({error}): download it again") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return content

    def shards(self, weights: str) -> list[str]:
        """The paths of this safetensors file or its shards. There are none if it is absent."""
        weights = weights.removesuffix(INDEX)
        if path := self.find(weights):
            return [path]
        if not (path := self.find(weights + INDEX)):
            return []
        try:
            return get_checkpoint_shard_files(self.name, path, **self.options)[0]
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise CheckpointError(f"{path} is no index of shards ({error!r}): download it again") from error


def read_headers(paths: Iterable[str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in paths:
        name = Path(path).name
        try:
            with safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                own = {
                    key: Entry(name, one.get_dtype(), tuple(one.get_shape())) for key, one in slices.items()
                }
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is missing, truncated or damaged ({error}): download it again"
            ) from error
        if twice := own.keys() & entries.keys():
            key = min(twice)
            raise CheckpointError(
                f"{key} is in both {entries[key].file} and {name}: the shards are of different saves"
            )
        entries |= own
    return entries


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def check_vacant(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} already exists and is not an empty folder: name a new one, or remove it"
        )


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write what appears in `folder` at the end.

    A loader finds no config there until all is whole.
    """
    check_vacant(folder)
    folder = folder.resolve()
    existed = folder.exists()  # it may be a mount point or the working directory, which must not be replaced
    folder.parent.mkdir(parents=True, exist_ok=True)
    home = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder if existed else folder.parent))
    try:
        stage = home / "files"
        stage.mkdir()
        yield stage
        settle(stage)
        if existed:
            for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)
        else:
            stage.rename(folder)
    finally:
        shutil.rmtree(home, ignore_errors=True)
