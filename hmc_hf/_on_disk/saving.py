"""Writes the experts that are on disk into a new checkpoint, one at a time."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform

from hmc_hf._on_disk.loading import one_expert_each
from hmc_hf._quantized import files
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_patches.compat.transformers import as_saved


def _numbered(key: str, expert: int) -> str:
    """From that of the first expert."""
    before, _, after = key.rpartition(".0.")
    return f"{before}.{expert}.{after}"


class _Block:
    """
    Attributes:
        layouts: Its tensors in the new files, on the meta device.
    """

    def __init__(
        self, model: PreTrainedModel, transforms: list[WeightTransform], stacks: Mapping[str, DiskTensor]
    ) -> None:
        self._model, self._transforms, self._stacks = model, transforms, stacks
        self.count = len(next(iter(stacks.values())))
        whole = {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in stacks.items()}
        self.layouts = as_saved(model, transforms, whole)
        first = as_saved(one_expert_each(model), transforms, {key: x[:1] for key, x in whole.items()})
        self._is_split = first.keys() != self.layouts.keys()
        numbered = {_numbered(key, expert) for key in first for expert in range(self.count)}
        if self._is_split and numbered != self.layouts.keys():
            raise NotImplementedError(
                f"{next(iter(stacks))} is not saved expert by expert: load the model without max_resident"
            )

    def pieces(self, expert: int) -> dict[str, tuple[int, Tensor]]:
        """For each key that has a part of this expert: the byte at which that starts, and its values."""
        own = {key: stack[expert : expert + 1].read() for key, stack in self._stacks.items()}  # type: ignore[attr-defined]
        saved = as_saved(one_expert_each(self._model), self._transforms, own)
        if self._is_split:
            return {_numbered(key, expert): (0, tensor) for key, tensor in saved.items()}
        return {key: (expert * tensor.nbytes, tensor) for key, tensor in saved.items()}


class _Header(NamedTuple):
    text: bytes
    starts: dict[str, int]


def _header(layouts: Mapping[str, Tensor]) -> _Header:
    """Of a safetensors file. That library writes only tensors that are whole in memory."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for key, x in sorted(layouts.items(), key=lambda item: -item[1].itemsize):  # which keeps each aligned
        starts[key], end = end, end + x.nbytes
        entries[key] = {
            "dtype": files.DTYPE_NAMES[x.dtype],
            "shape": x.shape,
            "data_offsets": (starts[key], end),
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return _Header(
        len(text).to_bytes(8, "little") + text, {key: 8 + len(text) + at for key, at in starts.items()}
    )


def add_experts(
    model: PreTrainedModel,
    transforms: list[WeightTransform],
    stacks: Mapping[str, DiskTensor],
    folder: Path,
    most_bytes: int,
    variant: str | None,
) -> None:
    """Beside the rest of the model. A shard has `most_bytes`, or one layer's experts."""
    by_module: dict[str, dict[str, DiskTensor]] = {}
    for key, stack in stacks.items():
        by_module.setdefault(key.rpartition(".")[0], {})[key] = stack
    blocks = {name: _Block(model, transforms, own) for name, own in by_module.items()}
    sizes = {name: sum(x.nbytes for x in block.layouts.values()) for name, block in blocks.items()}
    shards = [[blocks[name] for name in names] for names in files.split(sizes, most_bytes)]
    layouts = [{key: x for block in shard for key, x in block.layouts.items()} for shard in shards]

    def write(number: int, path: Path) -> None:
        header = _header(layouts[number])
        with path.open("wb") as file:
            file.write(header.text)
            for block in shards[number]:
                for expert in range(block.count):
                    for key, (start, tensor) in block.pieces(expert).items():
                        file.seek(header.starts[key] + start, os.SEEK_SET)
                        file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    files.add_shards(folder, [{key: x.nbytes for key, x in own.items()} for own in layouts], write, variant)
