"""Quantizes a checkpoint on disk, holding one shard of the result at a time."""

import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from hmc_hf import _file_checks
from hmc_hf._loading import meta_model, read_config
from hmc_hf._publish import new_folder
from hmc_hf._quantize import VLLM_SCALE, announce, check_finite, check_for_vllm, quantize_weight
from hmc_hf._quantized import formats, reading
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
from hmc_hf._unloaded import among
from hmc_kernels._core.quantized import BLOCK
from hmc_patches.compat.transformers import require_quantizing
from hmc_patches.core.weights import SCALE
from hmc_patches.quantized import key_mappings, targets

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


class Conversion:
    """What becomes of each tensor. Making it reads only headers, and finds what would go wrong later."""

    def __init__(self, name: str, skip: Sequence[str], for_vllm: bool) -> None:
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
        self.for_vllm = for_vllm

        model = meta_model(config, len(self.entries))
        shapes = {key: entry.shape for key, entry in self.entries.items()}
        mappings, unexpected_keys = key_mappings.trace(model, key_mappings.family_transforms(model), shapes)
        self.unloaded = among(model, self.entries, unexpected_keys)
        self.choice = targets.choose(model, skip)
        self.choice.fit(model, mappings, shapes)
        self.columnwise = self._directions(model, mappings, shapes)
        reading.check_shapes(model, self.entries)
        announce(self.choice)
        if for_vllm:
            check_for_vllm({key: (shapes[key], columnwise) for key, columnwise in self.columnwise.items()})
            self.excluded = formats.vllm_exclusions(shapes, self.columnwise, model.all_tied_weights_keys)
        opens = key_mappings.opens_in_stock(model, shapes, self.columnwise)
        drafts = formats.plain_modules({key: shapes[key] for key in self.unloaded.keys}, ())
        self.settings = formats.our_settings(
            [*unquantized_modules(model, self.choice.weights), *drafts], opens
        )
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

    def _directions(
        self, model: PreTrainedModel, found: list[key_mappings.KeyMapping], shapes: dict[str, tuple[int, ...]]
    ) -> dict[str, bool]:
        """For each key to quantize, whether its inputs run down its columns."""
        wanted, directions = self.choice.parameters(), {}
        for mapping in [mapping for mapping in found if mapping.target in wanted]:
            converted = reading.checked_shapes(model, mapping, shapes, self.entries)
            wanted.difference_update(converted)
            columnwise = targets.is_columnwise(model.get_submodule(mapping.target.rpartition(".")[0]))
            for key in mapping.sources:
                if self.entries[key].dtype not in FLOATS:
                    raise CheckpointError(
                        f"{key} is {self.entries[key].dtype}, but must be {' or '.join(FLOATS)}"
                    )
                directions[key] = columnwise != mapping.transposes(shapes[key], converted[mapping.target])
        if wanted:
            raise CheckpointError(f"the checkpoint has no weights for {min(wanted)}: download it again")
        return directions

    @property
    def source_bytes(self) -> int:
        return sum(Path(path).stat().st_size for path in self.paths)

    def _size(self, key: str) -> int:
        values = math.prod(self.entries[key].shape)
        return values + values // BLOCK if key in self.columnwise else self.entries[key].nbytes

    def _convert(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if key not in self.columnwise:
            yield key, tensor
            return
        check_finite(key, tensor)
        quantized = quantize_weight(tensor, self.columnwise[key])
        yield key, quantized.qdata
        yield key + (VLLM_SCALE if self.for_vllm else SCALE), quantized.scale

    def write(self, folder: Path, most_bytes: int, progress: Callable[[int], object]) -> int:
        """Returns the bytes of weights written.

        `progress` is told the bytes of each tensor that has been read.
        """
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
        if self.for_vllm:
            formats.write_vllm_settings(stage, config, self.excluded)
        else:
            write_json(stage / "config.json", config | {"quantization_config": self.settings})
