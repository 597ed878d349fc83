"""A checkpoint's tensors with an adapter's updates in them."""

import functools
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import GENERATION_CONFIG_NAME

from hmc_hf import _file_checks
from hmc_hf._errors import CheckpointError
from hmc_hf._loading import meta_model
from hmc_hf._merge.updates import Updates
from hmc_hf._on_disk.loading import one_expert_each
from hmc_hf._quantized import other_files, reading
from hmc_hf._quantized.files import DTYPE_NAMES, Source
from hmc_hf._quantized.recipes import largest
from hmc_hf._quantized.unquantized import Checkpoint, Derived, Tensors
from hmc_hf._routing.biases import BIAS_NAMES
from hmc_patches.compat.transformers import as_saved, kept_in_float32
from hmc_patches.quantized import key_mappings
from hmc_patches.quantized.key_mappings import KeyMapping


class Cast(Derived):
    """What has another dtype than the rest keeps it, as do selection biases and the model's float32 parts."""

    def __init__(self, base: Checkpoint, dtype: torch.dtype) -> None:
        super().__init__(base)
        usual, kept = (
            DTYPE_NAMES[reading.usual_dtype(base.entries)],
            [*kept_in_float32(self.model, strictly=True), *BIAS_NAMES],
        )
        mappings = key_mappings.trace(self.model, key_mappings.family_transforms(self.model), self.entries)[0]
        exempt = {key for one in mappings if any(part in one.target for part in kept) for key in one.sources}
        for key, entry in base.entries.items():
            if entry.dtype == usual and not (key in exempt and usual == "F32"):
                self.entries[key] = entry._replace(dtype=DTYPE_NAMES[dtype])
        for settings in (self.settings, *(one for one in self.settings.values() if isinstance(one, dict))):
            names = settings.keys() & {"dtype", "torch_dtype"} or ["dtype"] * (settings is self.settings)
            settings.update(dict.fromkeys(names, str(dtype).removeprefix("torch.")))

    def tensors(self, keys: Iterable[str]) -> Tensors:
        return self.base.tensors(keys)


class Merged(Derived):
    """
    Attributes:
        changed: The mapping of each key that the adapter changes.
    """

    def __init__(self, base: Checkpoint, adapter: Source) -> None:
        super().__init__(base)
        reading.check_shapes(base.model, base.entries)
        self._updates = Updates(base.model, adapter)
        wanted = {*self._updates.stacks, *self._updates.steps}
        #: For each key that the base lacks, the one that has its values.
        self._copies: dict[str, str] = {}
        if any(wanted & set(pair) for pair in base.model.all_tied_weights_keys.items()):
            self._untie()
        self.changed: dict[str, KeyMapping] = {}
        missing = set(wanted)
        for mapping in self._mappings():
            targets = [mapping.target] if mapping.has_one_target else mapping.convert(self.model, self.shapes)
            if not wanted.isdisjoint(targets):
                self.changed |= dict.fromkeys(mapping.sources, mapping)
                missing.difference_update(targets)
        if missing:
            raise CheckpointError(f"the base has no weights for {min(missing)}: download it again")
        for key in (key for key, mapping in self.changed.items() if mapping.target.endswith(BIAS_NAMES)):
            self.entries[key] = self.entries[key]._replace(dtype="F32")  # 16 bits would undo the balancing
        self._take_files(adapter)
        # Keys that come from one conversion lie near each other.
        self._expert_deltas = functools.lru_cache(2)(self._make_expert_deltas)
        self._whole = functools.lru_cache(1)(self._make_whole)

    def _mappings(self) -> list[KeyMapping]:
        return key_mappings.trace(self.model, key_mappings.family_transforms(self.model), self.entries)[0]

    def _untie(self) -> None:
        keys = {mapping.target: next(iter(mapping.sources)) for mapping in self._mappings()}
        for pair in self.model.all_tied_weights_keys.items():
            for lacking, other in (pair, pair[::-1]):
                if lacking not in keys and other in keys:
                    (key,) = as_saved(
                        self.model, key_mappings.saving_transforms(self.model), {lacking: torch.empty(0)}
                    )
                    self._copies[key], self.entries[key] = keys[other], self.entries[keys[other]]
        for config in (self.config, self.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False
        for settings in (self.settings, self.settings.get("text_config", {})):
            settings["tie_word_embeddings"] = False
        self.model = meta_model(self.config, len(self.entries))
        self.remarks.append("The adapter changes the embedding or the head, so they are no longer tied.")

    def _take_files(self, adapter: Source) -> None:
        """Its tokenizer and its generation config, where it has them."""
        names = [GENERATION_CONFIG_NAME]
        _file_checks.read_generation_config(adapter)
        if settings := adapter.find("tokenizer_config.json"):
            _file_checks.check_tokenizer(adapter)
            names += [*other_files.TOKENIZER_SETTINGS, *other_files.VOCABULARIES]
            stale = (*other_files.TOKENIZER_SETTINGS, other_files.TEMPLATES)
            self.other_files = {
                name: path for name, path in self.other_files.items() if not name.startswith(stale)
            }
            self.other_files |= other_files.templates(Path(settings).parent)
        self.other_files |= {name: Path(path) for name in names if (path := adapter.find(name))}

    def before(self, keys: Iterable[str]) -> Tensors:
        """The base's tensors."""
        keys = list(keys)
        own = self.base.tensors(key for key in keys if key not in self._copies)
        for key in keys:
            yield key, next(self.base.tensors([self._copies[key]]) if key in self._copies else own)[1]

    def _make_expert_deltas(self, first_key: str, expert: int) -> dict[str, Tensor]:
        """Of the keys that hold this expert, alone or in a stack."""
        mapping = self.changed[first_key]
        if len(self.shapes[first_key]) == 2:
            mapping = mapping.only(own[expert] for own in mapping.keys_by_pattern)
        delta = self._updates.delta(mapping.target, slice(expert, expert + 1))
        return mapping.undo(one_expert_each(self.model), {mapping.target: delta})

    def _make_whole(self, first_key: str) -> dict[str, Tensor]:
        mapping = self.changed[first_key]
        parameters = mapping.apply(
            self.model, {key: one.float() for key, one in self.before(mapping.sources)}
        )
        return mapping.undo(
            self.model, {name: self._updates.apply(name, one) for name, one in parameters.items()}
        )

    def after(self, key: str, tensor: Tensor) -> Tensor:
        """In float32. A stack of experts is never in memory, unless it is one tensor in the files."""
        mapping = self.changed[key]
        first = next(iter(mapping.sources))
        if mapping.converter is None and mapping.target not in self._updates.stacks:
            result = self._updates.apply(mapping.target, tensor.float())
        elif not mapping.has_one_target or mapping.target in self._updates.steps:
            result = self._whole(first)[key].clone()
        elif tensor.ndim == 2:
            expert = next(keys.index(key) for keys in mapping.keys_by_pattern if key in keys)
            result = self._expert_deltas(first, expert)[key] + tensor
        else:
            result = tensor.to(torch.float32, copy=True)
            for expert, values in enumerate(result):
                values += self._expert_deltas(first, expert)[key][0]
        largest(f"{key}, with the adapter,", result)
        return result

    def tensors(self, keys: Iterable[str]) -> Tensors:
        for key, tensor in self.before(keys):
            yield key, self.after(key, tensor) if key in self.changed else tensor
