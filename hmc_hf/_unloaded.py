"""The tensors of a checkpoint that its model class never loads, such as draft layers or a vision tower.

`save_pretrained` writes only what was loaded, so whatever writes a model carries these over.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from hmc_hf._loading import meta_model
from hmc_hf._quantized import files, formats, reading
from hmc_hf._quantized.files import WEIGHTS, Entry, Source
from hmc_hf._quantized.matrices import codes_of
from hmc_patches.quantized import key_mappings

_SHARD_BYTES = 1 << 30
#: Older checkpoints hold these buffers, which a model now computes.
_COMPUTED = re.compile(r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)$")
_PART = re.compile(r"(model\.)?((language_model\.)?layers\.\d+|[^.]+)")


@dataclass(frozen=True)
class Unloaded:
    """
    Attributes:
        published: The keys of the other tensors, as they would be without quantizing.
    """

    entries: dict[str, Entry]
    published: tuple[str, ...] = ()

    @property
    def keys(self) -> list[str]:
        return list(self.entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __str__(self) -> str:
        """Such as "12 tensors that the model does not load (mtp)"."""
        parts = list(dict.fromkeys(found[0] for key in self.entries if (found := _PART.match(key))))
        named = ", ".join(parts[:4]) + (", ..." if len(parts) > 4 else "")
        count = len(self.entries)
        return f"{count:,} tensor{'s' * (count != 1)} that the model does not load ({named})"

    def carry_over(self, folder: Path) -> None:
        """Adds them, as further shards, to the model that `save_pretrained` has written in `folder`.

        It holds 1 GiB at a time, or one tensor. The shards are renamed, so `folder` must be a staged one.
        """
        if not self:
            return
        saved = files.read_headers(Source(folder, {}).shards(WEIGHTS))
        if not saved:
            raise FileNotFoundError(f"{folder} has no {WEIGHTS} to add {self} to")
        lacking = {key: entry for key, entry in self.entries.items() if key not in saved}
        added = files.split({key: entry.nbytes for key, entry in lacking.items()}, _SHARD_BYTES)
        if not added:
            return
        tensors = files.read_tensors(lacking)

        def write(number: int, path: Path) -> None:
            save_file(dict(itertools.islice(tensors, len(added[number]))), path, metadata={"format": "pt"})

        files.add_shards(folder, [{key: lacking[key].nbytes for key in keys} for keys in added], write)


def among(
    model: PreTrainedModel, entries: Mapping[str, Entry], unexpected_keys: Mapping[str, str]
) -> Unloaded:
    """`unexpected_keys` has the keys that lead to nothing in the model, with their names in memory."""
    stale = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    if getattr(model.config, "tie_word_embeddings", False):
        stale.add("lm_head.weight")  # a copy of the embeddings, which may since have trained
    kept = {key for key, name in unexpected_keys.items() if name not in stale and not _COMPUTED.search(key)}
    published = tuple(codes_of(key, entry) or key for key, entry in entries.items() if key not in kept)
    return Unloaded({key: entry for key, entry in entries.items() if key in kept}, published)


def in_source(source: Source, config: PreTrainedConfig) -> Unloaded:
    format = formats.detect(source, config)
    paths = formats.weight_files(source, config, format)
    entries = files.read_headers(paths)
    model = meta_model(config, len(entries))
    transforms = key_mappings.family_transforms(model)
    if format is None:
        return among(model, entries, key_mappings.trace(model, transforms, entries)[1])
    with files.Reader(entries) as reader:
        return among(model, entries, reading.plan(model, transforms, reader, format).unexpected_keys)


def find(name: str, config: PreTrainedConfig) -> Unloaded:
    """Those of a folder or a hub name, in safetensors or .bin files. It reads no weights."""
    return in_source(Source(name, {}), config)
