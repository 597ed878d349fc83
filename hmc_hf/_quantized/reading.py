"""Decides from the headers which parameters load quantized, and refuses a checkpoint that does not add up.

Skip lists differ from format to format, so they are never read.
"""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform

from hmc_hf._quantized.files import DTYPES, FLOATS, CheckpointError, Entry, Reader
from hmc_hf._quantized.formats import Format
from hmc_hf._quantized.layouts import Scheme
from hmc_hf._quantized.lazy import Lazy, Stacked, Stored
from hmc_hf._quantized.matrices import AGAIN, Matrices, Matrix, codes_of
from hmc_kernels._core.quantized import BLOCK, FORMATS, FP8, QuantizedWeight, scales_shape, zero_points_shape
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import ignored_on_load
from hmc_patches.core.weights import ENDINGS
from hmc_patches.quantized import stacks
from hmc_patches.quantized.key_mappings import (
    Aliases,
    KeyMapping,
    ScaleConverter,
    family_transforms,
    spread_rows,
    trace,
    with_scales,
)
from hmc_patches.quantized.stacks import Stack, is_columnwise

_SCALE_LIKE = re.compile(r"(scale|amax|zero_point|zeros|offset|g_idx)[^.]*$")
_FOR_THE_CACHE = re.compile(r"\.([qkv]_(scale|zero_point)|prob_scale|kv_cache_(scale|offset))$")


@dataclass
class Plan:
    """
    Attributes:
        weights: For each module, its quantized weights on the meta device.
        described: Each quantized matrix of the files that goes into those, by the key of its weight.
        tensors: What the loader is to read, by keys that `transforms` take to the model's.
        unexpected_keys: The file's keys that lead nowhere, with their names in memory.
        skipped: The file's keys that only a quantizer of activations or of the cache would need.
        joins_for_family: Some experts are split, though their family would save them stacked.
    """

    matrices: Matrices
    weights: dict[str, dict[str, QuantizedWeight]] = field(default_factory=lambda: defaultdict(dict))
    described: dict[str, Matrix] = field(default_factory=dict)
    tensors: dict[str, Lazy] = field(default_factory=dict)
    transforms: list[WeightTransform] = field(default_factory=list)
    unexpected_keys: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    joins_for_family: bool = False


def check_plain(entries: Mapping[str, Entry]) -> None:
    for key, entry in entries.items():
        is_codes = (weight := codes_of(key, entry)) and (weight != key or key.endswith(".weight"))
        if is_codes or entry.dtype.startswith(("F8", "F6", "F4")):
            raise CheckpointError(
                f"{key} in {entry.file} is packed ({entry.dtype}), but config.json has no "
                "quantization_config to say how: restore the config that came with these weights"
            )


def usual_dtype(entries: Mapping[str, Entry]) -> torch.dtype:
    """That of the largest tensor that is not quantized.

    transformers would take the first, which may be a scale.
    """
    sizes = [
        (math.prod(entry.shape), entry.dtype)
        for key, entry in entries.items()
        if entry.dtype in FLOATS and not _SCALE_LIKE.search(key)
    ]
    return FLOATS[max(sizes, default=(0, "BF16"))[1]]


