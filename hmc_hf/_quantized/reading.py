"""Decides from the headers which parameters load quantized, and refuses a checkpoint that does not add up.

Skip lists differ from format to format, so they are never read.
"""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform

from hmc_hf._quantized.files import FLOATS, CheckpointError, Entry
from hmc_hf._quantized.formats import Format
from hmc_kernels._core.quantized import BLOCK, ROWWISE, QuantizedWeight, scales_shape
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import ignored_on_load
from hmc_patches.core.weights import SCALE
from hmc_patches.quantized.key_mappings import Aliases, KeyMapping, family_transforms, trace, with_scales
from hmc_patches.quantized.targets import is_columnwise

_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_FP4 = {"U8": torch.uint8, "I8": torch.int8}
_E8M0 = {"U8": torch.uint8, "F8_E8M0": torch.float8_e8m0fnu}
_QDATA = _FP8 | _FP4
#: What the codes are, in the checkpoints that `formats` recognises.
_ELEMENTS = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"} | dict.fromkeys(_FP4, "e2m1")
_WIDENED = dict.fromkeys(FLOATS, torch.float32)
_BLOCKS = "_blocks"  # GPT-OSS's codes
_SCALE_LIKE = re.compile(r"(scale|amax|zero_point|zeros|offset|g_idx)[^.]*$")
_AGAIN = "download or export the checkpoint again"


class Plan(NamedTuple):
    """
    Attributes:
        weights: For each module, its quantized weights on the meta device.
        transforms: What takes the checkpoint's keys, scales included, to the model's.
        unexpected_keys: The keys that lead nowhere, scales included, with their names in memory.
    """

    weights: dict[str, dict[str, QuantizedWeight]]
    transforms: list[WeightTransform]
    unexpected_keys: dict[str, str]


def check_plain(entries: Mapping[str, Entry]) -> None:
    for key, entry in entries.items():
        if entry.dtype.startswith(("F8", "F6", "F4")) or (key.endswith(_BLOCKS) and entry.dtype in _FP4):
            raise CheckpointError(
                f"{key} in {entry.file} is packed ({entry.dtype}), but config.json has no "
                "quantization_config to say how: restore the config that came with these weights"
            )


def usual_dtype(entries: Mapping[str, Entry]) -> torch.dtype:
    """That of the largest tensor that is not quantized.

    transformers would take the first, which may be a scale.
    """
    sizes = [(math.prod(entry.shape), entry.dtype) for entry in entries.values() if entry.dtype in FLOATS]
    return FLOATS[max(sizes, default=(0, "BF16"))[1]]


def _scale_names(key: str) -> list[str]:
    if key.endswith(_BLOCKS):
        return [key.removesuffix(_BLOCKS) + "_scales"]
    # Other families have ordinary parameters called `scale`, so only one beside codes counts.
    return [
        key + SCALE,
        key + "_scale",
        *([key.removesuffix("weight") + "scale"] if key.endswith(".weight") else []),
    ]


def scale_keys(entries: Mapping[str, Entry]) -> dict[str, str | None]:
    """For each key of codes, that of its scales."""
    return {
        key: next((name for name in _scale_names(key) if name in entries), None)
        for key, entry in entries.items()
        if entry.dtype in _QDATA
    }


