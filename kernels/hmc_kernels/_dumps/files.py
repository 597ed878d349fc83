"""A dump's file: safetensors, with a manifest in its metadata. docs/dumps.md specifies it.

Every release reads every earlier version, so a change here raises VERSION and adds a sample to tests/dumps.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hmc_kernels._dumps.arguments import DTYPES, Call, Value, dtype_name
from hmc_kernels._dumps.forms import KERNELS, form_of
from hmc_kernels._dumps.values import movable, parts
from hmc_kernels._packed import Packed

FORMAT, VERSION = "hmc_hf.dump", 1
SUFFIX = ".safetensors"
#: What a file may ask for beyond its own size.
MAX_MANIFEST, MAX_ITERATIONS, MAX_COUNT, MAX_GAP_BYTES = 1 << 20, 1 << 10, 1 << 24, 1 << 28
MAX_BLOCK = 1 << 12
_HUGE_PAGE = 1 << 21
_FIELDS = (
    *("kernel", "direction", "layer", "invocation", "rank", "level", "stages", "task", "rows", "left_out"),
    *("backend", "fallback", "device", "versions", "options", "operands"),
)
_TYPES = {"versions": dict, "options": dict, "operands": list, "left_out": list}
_COUNTS = ("iterations", "top_k", "groups", "group_top", "_sequences", "_longest", "keys_per_entry")


class DumpError(ValueError):
    """A file that is not a dump, or one that cannot be read or replayed."""


class Entry(NamedTuple):
    """An operand: the one that the kernel had, and a contiguous copy on the CPU of its `rows`, or of all."""

    role: str
    name: str
    kind: str
    original: Value
    copy: Value
    rows: list[int] | None


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write(path: Path, facts: dict[str, Any], entries: list[Entry]) -> None:
    tensors, operands = {}, []
    for role, name, kind, original, copy, rows in entries:
        stored: dict[str, dict[str, Any]] = {}
        for part, tensor in parts(copy).items():
            key = f"{role}.{name}" + ("" if part == "values" else f".{part}")
            tensors[key] = tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor
            stored[part] = {"key": key, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
            stored[part] |= {"strides": list(parts(original)[part].stride()), "crc32": _checksum(tensor)}
        packing = (
            {"block": list(copy.block), "transposed": copy.transposed} if isinstance(copy, Packed) else {}
        )
        operands.append({"name": name, "role": role, "kind": kind, "rows": rows, **packing, **stored})
    manifest = json.dumps(facts | {"operands": operands}, allow_nan=False)
    metadata = {"format": FORMAT, "version": str(VERSION), "manifest": manifest}
    save_file(tensors, path, metadata | {"crc32": str(zlib.crc32(manifest.encode()))})


def _damaged(path: Path, how: object) -> DumpError:
    return DumpError(f"{path} is damaged: {how}. Copy it again, or make a new dump.")


def _newer(path: Path, what: str) -> DumpError:
    return DumpError(f"{path} has {what}, which this release does not know: pip install --upgrade hmc_hf")


def _beyond(path: Path, what: str, value: int, limit: int) -> DumpError:
    return DumpError(f"{path} has {value:,} as {what}, and the limit is {limit:,}. Make a new dump.")


def _manifest(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise DumpError(
            f"{path} holds tensors, but is not a dump: hmc_hf.dump and watch_non_finite write those"
        )
    if int(metadata["version"]) > VERSION:
        raise _newer(path, f"format version {metadata['version']}")
    if int(metadata["version"]) < 1:
        raise _damaged(path, f"there is no format version {metadata['version']}")
    if len(metadata["manifest"]) > MAX_MANIFEST:
        raise _beyond(path, "the length of its manifest", len(metadata["manifest"]), MAX_MANIFEST)
    if str(zlib.crc32(metadata["manifest"].encode())) != metadata["crc32"]:
        raise _damaged(path, "its manifest fails its checksum")
    manifest = json.loads(metadata["manifest"])
    if missing := [field for field in _FIELDS if field not in manifest]:
        raise _damaged(path, f"its manifest has no {missing[0]}")
    if not all(isinstance(manifest[field], kind) for field, kind in _TYPES.items()):
        raise _damaged(path, "a field of its manifest has the wrong type")
    if not all(isinstance(name, str) for name in manifest["left_out"]):
        raise _damaged(path, "left_out is not a list of names")
    for name, value in manifest["options"].items():
        limit = MAX_ITERATIONS if name == "iterations" else MAX_COUNT
        if name.endswith(_COUNTS) and value is not None and abs(value) > limit:
            raise _beyond(path, name, value, limit)
    return manifest


def laid_out(tensor: Tensor, strides: Any, device: torch.device) -> Tensor:
    """A copy with these strides, which may leave gaps or repeat values."""
    source = movable(tensor)
    copy = torch.empty_strided(tensor.shape, strides, dtype=source.dtype, device=device)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once].copy_(source[once])
    return copy.view(tensor.dtype)


def _touched_bytes(tensor: Tensor, strides: list[int]) -> int:
    """At most, by a copy with these strides. Of a gap that is wider than a page, only one page counts."""
    touched = tensor.itemsize
    for stride, size in sorted(zip(strides, tensor.shape, strict=True)):
        touched += (size - 1) * min(stride * tensor.itemsize, touched + _HUGE_PAGE)
    return touched if tensor.numel() else 0


def _tensor(path: Path, file: Any, stored: dict[str, Any]) -> Tensor:
    if stored["dtype"] not in DTYPES:
        raise _newer(path, f"the dtype {stored['dtype']!r}")
    tensor, dtype = file.get_tensor(stored["key"]), DTYPES[stored["dtype"]]
    fits = tensor.dtype == (torch.uint8 if dtype == torch.float8_e8m0fnu else dtype)
    if not fits or list(tensor.shape) != stored["shape"] or _checksum(tensor) != stored["crc32"]:
        raise _damaged(path, f"{stored['key']} is not what its manifest describes")
    if (longest := max(tensor.shape, default=0)) > (limit := max(tensor.numel(), MAX_COUNT)):
        raise _beyond(path, f"a size of the empty {stored['key']}", longest, limit)
    if (touched := _touched_bytes(tensor, stored["strides"])) > (limit := 16 * tensor.nbytes + MAX_GAP_BYTES):
        raise _beyond(path, f"the bytes that the strides of {stored['key']} reach", touched, limit)
    return laid_out(tensor.view(dtype), stored["strides"], torch.device("cpu"))


def _call(path: Path, file: Any, manifest: dict[str, Any]) -> Call:
    if manifest["kernel"] not in KERNELS:
        raise _newer(path, f"the kernel {manifest['kernel']!r}")
    call = Call(form_of(manifest["kernel"], manifest["direction"]), options=dict(manifest["options"]))
    if unknown := set(call.options) - call.form.options:
        raise _newer(path, f"the option {min(unknown)!r}")
    if len(manifest["operands"]) > 2 * len(call.form.operands):
        raise _damaged(path, "it lists more operands than its kernel has")
    for operand in manifest["operands"]:
        if operand["name"] not in call.form.operands:
            raise _newer(path, f"the operand {operand['name']!r}")
        value: Value
        if "values" in operand:
            value = _tensor(path, file, operand["values"])
        else:
            if not all(0 < size <= MAX_BLOCK for size in operand["block"]):
                raise _damaged(path, f"a block's sides are 1 to {MAX_BLOCK:,}, not {operand['block']!r:.80}")
            codes, scales = (_tensor(path, file, operand[part]) for part in ("codes", "scales"))
            value = Packed(codes, scales, tuple(operand["block"]), operand["transposed"])
        call.sides[operand["role"]][operand["name"]] = value
    return call


def read(path: Path) -> tuple[dict[str, Any], Call]:
    """The manifest, and the recorded call on the CPU, with the strides that it had."""
    path.open("rb").close()  # safetensors calls every failure to open a missing file
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise DumpError(
            f"{path} is cut short, damaged or not a safetensors file ({error}). Copy it again, or make a "
            "new dump."
        ) from error
    try:
        with file:
            manifest = _manifest(path, file.metadata() or {})
            return manifest, _call(path, file, manifest)
    except DumpError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from error
