"""Quantizes a checkpoint on disk, holding one shard of the result at a time."""

import itertools
import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import Tensor

from hmc_hf import _file_checks
from hmc_hf._loading import meta_model, read_config
from hmc_hf._publish import new_folder
from hmc_hf._quantize import VLLM_SCALE, announce, check_for_vllm
from hmc_hf._quantized import compressed, formats, mxfp8, reading
from hmc_hf._quantized.files import (
    FLOATS,
    INDEX,
    WEIGHTS,
    CheckpointError,
    Source,
    read_headers,
    read_tensors,
    shard_name,
    split,
    write_json,
)
from hmc_hf._quantized.quantizer import unquantized_modules
from hmc_hf._quantized.recipes import Recipe, largest
from hmc_hf._unloaded import among
from hmc_patches.compat.transformers import require_quantizing
from hmc_patches.core.weights import SCALE
from hmc_patches.quantized import key_mappings, targets
from hmc_patches.quantized.key_mappings import KeyMapping
from hmc_patches.quantized.stacks import is_columnwise

_WEIGHT_FILES = (
    "*.safetensors",
    f"*{INDEX}",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.gguf",
    "*.h5",
    "*.msgpack",
    "*.onnx",
    "adapter_config.json",  # a loader would look for its weights
)
_TEMPLATES = "additional_chat_templates"


def _owner(mapping: KeyMapping) -> str:
    return mapping.target.rpartition(".")[0]


