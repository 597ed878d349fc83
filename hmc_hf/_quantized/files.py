"""A checkpoint's files, and what their headers say."""

import contextlib
import itertools
import json
import math
import os
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from hmc_hf._errors import CheckpointError, reading_file
from hmc_hf._quantized.open_file import OpenFile
from hmc_patches.compat.transformers import none_if_absent

WEIGHTS, PICKLED_WEIGHTS = "model.safetensors", "pytorch_model.bin"
INDEX = ".index.json"
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
#: The arguments of `from_pretrained` that say where files come from.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
MAX_SETTINGS_BYTES, MAX_TABLE_BYTES = 16 << 20, 128 << 20  # a table has a line for each tensor or token
MAX_DEPTH, MAX_TENSORS, MAX_KEY_LENGTH = 32, 1 << 20, 512
_MOST_COPIES = 16  # tensors in a .bin can share their values, and repeat them
_GONE = "has changed or gone since it was opened"
DTYPES: dict[str, torch.dtype] = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    file: str  # as a message names it
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    path: str

    @property
    def torch_dtype(self) -> torch.dtype:
        """A tensor of a dtype that torch lacks had better never be read."""
        return DTYPES.get(self.dtype, torch.uint8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


def check_size(path: str, most_bytes: int) -> None:
    if (size := Path(path).stat().st_size) > most_bytes:
        raise CheckpointError(
            f"{path} has {size:,} bytes, and the limit for such a file is {most_bytes >> 20} MiB: is it the "
            "right file?"
        )


def read_json(
    path: str, most_bytes: int = MAX_SETTINGS_BYTES, holding: str = "a JSON object"
) -> dict[str, Any]:
    with reading_file(path, "is not valid JSON"):
        check_size(path, most_bytes)
        content = json.loads(Path(path).read_text(encoding="utf-8"))
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold {holding}: download or save it again")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        members = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for one in itertools.chain.from_iterable(members) if isinstance(one, dict | list)]
    if level:
        raise CheckpointError(f"{path} is nested more than {MAX_DEPTH} levels deep: is it the right file?")
    return content


def check_inside(name: Any, where: str) -> None:
    """By its name alone: every file in the hub's cache is a link to another folder."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_KEY_LENGTH or "\0" in name:
        raise CheckpointError(f"{where} must name a file, not {name!r:.80}: download or save it again")
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise CheckpointError(
            f"{where} names {name!r:.200}, which is outside the model's folder: move the file into the "
            "folder, and name it from there"
        )


class Source:
    """A folder or a hub name."""

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.name = os.fspath(name)
        self.options = {key: options[key] for key in HUB_OPTIONS if key in options}

    def find(self, file: str) -> str | None:
        local = Path(self.name, self.options.get("subfolder") or "", file)
        if os.path.lexists(local) and not local.is_file():  # transformers would take it for absent
            raise CheckpointError(f"{local} is a broken link, or is not a file: download or save it again")
        return cached_file(self.name, file, **self.options, **none_if_absent())

    def read_json(self, file: str, most_bytes: int = MAX_SETTINGS_BYTES) -> dict[str, Any] | None:
        path = self.find(file)
        return None if path is None else read_json(path, most_bytes)

    def shards(self, weights: str, variant: str | None = None) -> list[str]:
        """The paths of this file of weights or its shards. There are none if it is absent."""

        def find(file: str) -> str | None:
            stem, _, suffix = file.rpartition(".")
            return self.find(f"{stem}.{variant}.{suffix}" if variant else file)

        if not weights.endswith(INDEX) and (path := find(weights)):
            return [path]
        if not (path := find(weights.removesuffix(INDEX) + INDEX)):
            return []
        index = read_json(path, MAX_TABLE_BYTES)
        files = index.get("weight_map")
        if not (files and isinstance(files, dict) and isinstance(index.get("metadata"), dict)):
            raise CheckpointError(
                f"{path} is no index of shards, which has a weight_map and metadata: download it again"
            )
        for name in {one if isinstance(one, str) else None for one in files.values()}:
            check_inside(name, f"the weight_map in {path}")
        return get_checkpoint_shard_files(self.name, path, **self.options)[0]

    def weights(
        self, config: PreTrainedConfig, variant: str | None = None, safetensors: bool | None = None
    ) -> list[str]:
        """The paths that transformers would load, given its `variant` and `use_safetensors`."""
        if (named := getattr(config, "transformers_weights", None)) is not None:
            check_inside(named, f"transformers_weights in the config.json of {self.name}")
            if not (paths := self.shards(named)):
                raise CheckpointError(f"{self.name} has no {named}, which its config.json names: restore it")
            return paths
        names = [WEIGHTS] * (safetensors is not False) + [PICKLED_WEIGHTS] * (not safetensors)
        return next(filter(None, (self.shards(name, variant) for name in names)), [])


def is_pickled(path: str) -> bool:
    return not path.endswith(".safetensors")


def _unpickle(path: str) -> dict[str, Tensor]:
    """The tensors are mapped, and not read, unless the file is from before torch 1.6."""
    size = Path(path).stat().st_size
    if zipped := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > size:
                raise ValueError("it is compressed, which torch.save never does")
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    named = content.items() if isinstance(content, dict) else ()
    if not (tensors := {key: one for key, one in named if isinstance(key, str) and isinstance(one, Tensor)}):
        raise ValueError("it does not hold tensors by name")
    if sum(tensor.nbytes for tensor in tensors.values()) > _MOST_COPIES * size:
        raise ValueError(f"its tensors are over {_MOST_COPIES} times larger than the file")
    return tensors


def _header(path: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    Path(path).open("rb").close()  # safetensors calls every failure to open a missing file
    if is_pickled(path):
        tensors = _unpickle(path).items()
        return {key: (DTYPE_NAMES.get(t.dtype, str(t.dtype)), tuple(t.shape)) for key, t in tensors}
    with safe_open(path, "pt", backend="pread") as file:
        slices = ((key, file.get_slice(key)) for key in file.offset_keys())
        return {key: (one.get_dtype(), tuple(one.get_shape())) for key, one in slices}


def read_headers(paths: Iterable[str]) -> dict[str, Entry]:
    """Of safetensors or .bin files."""
    entries: dict[str, Entry] = {}
    absolute = [Path(path).absolute() for path in paths]
    folder = os.path.commonpath([path.parent for path in absolute]) if absolute else ""
    for path in absolute:
        name = str(path.relative_to(folder))
        with reading_file(path, "is missing, truncated or damaged"):
            header = _header(str(path))
            longest = max(map(len, header), default=0)
        if len(entries) + len(header) > MAX_TENSORS or longest > MAX_KEY_LENGTH:
            raise CheckpointError(
                f"{path} passes the limit of {MAX_TENSORS:,} tensors in a checkpoint, or of {MAX_KEY_LENGTH} "
                "characters in a tensor's name: is it the right file?"
            )
        for key, (dtype, shape) in sorted(header.items()):
            if key in entries:
                raise CheckpointError(
                    f"{key} is in both {entries[key].file} and {name}: the shards are of different saves"
                )
            entries[key] = Entry(name, dtype, shape, str(path))
    return entries


def read_tensors(entries: Mapping[str, Entry], backend: str = "pread") -> Iterator[tuple[str, Tensor]]:
    """One at a time, each in memory of its own. With "mmap", those of safetensors are mapped instead."""
    for path, own in itertools.groupby(entries, lambda key: entries[key].path):
        with reading_file(path, _GONE), contextlib.ExitStack() as stack:
            keys = list(own)
            header = _header(path)
            if changed := [key for key in keys if header.get(key) != entries[key][1:3]]:
                raise ValueError(f"{changed[0]} is no longer what it was")
            if is_pickled(path):
                mapped = _unpickle(path)
                tensors = (mapped[key].clone(memory_format=torch.contiguous_format) for key in keys)
            else:
                file = stack.enter_context(safe_open(path, "pt", backend=backend))
                tensors = (file.get_tensor(key) for key in keys)
            yield from zip(keys, tensors, strict=True)


class Reader(contextlib.ExitStack):
    """Reads tensors in any order, from any thread. Closing it unmaps its files, which stay open."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        super().__init__()
        self.entries, self.may_map, self._lock = entries, True, threading.Lock()
        self.files: dict[str, OpenFile] = {}
        self._mapped: dict[str, Callable[[str], Tensor]] = {}
        self.callback(self._mapped.clear)

    def open(self, path: str) -> OpenFile:
        with self._lock:
            if path not in self.files:
                with reading_file(path, _GONE):
                    self.files[path] = OpenFile(path, is_pickled(path))
        return self.files[path]

    def locate(self, key: str) -> tuple[OpenFile, int] | None:
        """Its file and its first byte. In a .bin it may not lie in one piece."""
        entry = self.entries[key]
        span = (file := self.open(entry.path)).spans.get(key)
        if span is None and is_pickled(entry.path):
            return None
        if (
            span is None
            or span.shape != entry.shape
            or span.dtype not in (entry.dtype, str(entry.torch_dtype))
        ):
            raise CheckpointError(f"{entry.path} {_GONE} ({key} is no longer what it was): load it again")
        return file, span.start

    def _map(self, key: str) -> Tensor:
        with reading_file(path := self.entries[key].path, _GONE):
            with self._lock:
                if path not in self._mapped and is_pickled(path):
                    self._mapped[path] = _unpickle(path).__getitem__
                elif path not in self._mapped:
                    self._mapped[path] = self.enter_context(safe_open(path, "pt")).get_tensor
            return self._mapped[path](key)

    def read(self, key: str, mapped: bool = False) -> Tensor:
        """Pages that are mapped count as resident once touched, so what will be copied is better read."""
        if mapped and self.may_map:
            return self._map(key)
        if (place := self.locate(key)) is None:
            return self._map(key).clone()
        entry = self.entries[key]
        place[0].read_into(place[1], out := torch.empty(entry.shape, dtype=entry.torch_dtype, device="cpu"))
        return out

    def read_into(self, key: str, out: Tensor, index: int = 0) -> None:
        """The tensor, or that one of its pieces of the size of `out`. It must have been located."""
        file, start = self.locate(key) or (None, 0)
        assert file is not None
        dtype = self.entries[key].torch_dtype
        is_direct = out.is_contiguous() and (
            out.dtype == dtype or not (dtype.is_floating_point or out.is_floating_point())
        )
        landing = out if is_direct else torch.empty(out.shape, dtype=dtype, device="cpu")
        file.read_into(start + index * landing.nbytes, landing)
        if not is_direct:
            out.copy_(landing)


def split(sizes: Mapping[str, int], most_bytes: int) -> list[list[str]]:
    """The keys of each shard, in order. A tensor that is larger than a shard gets its own."""
    shards: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = most_bytes
        shards[-1].append(key)
        room -= size
    return shards


def shard_name(number: int, count: int) -> str:
    return WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def add_shards(
    folder: Path,
    sizes: Sequence[Mapping[str, int]],
    write: Callable[[int, Path], None],
    variant: str | None = None,
) -> None:
    """To the model that `save_pretrained` has written in `folder`, whose own shards are renamed.

    Args:
        sizes: For each new shard, the bytes of its keys.
        write: Writes the new shard of this number to this path.
    """
    source, weights = Source(folder, {}), WEIGHTS.replace(".", f".{variant}." if variant else ".")
    saved = read_headers(source.shards(WEIGHTS, variant))
    earlier = list(dict.fromkeys(entry.path for entry in saved.values()))
    count = len(earlier) + len(sizes)
    names = [shard_name(number + 1, count).replace("model", Path(weights).stem) for number in range(count)]
    weight_map = {key: names[earlier.index(entry.path)] for key, entry in saved.items()}
    for number, name in enumerate(names[len(earlier) :]):
        write(number, folder / name)
        weight_map |= dict.fromkeys(sizes[number], name)
    for path, name in zip(earlier, names, strict=False):  # transformers would prefer one file to the index
        Path(path).rename(folder / name)
    index = WEIGHTS + (f".index.{variant}.json" if variant else INDEX)
    metadata = (source.read_json(index, MAX_TABLE_BYTES) or {}).get("metadata", {})
    metadata["total_size"] = sum(entry.nbytes for entry in saved.values())
    metadata["total_size"] += sum(size for shard in sizes for size in shard.values())
    write_json(folder / index, {"metadata": metadata, "weight_map": weight_map})


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
