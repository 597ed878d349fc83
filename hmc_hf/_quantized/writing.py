"""Writes a checkpoint into a new folder, holding one shard at a time."""

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from hmc_hf._publish import new_folder
from hmc_hf._quantized.files import INDEX, WEIGHTS, shard_name, split, write_json
from hmc_hf._quantized.unquantized import Checkpoint
from hmc_hf._unloaded import among
from hmc_kernels._core import heap
from hmc_patches.quantized import key_mappings

_TRIM_BYTES = 1 << 28


class Writing:
    """As it is."""

    opens_in_stock = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.entries, self.model = checkpoint, checkpoint.entries, checkpoint.model
        self.remarks = list(checkpoint.remarks)
        unexpected_keys = key_mappings.trace(
            self.model, key_mappings.family_transforms(self.model), self.entries
        )[1]
        self.unloaded = among(self.model, self.entries, unexpected_keys)

    @property
    def source_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def _size(self, key: str) -> int:
        return self.entries[key].nbytes

    def _convert(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        return {key: tensor.to(self.entries[key].torch_dtype) if tensor.is_floating_point() else tensor}

    def _write_settings(self, folder: Path) -> None:
        write_json(folder / "config.json", self.checkpoint.settings)

    def write(self, folder: Path, most_bytes: int, progress: Callable[[int], object]) -> int:
        """Returns the bytes of weights written.

        `progress` is told the bytes of each tensor that has been read.
        """
        shards = split({key: self._size(key) for key in self.entries}, most_bytes)
        originals, total, untrimmed = self.checkpoint.tensors(self.entries), 0, 0
        weight_map: dict[str, str] = {}
        with new_folder(folder) as stage:
            for number, keys in enumerate(shards, 1):
                tensors: dict[str, Tensor] = {}
                heap.trim()
                for key, tensor in itertools.islice(originals, len(keys)):
                    tensors |= {name: one.contiguous() for name, one in self._convert(key, tensor).items()}
                    progress(self.entries[key].nbytes)
                    if (untrimmed := untrimmed + tensor.nbytes) > _TRIM_BYTES:
                        heap.trim()
                        untrimmed = 0
                name = shard_name(number, len(shards))
                save_file(tensors, stage / name, metadata={"format": "pt"})
                weight_map |= dict.fromkeys(tensors, name)
                total += sum(tensor.nbytes for tensor in tensors.values())
            if len(shards) > 1:
                write_json(
                    stage / (WEIGHTS + INDEX), {"metadata": {"total_size": total}, "weight_map": weight_map}
                )
            for name, path in self.checkpoint.other_files.items():
                (stage / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, stage / name)
            self._write_settings(stage)
        return total