class Conversion:
    """What becomes of each tensor. Making it reads only headers, and finds what would go wrong later."""

    def __init__(self, name: str, skip: Sequence[str], for_vllm: bool, format: str = "mxfp8") -> None:
        require_quantizing()
        config, source = read_config(name), Source(name, {})
        if found := formats.detect(source, config):
            raise ValueError(f"{name} is already quantized ({found.name}): start from the original weights")
        self.paths = source.weights(config)
        if not self.paths:
            raise CheckpointError(f"{name} has no {WEIGHTS}: download or save the model again")
        self.entries = read_headers(self.paths)
        reading.check_plain(self.entries)
        _file_checks.check_tokenizer(source)
        _file_checks.read_generation_config(source)
        self.folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, ignore_patterns=["*/*", *_WEIGHT_FILES])
        )
        self.copied, self.left_out = self._other_files()
        self.for_vllm, self.is_compressed = for_vllm, format != "mxfp8"

        self.model = model = meta_model(config, len(self.entries))
        shapes = {key: entry.shape for key, entry in self.entries.items()}
        transforms = key_mappings.family_transforms(model)
        mappings, unexpected_keys = key_mappings.trace(model, transforms, shapes)
        self.unloaded = among(model, self.entries, unexpected_keys)
        self.choice = targets.choose(model, skip, with_head=self.is_compressed)
        self.choice.fit(model, mappings, shapes, for_stock=not self.is_compressed)
        self.recipe = Recipe(model, self.choice, format)
        self.mappings = self._checked_mappings(mappings, shapes)
        self.columnwise = {key: self._is_columnwise(one, shapes[key]) for key, one in self.mappings.items()}
        reading.check_shapes(model, self.entries)
        announce(self.choice)
        self.forms: dict[str, compressed.Form] = {}
        self.opens_in_stock = False
        if self.is_compressed:
            # Of the transforms, those that have matched a key.
            used = key_mappings.with_scales(one for one in transforms if one.was_used())
            stacked = {one.target for key, one in self.mappings.items() if len(shapes[key]) == 3}
            self.names = compressed.Names(model, used, stacked)
            return
        if for_vllm:
            check_for_vllm({key: (shapes[key], columnwise) for key, columnwise in self.columnwise.items()})
            self.excluded = mxfp8.vllm_exclusions(shapes, self.columnwise, model.all_tied_weights_keys)
        opens = key_mappings.opens_in_stock(model, shapes, self.columnwise)
        drafts = mxfp8.plain_modules({key: shapes[key] for key in self.unloaded.keys}, ())
        self.settings = mxfp8.our_settings([*unquantized_modules(model, self.choice.weights), *drafts], opens)
        self.opens_in_stock = opens and not for_vllm

    def _other_files(self) -> tuple[list[Path], list[str]]:
        """Those to copy, and the names of those that will not be in the result in any form."""
        read = {
            name for entry in self.entries.values() for name in (entry.path, str(Path(entry.path).parent))
        }
        copied, left_out = list(self.folder.glob(f"{_TEMPLATES}/*.jinja")), []
        for path in sorted(self.folder.absolute().iterdir()):
            if path.name in ("config.json", _TEMPLATES) or path.name.endswith(INDEX) or str(path) in read:
                continue
            if path.is_file() and not any(map(path.match, _WEIGHT_FILES)):
                copied.append(self.folder / path.name)
            elif not path.name.startswith("."):
                left_out.append(path.name)
        for path in copied:
            path.open("rb").close()  # now, and not after the weights
        return copied, left_out

    def _checked_mappings(
        self, found: list[KeyMapping], shapes: dict[str, tuple[int, ...]]
    ) -> dict[str, KeyMapping]:
        """For each key to quantize."""
        wanted, mappings = self.choice.parameters(), {}
        for mapping in [mapping for mapping in found if mapping.target in wanted]:
            wanted.difference_update(reading.checked_shapes(self.model, mapping, shapes, self.entries))
            for key in mapping.sources:
                if self.entries[key].dtype not in FLOATS:
                    raise CheckpointError(
                        f"{key} is {self.entries[key].dtype}, but must be {' or '.join(FLOATS)}"
                    )
                mappings[key] = mapping
        for pair in self.choice.tied.items():
            if not wanted >= (both := {f"{name}.weight" for name in pair}):
                wanted -= both
        if wanted:
            raise CheckpointError(f"the checkpoint has no weights for {min(wanted)}: download it again")
        return mappings

    def _is_columnwise(self, mapping: KeyMapping, shape: tuple[int, ...]) -> bool:
        """Whether its keys' inputs run down their columns."""
        is_moved = mapping.transposes(shape, self.model.get_parameter(mapping.target).shape)
        return is_columnwise(self.model.get_submodule(_owner(mapping))) != is_moved

    @property
    def source_bytes(self) -> int:
        return sum(Path(path).stat().st_size for path in self.paths)

    def _size(self, key: str) -> int:
        entry = self.entries[key]
        if key not in self.mappings:
            return entry.nbytes
        each = self.recipe.bytes_per_value(_owner(self.mappings[key]), FLOATS[entry.dtype])
        return int(math.prod(entry.shape) * each)

    def _matrices(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """What compressed-tensors has in this key's place. The first key of a stack gives all of it."""
        mapping = self.mappings[key]
        if mapping.target not in self.names.stacks:
            return {key: tensor}
        first, *others = mapping.sources
        if key != first:
            return {}
        tensors = {key: tensor} | dict(read_tensors({other: self.entries[other] for other in others}))
        (stack,) = mapping.apply(self.model, tensors).values()
        is_flipped = is_columnwise(self.model.get_submodule(_owner(mapping)))
        return self.names.on_disk({mapping.target: stack.mT if is_flipped else stack})

    def _convert(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        if key not in self.mappings:
            return {key: tensor}
        largest(key, tensor)
        module = _owner(self.mappings[key])
        if not self.is_compressed:
            quantized = self.recipe.quantize(module, tensor, self.columnwise[key])
            return {key: quantized.qdata, key + (VLLM_SCALE if self.for_vllm else SCALE): quantized.scale}
        written: dict[str, Tensor] = {}
        for name, matrix in self._matrices(key, tensor).items():
            quantized = self.recipe.quantize(module, matrix, False)
            self.forms[name] = compressed.Form.of(quantized)
            written |= compressed.write(name, quantized)
        return written

    def _note_largest(self) -> None:
        keys = {key: self.entries[key] for key in self.entries if key in self.mappings}
        keys = {
            key: one
            for key, one in keys.items()
            if self.recipe.formats[_owner(self.mappings[key])] == "nvfp4"
        }
        self.recipe.note(
            (_owner(self.mappings[key]), largest(key, tensor)) for key, tensor in read_tensors(keys)
        )

    def _compressed_settings(self) -> dict[str, object]:
        """A tied head is named as its embedding is, though the files may not have it."""
        saved = {one.target: key for key, one in self.mappings.items()}
        plain = {key: entry.shape for key, entry in self.entries.items() if key not in self.mappings}
        for pair in self.model.all_tied_weights_keys.items():
            if keys := [saved[name] for name in pair if name in saved]:
                self.forms |= {name: self.forms[keys[0]] for name in pair if name not in saved}
            else:
                plain[pair[0]] = tuple(self.model.get_parameter_or_buffer(pair[0]).shape)
        return compressed.settings(self.forms, plain)

    def write(self, folder: Path, most_bytes: int, progress: Callable[[int], object]) -> int:
        """Returns the bytes of weights written.

        `progress` is told the bytes of each tensor that has been read.
        """
        self._note_largest()
        shards = split({key: self._size(key) for key in self.entries}, most_bytes)
        originals, total = read_tensors(self.entries), 0
        weight_map: dict[str, str] = {}
        with new_folder(folder) as stage:
            for number, keys in enumerate(shards, 1):
                tensors: dict[str, Tensor] = {}
                for key, tensor in itertools.islice(originals, len(keys)):
                    tensors.update(self._convert(key, tensor))
                    progress(tensor.nbytes)
                name = shard_name(number, len(shards))
                save_file(tensors, stage / name, metadata={"format": "pt"})
                weight_map |= dict.fromkeys(tensors, name)
                total += sum(tensor.nbytes for tensor in tensors.values())
            if len(shards) > 1:
                write_json(
                    stage / (WEIGHTS + INDEX), {"metadata": {"total_size": total}, "weight_map": weight_map}
                )
            self._write_the_rest(stage)
        return total

    def _write_the_rest(self, stage: Path) -> None:
        for path in self.copied:
            target = stage / path.relative_to(self.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        config = json.loads((self.folder / "config.json").read_bytes())
        config.pop("transformers_weights", None)
        if self.is_compressed:
            write_json(stage / "config.json", config | {"quantization_config": self._compressed_settings()})
        elif self.for_vllm:
            mxfp8.write_vllm_settings(stage, config, self.excluded)
        else:
            write_json(stage / "config.json", config | {"quantization_config": self.settings})
