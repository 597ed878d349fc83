"""Which keys of a checkpoint make which parameters, and how scales follow their weights between the two.

transformers describes each family's files by renamings and converters that know nothing of scales. Ours take
the key of a scale or a zero point for its weight's key with an ending, and treat it as the weight.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform

from hmc_patches.compat.transformers import CONVERSIONS, as_saved, patterns_of
from hmc_patches.core.weights import SCALE, split_ending

_JOINING = {"MergeModulelist", "Concatenate", "ErnieFuseAndSplitTextVisionExperts"}
_CUTTING = {"Chunk", "Split"}
#: With these, rows stay whole. The last is a no-op on a single tensor.
_BY_ROW = _JOINING | _CUTTING | {"Interleave", "PermuteForRope", "Transpose", "Inkling2LoopDequantizeExperts"}


def _rename(rename: Callable[[str], tuple[str, str | None]], key: str) -> tuple[str, str | None]:
    weight, ending = split_ending(key)
    renamed, pattern = rename(weight)
    return renamed + ending, pattern


class Aliases(loading.WeightRenaming):
    """Whole keys for whole keys."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__("hmc_aliases", "hmc_aliases")
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.names.get(source_key, source_key), None

    def was_used(self) -> bool:
        return True

    def reverse_transform(self) -> "Aliases":
        return Aliases({new: old for old, new in self.names.items()})


class ScaleRenaming(loading.WeightRenaming):
    def __init__(self, inner: WeightTransform) -> None:
        super().__init__("hmc_scales", "hmc_scales")
        self.inner = inner

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _rename(self.inner.rename_source_key, source_key)

    def was_used(self) -> bool:
        return self.inner.was_used()

    def reverse_transform(self) -> "ScaleRenaming":
        return ScaleRenaming(self.inner.reverse_transform())


class ScaleConverter(loading.WeightConverter):
    """
    Attributes:
        transposes: Whether weights are transposed on loading, where the family's converter decides that by
            their shape. The scales' shape could decide otherwise.
        spread: The height of blocks that joining would leave ragged. Each row then gets its own copy of its
            scales.
        converted: Keys that it leaves alone, since they already are as in memory.
    """

    converted: frozenset[str] = frozenset()
    transposes: bool | None = None
    spread = 0
    saving = False

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (
            (source_key, None)
            if source_key in self.converted
            else _rename(super().rename_source_key, source_key)
        )

    def reverse_transform(self) -> "ScaleConverter":
        reverse = super().reverse_transform()
        reverse.spread, reverse.saving = self.spread, not self.saving
        return reverse

    def convert(self, layer_name: str, model: PreTrainedModel = None, **kwargs: Any) -> dict[str, Any]:
        if not split_ending(layer_name)[1]:
            return super().convert(layer_name, model=model, **kwargs)
        if self.transposes is not None:
            self.operations = [loading.Transpose(-2, -1 if self.transposes else -2)]
        if self.spread and not self.saving:
            rows = model.get_parameter(layer_name).shape[-2] // len(self.source_patterns)
            for pattern, tensors in self.materialize_tensors().items():
                self.collected_tensors[pattern] = [
                    spread_rows(tensor, self.spread, rows) for tensor in tensors
                ]
        converted = super().convert(layer_name, model=model, **kwargs)
        if self.spread and self.saving:
            return {key: tensor[..., :: self.spread, :] for key, tensor in converted.items()}
        return converted