def _absent_part(name: str, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """The layer or tower that this name is in, if the model lacks all of it."""
    parts = name.split(".")[:-1]
    for count, part in enumerate(parts, 1):
        if (prefix := ".".join(parts[:count])) not in modules:
            return prefix
        if part.isdecimal() or not own_children(modules[prefix]):
            break
    return None


def _values_shape(key: str, entry: Entry) -> tuple[int, ...]:
    """In the order of the file."""
    if entry.dtype not in _FP4 or not entry.shape:
        return entry.shape
    if key.endswith(_BLOCKS) and len(entry.shape) == 4 and entry.shape[3] == BLOCK // 2:
        return (*entry.shape[:2], entry.shape[2] * BLOCK)
    return (*entry.shape[:-1], 2 * entry.shape[-1])


def checked_shapes(
    model: PreTrainedModel,
    mapping: KeyMapping,
    shapes: Mapping[str, tuple[int, ...]],
    entries: Mapping[str, Entry],
    least_axes: int = 2,
) -> dict[str, tuple[int, ...]]:
    """The shapes of the mapping's parameters, which its keys must fill exactly."""
    first = next(iter(mapping.sources))
    keys = f"{first} in {entries[first].file}" + (
        f" and {len(mapping.sources) - 1} like it" if len(mapping.sources) > 1 else ""
    )
    try:
        converted = mapping.convert(model, shapes)
    except (RuntimeError, ValueError, IndexError) as error:
        raise CheckpointError(
            f"{keys} do not fit together into {mapping.target} ({error}): {_AGAIN}"
        ) from error
    for name, shape in converted.items():
        if shape != (wanted := tuple(model.get_parameter_or_buffer(name).shape)) or len(shape) < least_axes:
            raise CheckpointError(
                f"{keys} would give {name} the shape {list(shape)}, but the model needs {list(wanted)}: "
                f"{_AGAIN}"
            )
    return converted


def check_shapes(
    model: PreTrainedModel, entries: Mapping[str, Entry], key_mapping: dict[str, str] | None = None
) -> None:
    """Of the unquantized weights. transformers would read it all, and then raise a RuntimeError."""
    shapes = {key: entry.shape for key, entry in entries.items()}
    for mapping in trace(model, family_transforms(model, key_mapping), shapes)[0]:
        if mapping.keeps_rows and all(entries[key].dtype not in _QDATA for key in mapping.sources):
            checked_shapes(model, mapping, shapes, entries, least_axes=0)


class _Reader:
    def __init__(
        self,
        model: PreTrainedModel,
        transforms: list[WeightTransform],
        entries: Mapping[str, Entry],
        format: Format,
    ) -> None:
        self.model, self.entries, self.format = model, entries, format
        self.scale_keys = scale_keys(entries)
        aliases = {key: key.removesuffix(_BLOCKS) for key in self.scale_keys if key.endswith(_BLOCKS)}
        aliases |= {scale: aliases.get(key, key) + SCALE for key, scale in self.scale_keys.items() if scale}
        self.transforms = [Aliases(aliases), *with_scales(transforms)]

    def where(self, key: str) -> str:
        return f"{key} in {self.entries[key].file}"

    def check_unexpected_keys(
        self, unexpected_keys: Mapping[str, str], quantized_modules: Container[str]
    ) -> None:
        """transformers itself reports the others. A layer that never runs may hold anything."""
        drafts = ignored_on_load(self.model)
        modules = dict(self.model.named_modules())
        parts = {key: _absent_part(name, modules) for key, name in unexpected_keys.items()}
        unloaded = {part for key, part in parts.items() if part and not _SCALE_LIKE.search(key)}
        for key, name in unexpected_keys.items():
            if parts[key] in unloaded or any(
                re.search(pattern, one) for pattern in drafts for one in (key, name)
            ):
                continue
            if (
                key in self.scale_keys
                or _SCALE_LIKE.search(key)
                or name.rpartition(".")[0] in quantized_modules
            ):
                raise CheckpointError(
                    f"{self.where(key)} would go unused, so the model would not compute what the checkpoint "
                    "means. It belongs to a scheme or a layer that hmc_hf does not know."
                )

    def check_scale(self, key: str, block: tuple[int, int]) -> torch.dtype:
        entry, scale_key = self.entries[key], self.scale_keys[key]
        if scale_key is None:
            raise CheckpointError(
                f"{self.where(key)} is packed ({entry.dtype}), but no shard holds its scale, "
                f"{' or '.join(_scale_names(key))}. The weight is meaningless without it: {_AGAIN}."
            )
        if entry.dtype in _FP4 and self.format.name == "mxfp8":
            raise CheckpointError(
                f"{self.where(key)} is {entry.dtype}, but MXFP8 codes are 8-bit floats: {_AGAIN}"
            )
        scale, shape = self.entries[scale_key], _values_shape(key, entry)
        dtypes = _E8M0 | _WIDENED if self.format.name == "fp8" and entry.dtype in _FP8 else _E8M0
        if scale.dtype not in dtypes:
            raise CheckpointError(
                f"{self.where(scale_key)} is {scale.dtype}, but must be {' or '.join(dtypes)}: {_AGAIN}"
            )
        if scale.shape != (wanted := scales_shape(shape, block)) or (
            entry.dtype in _FP4 and shape[-1] % BLOCK
        ):
            raise CheckpointError(
                f"{self.where(scale_key)} has shape {list(scale.shape)}, but blocks of {block[0]} by "
                f"{block[1]} over a weight of {list(shape)} need {list(wanted)}: {_AGAIN}"
            )
        return dtypes[scale.dtype]

    def target_shapes(self, mapping: KeyMapping) -> dict[str, tuple[int, ...]]:
        shapes = {key: _values_shape(key, self.entries[key]) for key in mapping.sources}
        first = next(iter(shapes))
        if first.endswith(_BLOCKS):
            shapes[first] = (*shapes[first][:-2], *shapes[first][:-3:-1])
        return checked_shapes(self.model, mapping, shapes, self.entries)

    def read(self, mapping: KeyMapping) -> dict[str, QuantizedWeight]:
        first = next(key for key in mapping.sources if key in self.scale_keys)
        entry = self.entries[first]
        if odd := [key for key in mapping.sources if self.entries[key].dtype != entry.dtype]:
            raise CheckpointError(
                f"{self.where(odd[0])} is {self.entries[odd[0]].dtype} and {first} is {entry.dtype}, but "
                f"both go into {mapping.target}, which hmc_hf can only load if all its parts are packed alike"
            )
        if entry.dtype in _FP4 and self.scale_keys[first] is None:
            self.check_scale(first, ROWWISE)
        targets, source = self.target_shapes(mapping), _values_shape(first, entry)
        block = ROWWISE if entry.dtype in _FP4 else self.format.block
        module = self.model.get_submodule(mapping.target.rpartition(".")[0])
        transposes = mapping.transposes(source, targets[mapping.target])
        if entry.dtype in _FP8 and is_columnwise(module) != transposes:
            block = block[::-1]
        scale_dtypes = {self.check_scale(key, block): key for key in mapping.sources}
        carried = mapping.carry_blocks(block, source, list(targets.values()))
        readable = carried is not None and (carried[1] == 1 or carried[1] % BLOCK == 0)
        if carried is None or not readable or len(scale_dtypes) > 1 or (transposes and entry.dtype in _FP4):
            raise CheckpointError(
                f"hmc_hf cannot carry the scales of {self.where(first)} into {mapping.target}: "
                f"this family rearranges the weight across its blocks of {block[0]} by {block[1]}, or their "
                "dtypes differ"
            )

        scale_dtype = next(iter(scale_dtypes))
        weight_format = f"{_ELEMENTS[entry.dtype]}_{'float32' if scale_dtype == torch.float32 else 'e8m0'}"

        def empty(shape: tuple[int, ...]) -> QuantizedWeight:
            if first.endswith(_BLOCKS):
                qdata_shape, shape = entry.shape, source
            else:
                qdata_shape = (*shape[:-1], shape[-1] // 2) if entry.dtype in _FP4 else shape
            qdata = torch.empty(qdata_shape, dtype=_QDATA[entry.dtype], device="meta")
            scales = torch.empty(scales_shape(shape, carried), dtype=scale_dtype, device="meta")
            return QuantizedWeight(qdata, scales, weight_format, carried)

        return {name: empty(shape) for name, shape in targets.items()}


def plan(
    model: PreTrainedModel, transforms: list[WeightTransform], entries: Mapping[str, Entry], format: Format
) -> Plan:
    """`model` is the stock model on the meta device, and `transforms` are its family's."""
    reader = _Reader(model, transforms, entries, format)
    scales = set(reader.scale_keys.values())
    mappings, unexpected_keys = trace(model, reader.transforms, (key for key in entries if key not in scales))
    floats = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.is_floating_point()
    }
    weights: dict[str, dict[str, QuantizedWeight]] = defaultdict(dict)
    for mapping in mappings:
        if mapping.target in floats and any(key in reader.scale_keys for key in mapping.sources):
            for name, quantized in reader.read(mapping).items():
                module, _, last = name.rpartition(".")
                weights[module][last] = quantized
    reader.check_unexpected_keys(unexpected_keys, weights)
    if not weights:
        raise CheckpointError(
            f"config.json says that the checkpoint is {format.name}, but none of its weights is packed"
        )
    unexpected_keys |= {
        scale: unexpected_keys[key] + SCALE
        for key in unexpected_keys
        if (scale := reader.scale_keys.get(key))
    }
    return Plan(dict(weights), reader.transforms, unexpected_keys)
