"""A dump's file: safetensors, with a manifest in its metadata. docs/dumps.md specifies it.

Every release reads every earlier version. A change that their readers would get wrong raises VERSION, and
adds a sample to tests/dumps.
"""

import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hmc_kernels._core.compare import movable
from hmc_kernels._core.kernel import Kernel
from hmc_kernels._core.quantized import FORMATS, QuantizedWeight, Weight, version_1_format
from hmc_kernels._diagnostics.calls import kernel_names, kernel_of, operand_fields, option_fields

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
#: Some dumps have a tensor of shape [0] for these, where the call had none.
_PLACEHOLDERS = {("mhc_backward", "cache"), ("mla_backward", "grad_sinks")}
_STORED_PARTS = {
    "qdata": "codes",
    "scale": "scales",
    "zero_point": "zero_points",
    "global_scale": "global_scales",
}
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
        *("int64", "int32", "int8", "uint8", "bool"),
    )
}


class DumpError(ValueError):
    """A file that is not a dump, or one that cannot be read or replayed."""


class Entry(NamedTuple):
    """An operand: the one that the kernel had, and a contiguous copy on the CPU of its `rows`, or of all."""

    role: str
    name: str
    kind: str
    original: Weight
    copy: Weight
    rows: list[int] | None


class Dump(NamedTuple):
    """A file's contents by stored name. Its operands are on the CPU, with the strides that they had."""

    manifest: dict[str, Any]
    kernel: type[Kernel[Any]]
    options: dict[str, object]
    inputs: dict[str, Weight]
    outputs: dict[str, Weight]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _to_json(option: Any) -> object:
    option = option.item() if hasattr(option, "item") else option
    if isinstance(option, torch.dtype):
        return dtype_name(option)
    return str(option) if isinstance(option, float) and not math.isfinite(option) else option


def _from_json(option: Any, kind: type) -> object:
    if not isinstance(option, str) or kind is str:
        return option
    return _DTYPES[option] if kind is torch.dtype else float(option)


def _parts(value: Weight) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {"values": value}
    return {_STORED_PARTS[name]: tensor for name, tensor in value.parts.items()}


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write(path: Path, facts: dict[str, Any], entries: list[Entry]) -> None:
    tensors, operands = {}, list[dict[str, Any]]()
    for role, name, kind, original, copy, rows in entries:
        stored: dict[str, dict[str, Any]] = {}
        for part, tensor in _parts(copy).items():
            key = f"{role}.{name}" + ("" if part == "values" else f".{part}")
            tensors[key] = tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor
            stored[part] = {"key": key, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
            stored[part] |= {"strides": list(_parts(original)[part].stride()), "crc32": _checksum(tensor)}
        operands.append({"name": name, "role": role, "kind": kind, "rows": rows, **stored})
        if isinstance(copy, QuantizedWeight):
            operands[-1] |= {"format": copy.format, "block": list(copy.block), "transposed": copy.transposed}
    options = {name: _to_json(option) for name, option in facts["options"].items()}
    manifest = json.dumps(facts | {"options": options, "operands": operands}, allow_nan=False)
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
    if stored["dtype"] not in _DTYPES:
        raise _newer(path, f"the dtype {stored['dtype']!r}")
    tensor, dtype = file.get_tensor(stored["key"]), _DTYPES[stored["dtype"]]
    fits = tensor.dtype == (torch.uint8 if dtype == torch.float8_e8m0fnu else dtype)
    if not fits or list(tensor.shape) != stored["shape"] or _checksum(tensor) != stored["crc32"]:
        raise _damaged(path, f"{stored['key']} is not what its manifest describes")
    if (longest := max(tensor.shape, default=0)) > (limit := max(tensor.numel(), MAX_COUNT)):
        raise _beyond(path, f"a size of the empty {stored['key']}", longest, limit)
    if (touched := _touched_bytes(tensor, stored["strides"])) > (limit := 16 * tensor.nbytes + MAX_GAP_BYTES):
        raise _beyond(path, f"the bytes that the strides of {stored['key']} reach", touched, limit)
    return laid_out(tensor.view(dtype), stored["strides"], torch.device("cpu"))


def _operand(path: Path, file: Any, operand: dict[str, Any]) -> Weight:
    if "values" in operand:
        return _tensor(path, file, operand["values"])
    parts = {
        name: _tensor(path, file, operand[part]) for name, part in _STORED_PARTS.items() if part in operand
    }
    qdata, scale = parts["qdata"], parts["scale"]
    most = MAX_BLOCK + 2 * max(qdata.shape)  # a block may be a whole row
    if not all(0 < size <= most for size in operand["block"]):
        raise _damaged(path, f"a block's sides are 1 to {most:,}, not {operand['block']!r:.80}")
    name = operand["format"] if "format" in operand else version_1_format(qdata, scale)
    if name not in FORMATS:
        raise _newer(path, f"the weight format {name!r}")
    if qdata.dtype not in FORMATS[name].qdata_dtypes or scale.dtype not in FORMATS[name].scale_dtypes:
        raise _damaged(path, f"the dtypes of {operand['name']} are not those of the format {name}")
    return QuantizedWeight(qdata, scale, name, tuple(operand["block"]), operand["transposed"]).with_parts(
        parts
    )


def _dump(path: Path, file: Any, manifest: dict[str, Any]) -> Dump:
    if manifest["kernel"] not in kernel_names():
        raise _newer(path, f"the kernel {manifest['kernel']!r}")
    kernel = kernel_of(manifest["kernel"], manifest["direction"])
    known, names = option_fields(kernel), operand_fields(kernel, kernel.Outputs)
    if unknown := manifest["options"].keys() - known.keys():
        raise _newer(path, f"the option {min(unknown)!r}")
    if len(manifest["operands"]) > 2 * len(names):
        raise _damaged(path, "it lists more operands than its kernel has")
    options = {name: _from_json(option, known[name].type) for name, option in manifest["options"].items()}
    sides: dict[str, dict[str, Weight]] = {"input": {}, "output": {}}
    for operand in manifest["operands"]:
        if operand["name"] not in names:
            raise _newer(path, f"the operand {operand['name']!r}")
        value = _operand(path, file, operand)
        if value.shape != (0,) or (kernel.name, operand["name"]) not in _PLACEHOLDERS:
            sides[operand["role"]][operand["name"]] = value
    return Dump(manifest, kernel, options, sides["input"], sides["output"])


def read(path: Path) -> Dump:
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
            return _dump(path, file, _manifest(path, file.metadata() or {}))
    except DumpError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from error