def spread_rows(scales: Tensor, height: int, rows: int) -> Tensor:
    return scales.index_select(-2, torch.arange(rows, device=scales.device) // height)


class WholeConversion(loading.WeightConverter):
    """For saving: one function takes all the tensors, by their names in memory, to those on disk."""

    def __init__(self, function: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
        super().__init__("hmc_all", "hmc_all", [loading.Transpose()])
        self.function, self.tensors = function, dict[str, Tensor]()

    def __deepcopy__(self, memo: object) -> "WholeConversion":
        return self

    def reverse_transform(self) -> "WholeConversion":
        return WholeConversion(self.function)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return "hmc_all", self.source_patterns[0]

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, tensor: Tensor) -> None:
        self.tensors[source_key] = tensor

    def convert(self, layer_name: str, **_: object) -> dict[str, Tensor]:
        return self.function(self.tensors)


def with_scales(transforms: Iterable[WeightTransform]) -> list[WeightTransform]:
    def wrap(one: WeightTransform) -> WeightTransform:
        if isinstance(one, Aliases | ScaleRenaming | ScaleConverter):
            return one
        if not isinstance(one, loading.WeightConverter):
            return ScaleRenaming(one)
        converter = ScaleConverter(*patterns_of(one), one.operations, one.force_cpu)
        converter.scope_prefix, converter.base_model_prefix = one.scope_prefix, one.base_model_prefix
        return converter

    return [wrap(one) for one in transforms]


def _steps(transform: WeightTransform) -> set[str]:
    return {type(operation).__name__ for operation in getattr(transform, "operations", ())}


def renamings_among(transforms: Iterable[WeightTransform]) -> list[WeightTransform]:
    return [one for one in transforms if isinstance(one, loading.WeightRenaming)]


def family_transforms(model: nn.Module, key_mapping: dict[str, str] | None = None) -> list[WeightTransform]:
    return get_model_conversion_mapping(model, key_mapping)


def saving_transforms(model: PreTrainedModel) -> list[WeightTransform]:
    """Those that the model was loaded with, unless that would save stacked what its family saves split."""
    usual = [
        one
        for one in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(one, loading.PrefixChange)
    ]
    used = getattr(model, CONVERSIONS, None)

    def splits(transforms: list[WeightTransform]) -> bool:
        return any("MergeModulelist" in _steps(one) for one in transforms)

    return with_scales(usual if used is None or (splits(usual) and not splits(used)) else used)


def saved_shapes(model: PreTrainedModel, transforms: list[WeightTransform]) -> dict[str, tuple[int, ...]]:
    """The keys that `save_pretrained` would write with these transforms, tied weights included."""
    tensors = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    return {key: tuple(tensor.shape) for key, tensor in as_saved(model, transforms, tensors).items()}


@dataclass
class KeyMapping:
    """Keys that become one parameter, or several together.

    Attributes:
        target: The first of the parameters.
        sources: Each key, with the converter's pattern that it matches.
    """

    target: str
    converter: WeightTransform
    sources: dict[str, str | None] = field(default_factory=dict)

    def apply(self, model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters, if the keys hold these."""
        if self.converter is None:
            return {self.target: tensors[next(iter(self.sources))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources.items():
            converter.add_tensor(self.target, key, pattern, tensors[key])
        converted = converter.convert(self.target, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in converted.items()}

    def undo(self, model: PreTrainedModel, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the keys must hold for `apply` to give these."""
        if self.converter is None:
            return {next(iter(self.sources)): parameters[self.target]}
        saved = as_saved(model, [self.converter], parameters)
        by_pattern: dict[str | None, list[Tensor]] = {}
        for name in sorted(saved, key=loading.dot_natural_key):
            by_pattern.setdefault(self.converter.rename_source_key(name)[1], []).append(saved[name])
        return {key: by_pattern[pattern].pop(0) for key, pattern in self.sources.items()}

    def convert(
        self, model: PreTrainedModel, shapes: Mapping[str, Sequence[int]]
    ) -> dict[str, tuple[int, ...]]:
        """The parameters' shapes, if the keys have these."""
        tensors = {key: torch.empty(shapes[key], device="meta") for key in self.sources}
        return {name: tuple(tensor.shape) for name, tensor in self.apply(model, tensors).items()}

    def only(self, keys: Iterable[str]) -> "KeyMapping":
        """The same conversion of some of the keys, such as one expert's."""
        return KeyMapping(self.target, self.converter, {key: self.sources[key] for key in keys})

    @property
    def has_one_target(self) -> bool:
        return self.converter is None or len(self.converter.target_patterns) == 1

    @property
    def projections(self) -> list[list[str]] | None:
        """If all it does is stack matrices and put the stacks' rows together: each stack's keys, in order."""
        steps = [
            (type(step).__name__, getattr(step, "dim", None))
            for step in getattr(self.converter, "operations", ())
        ]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return None
        return self.keys_by_pattern

    @property
    def keys_by_pattern(self) -> list[list[str]]:
        return [
            [key for key, own in self.sources.items() if own == one] for one in self.converter.source_patterns
        ]

    @property
    def keeps_rows(self) -> bool:
        return _steps(self.converter) <= _BY_ROW

    def transposes(self, source: Sequence[int], target: Sequence[int]) -> bool:
        """Whether the last two axes change places."""
        operations = getattr(self.converter, "operations", ())
        return any(
            isinstance(step, loading.Transpose) and not (step.check_dims and tuple(source) == tuple(target))
            for step in operations
        )

    def carry_blocks(
        self, block: tuple[int, int], source: Sequence[int], targets: list[tuple[int, ...]]
    ) -> tuple[int, int] | None:
        """Readies the converter for scales of this block.

        Returns the parameters' block, or None if they have none.
        """
        steps, height = _steps(self.converter), block[0]
        if not self.keeps_rows:
            return None
        if "Transpose" in steps:
            self.converter.transposes = self.transposes(source, targets[0])
            return block[::-1] if self.converter.transposes else block
        if height == 1 or steps <= {"MergeModulelist"}:
            return block
        if steps <= _JOINING:
            if source[-2] % height:
                self.converter.spread = height
            return (1, block[1]) if self.converter.spread else block
        return block if steps <= _CUTTING and not any(shape[-2] % height for shape in targets) else None


def trace(
    model: PreTrainedModel, transforms: Sequence[WeightTransform], keys: Iterable[str]
) -> tuple[list[KeyMapping], dict[str, str]]:
    """The mappings of these keys, and the new names of those that lead to nothing in the model."""
    renamings = renamings_among(transforms)
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    known, prefix = model.state_dict(), model.base_model_prefix
    mappings: dict[str, KeyMapping] = {}
    unexpected_keys = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if target not in known and key in known:
            target, pattern = key, None
        if target in known:
            mappings.setdefault(target, KeyMapping(target, by_pattern.get(pattern))).sources[key] = pattern
        else:
            unexpected_keys[key] = target
    return list(mappings.values()), unexpected_keys


def keep_names(model: PreTrainedModel, published: Iterable[str]) -> None:
    """Has `save_pretrained` write these keys, which the model was loaded from.

    transformers cannot undo all its renamings. It would write hardly any of DeepSeek-V4's as it was.
    """
    if not (own := vars(model).get(CONVERSIONS)):
        return
    family, place = family_transforms(model), sum(isinstance(one, Aliases) for one in own)
    theirs = {mapping.target: mapping.sources for mapping in trace(model, family, published)[0]}
    names: dict[str, str] = {}
    for ours in trace(model, family, saved_shapes(model, own[place:]))[0]:
        sources = theirs.get(ours.target, {})
        if list(sources.values()) == list(ours.sources.values()) and not split_ending(ours.target)[1]:
            names |= {key: saved for key, saved in zip(sources, ours.sources, strict=True) if key != saved}
    if names:
        vars(model)[CONVERSIONS] = [*own[:place], ScaleRenaming(Aliases(names)), *own[place:]]


def lost_by_stock(model: PreTrainedModel, shapes: Mapping[str, Sequence[int]]) -> set[str]:
    """The keys whose scales transformers by itself would not find.

    It would only warn, and load them unscaled.
    """
    transforms, lost = family_transforms(model), set()
    renamings = renamings_among(transforms)
    for mapping in trace(model, transforms, shapes)[0]:
        patterns = patterns_of(mapping.converter)[0] if mapping.converter else []
        joined = _steps(mapping.converter) <= {"MergeModulelist", "Concatenate"}
        followed = joined and all(pattern.endswith(".weight") for pattern in patterns)
        for key in mapping.sources:
            weight, scale = (loading.apply_renamings(name, renamings) for name in (key, key + SCALE))
            if not (
                followed and len(shapes[key]) == 2 and weight.endswith(".weight") and scale == weight + SCALE
            ):
                lost.add(key)
    return lost


def opens_in_stock(
    model: PreTrainedModel, shapes: Mapping[str, Sequence[int]], quantized: Iterable[str]
) -> bool:
    """Whether transformers by itself restores a file with these keys.

    It takes any `.scale` for a weight's.
    """
    known = model.state_dict()
    if any(key.endswith(".scale") and key not in known for key in shapes):
        return False
    return not lost_by_stock(model, {key: shapes[key] for key in quantized})