def _absent_part(name: str, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """The layer or tower that this name is in, if the model lacks all of it."""
    parts = name.split(".")[:-1]
    for count, part in enumerate(parts, 1):
        if (prefix := ".".join(parts[:count])) not in modules:
            return prefix
        if part.isdecimal() or not own_children(modules[prefix]):
            break
    return None


def _misfit(first: str, count: int, entries: Mapping[str, Entry], fault: str) -> CheckpointError:
    others = f" and {count - 1} like it" * (count > 1)
    return CheckpointError(f"{first} in {entries[first].file}{others} {fault}: {AGAIN}")


def _check_shape(
    model: PreTrainedModel, name: str, shape: tuple[int, ...], least_axes: int = 2
) -> str | None:
    if shape != (wanted := tuple(model.get_parameter_or_buffer(name).shape)) or len(shape) < least_axes:
        return f"would give {name} the shape {list(shape)}, but the model needs {list(wanted)}"
    return None


def checked_shapes(
    model: PreTrainedModel,
    mapping: KeyMapping,
    shapes: Mapping[str, tuple[int, ...]],
    entries: Mapping[str, Entry],
    least_axes: int = 2,
    first: str | None = None,
) -> dict[str, tuple[int, ...]]:
    """The shapes of the mapping's parameters, which its keys must fill exactly. A message names `first`."""
    keys = first or next(iter(mapping.sources)), len(mapping.sources), entries
    try:
        converted = mapping.convert(model, shapes)
    except (RuntimeError, ValueError, IndexError) as error:
        raise _misfit(*keys, f"do not fit together into {mapping.target} ({error})") from error
    for name, shape in converted.items():
        if fault := _check_shape(model, name, shape, least_axes):
            raise _misfit(*keys, fault)
    return converted


def check_shapes(
    model: PreTrainedModel, entries: Mapping[str, Entry], key_mapping: dict[str, str] | None = None
) -> None:
    """Of the unquantized weights. transformers would read it all, and then raise a RuntimeError."""
    shapes = {key: entry.shape for key, entry in entries.items()}
    for mapping in trace(model, family_transforms(model, key_mapping), shapes)[0]:
        if mapping.keeps_rows and not any(codes_of(key, entries[key]) for key in mapping.sources):
            checked_shapes(model, mapping, shapes, entries, least_axes=0)


def _on_meta(matrix: Matrix, shape: tuple[int, ...], block: tuple[int, int]) -> QuantizedWeight:
    """A weight of this shape, stored as the matrix is."""
    spec, scales, qdata = FORMATS[matrix.format], scales_shape(shape, block), matrix.parts["qdata"]
    shapes = {
        "qdata": qdata.shape if len(qdata.shape) == 4 else (*shape[:-1], shape[-1] // spec.per_byte),
        "scale": scales,
        "zero_point": zero_points_shape(scales, spec),
        "global_scale": (*shape[:-1], 1),
    }
    parts = {
        name: torch.empty(shapes[name], dtype=one.dtype, device="meta") for name, one in matrix.parts.items()
    }
    return QuantizedWeight(parts["qdata"], parts["scale"], matrix.format, block).with_parts(parts)


def _spread(scales: Stored, height: int, rows: int) -> Stored:
    return Stored(
        scales.dtype, (rows, scales.shape[1]), lambda read: spread_rows(scales.convert(read), height, rows)
    )


class _Planner:
    def __init__(self, model: PreTrainedModel, reader: Reader, format: Format) -> None:
        self.model, self.reader, self.entries = model, reader, reader.entries
        self.matrices = Matrices(reader, [Scheme(*scheme) for scheme in format.schemes])
        self.plan = Plan(self.matrices)
        self.aliases: dict[str, str] = {}
        self.taken: set[str] = set()
        self.stacked: set[str] = set()

    def key(self, weight: str) -> str:
        return self.matrices.codes.get(weight, weight)

    def where(self, weight: str) -> str:
        return f"{self.key(weight)} in {self.entries[self.key(weight)].file}"

    def plain(self, key: str) -> Stored:
        return Stored.plain(key, self.entries[key])

    def describe(self, weights: list[str], target: str, flips: bool = False) -> dict[str, Matrix]:
        """Of the matrices that go into one parameter."""
        first = next(weight for weight in weights if weight in self.matrices.codes)
        found, forms = {}, {}
        for weight in (first, *(weight for weight in weights if weight != first)):
            forms[weight] = self.entries[self.key(weight)].dtype
            if forms[weight] == self.entries[self.key(first)].dtype:
                found[weight] = matrix = self.matrices.describe(weight, flips)
                dtypes = ", ".join(f"{name} in {part.dtype}" for name, part in matrix.parts.items())
                forms[weight] += f" (blocks of {matrix.block[0]} by {matrix.block[1]}, {dtypes})"
            if forms[weight] != forms[first]:
                raise CheckpointError(
                    f"{self.where(weight)} is {forms[weight]} and {self.key(first)} is {forms[first]}, but "
                    f"both go into {target}, which hmc_hf can only load if all its parts are packed alike"
                )
            self.taken.update(matrix.keys, matrix.skipped)
            self.plan.skipped += matrix.skipped
            self.aliases |= {one.key: weight + ENDINGS[name] for name, one in matrix.parts.items() if one.key}
        self.plan.described |= found
        return found

    def add(self, name: str, weight: QuantizedWeight) -> None:
        module, _, last = name.rpartition(".")
        self.plan.weights[module][last] = weight

    def join(self, stack: Stack, converter: ScaleConverter | None = None) -> None:
        """Split experts. They are quantized or not, and [outputs, inputs] whatever the parameter is."""
        keys, target = stack.keys, stack.target
        is_packed = any(key in self.matrices.codes for key in keys)
        found = self.describe(keys, target) if is_packed else {}
        shapes = {found[key].shape if is_packed else self.entries[key].shape for key in keys}
        named = self.key(keys[0]), len(keys), self.entries
        if len(shapes) > 1 or len(min(shapes)) != 2 or len(set(map(len, stack.projections))) > 1:
            raise _misfit(*named, f"do not fit together into {target} (their shapes or their counts differ)")
        (rows, columns), count = min(shapes), len(stack.projections)
        shape, transposed = (len(keys) // count, count * rows, columns), self.is_columnwise(target)
        if fault := _check_shape(self.model, target, (shape[0], *shape[:0:-1]) if transposed else shape):
            raise _misfit(*named, fault)
        if not is_packed:
            self.taken.update(keys)
            self.stacked.add(target)
            stacked = Stacked(stack, {key: self.plain(key) for key in keys})
            self.plan.tensors[target] = Lazy(stacked, self.reader, False, transposed)
            return
        first = found[keys[0]]
        height, width = first.block
        is_ragged = height > 1 and count > 1 and (rows % height or stack.interleaved)
        if is_ragged and converter:
            converter.spread = height
        for name in first.parts:
            parts = {key: matrix.parts[name] for key, matrix in found.items()}
            if is_ragged and name == "scale":
                parts = {key: _spread(scales, height, rows) for key, scales in parts.items()}
            self.stacked.add(target + ENDINGS[name])
            self.plan.tensors[target + ENDINGS[name]] = Lazy(Stacked(stack, parts), self.reader, True)
        self.add(
            target,
            replace(_on_meta(first, shape, (1 if is_ragged else height, width)), transposed=transposed),
        )

    def is_columnwise(self, target: str) -> bool:
        return is_columnwise(self.model.get_submodule(target.rpartition(".")[0]))

    def convert(self, mapping: KeyMapping) -> None:
        """Quantized matrices or stacks, whose parts each go through any converter of the family."""
        weights, target = list(mapping.sources), mapping.target
        first = next(weight for weight in weights if weight in self.matrices.codes)
        entry = self.entries[self.key(first)]
        is_fp8, flips = DTYPES[entry.dtype] in FP8, False
        if is_fp8:
            shapes = {weight: self.entries[self.key(weight)].shape for weight in weights}
            wanted = checked_shapes(self.model, mapping, shapes, self.entries)[target]
            flips = self.is_columnwise(target) != mapping.transposes(entry.shape, wanted)
        found = self.describe(weights, target, flips)
        matrix, shapes = found[first], {weight: one.shape for weight, one in found.items()}
        if is_cut := len(matrix.parts["qdata"].shape) == 4:  # GPT-OSS's, which stands for its transpose
            shapes[first] = (matrix.shape[0], *matrix.shape[:0:-1])
        targets = checked_shapes(self.model, mapping, shapes, self.entries, first=self.key(first))
        block = mapping.carry_blocks(matrix.block, matrix.shape, list(targets.values()))
        is_moved = mapping.transposes(matrix.shape, targets[target])
        if block is None or (block[1] % BLOCK > 1 if is_fp8 else is_moved):
            raise CheckpointError(
                f"hmc_hf cannot carry the scales of {self.where(first)} into {target}: this family "
                f"rearranges the weight across its blocks of {matrix.block[0]} by {matrix.block[1]}"
            )
        for weight, one in found.items():
            for name, part in one.parts.items():
                self.plan.tensors[part.key or weight + ENDINGS[name]] = Lazy(part, self.reader, True)
        for name, shape in targets.items():
            self.add(name, _on_meta(matrix, matrix.shape if is_cut else shape, block))

    def check_unexpected_keys(
        self, unexpected_keys: Mapping[str, str], quantized_modules: Container[str]
    ) -> None:
        """transformers itself reports the others. A layer that never runs may hold anything."""
        drafts = ignored_on_load(self.model)
        modules, codes = dict(self.model.named_modules()), set(self.matrices.codes.values())
        parts = {key: _absent_part(name, modules) for key, name in unexpected_keys.items()}
        unloaded = {part for key, part in parts.items() if part and not _SCALE_LIKE.search(key)}
        for key, name in unexpected_keys.items():
            if parts[key] in unloaded or any(
                re.search(pattern, one) for pattern in drafts for one in (key, name)
            ):
                continue
            if key in codes or _SCALE_LIKE.search(key) or name.rpartition(".")[0] in quantized_modules:
                raise CheckpointError(
                    f"{key} in {self.entries[key].file} would go unused, so the model would not compute what "
                    "the checkpoint means. It belongs to a scheme or a layer that hmc_hf does not know."
                )


def plan(model: PreTrainedModel, transforms: list[WeightTransform], reader: Reader, format: Format) -> Plan:
    """`model` is the stock model on the meta device, and `transforms` are its family's."""
    planner, transforms = _Planner(model, reader, format), with_scales(transforms)
    found, codes = planner.plan, planner.matrices.codes
    floats = {name for name, one in model.named_parameters(remove_duplicate=False) if one.is_floating_point()}
    weights = [
        *codes,
        *(key for key in planner.matrices.plain if key.endswith("weight") and key not in codes),
    ]
    mappings, strays = trace(model, transforms, weights)
    for mapping in mappings:
        if mapping.target not in floats or not any(key in codes for key in mapping.sources):
            continue
        if (projections := mapping.projections) and not planner.is_columnwise(mapping.target):
            planner.join(Stack(mapping.target, projections), mapping.converter)
        else:
            planner.convert(mapping)
    for stack in stacks.find(model, strays):
        planner.join(stack)
        found.joins_for_family = True

    for_the_cache = {*format.skipped, *filter(_FOR_THE_CACHE.search, reader.entries)}
    rest = [key for key in reader.entries if key not in planner.taken]
    for key, name in trace(model, transforms, rest)[1].items():
        if key in for_the_cache:
            found.skipped.append(key)
        else:
            found.unexpected_keys[key] = name
    planner.check_unexpected_keys(found.unexpected_keys, found.weights)
    if not found.weights:
        raise CheckpointError(
            f"config.json says that the checkpoint is {format.name}, but none of its weights is packed"
        )
    found.tensors |= {key: Lazy(planner.plain(key), reader, False) for key in set(rest) - set(found.skipped)}
    for converter in transforms:
        if isinstance(converter, ScaleConverter):
            converter.converted = frozenset(planner.stacked)
    found.transforms = [
        Aliases({key: name for key, name in planner.aliases.items() if key != name}),
        *transforms,
    ]
    return found
