"""The subclass of a model whose experts stay on disk, which loads, casts and saves with that in mind."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hmc_cli.options import parse_size
from hmc_hf._on_disk import saving
from hmc_hf._on_disk.loading import leave_on_disk, tune_reads
from hmc_hf._quantized.files import Reader, read_headers
from hmc_hf._quantized.lazy import Lazy, Stored
from hmc_kernels._core.disk_tensor import DiskTensor, refuse_cast
from hmc_patches.compat.torch import APPLY, IGNORED_BY_DDP
from hmc_patches.compat.transformers import CONVERSIONS, HAS_ADAPTERS, LOAD_WEIGHTS, NOT_SAVED
from hmc_patches.core.copies import Members, make_subclass
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.weights import quantization_of, stacks_on_disk

_FILES, _SHARD_SIZE = "_hmc_open_files", "50GB"


class _Files(tuple[Any, ...]):
    def __deepcopy__(self, memo: object) -> "_Files":
        return self


def on_disk(model: nn.Module) -> dict[str, DiskTensor]:
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, DiskTensor)}


class _NamesOnDisk:
    """DDP would send these to the other processes. It asks through PEFT's model, where they have a prefix."""

    def __get__(self, model: nn.Module | None, owner: type) -> list[str]:
        names = () if model is None else on_disk(model)
        return [prefix + name for name in names for prefix in ("", "base_model.model.")]


def _check_destination(model: PreTrainedModel, folder: Path, call: dict[str, Any]) -> None:
    for file in vars(model)[_FILES]:
        if file.is_at(folder / Path(file.path).name):
            raise ValueError(f"the model reads its experts from {folder}: save it into another folder")
        file.check()  # tensors that the model never loads are mapped
    if call.get("push_to_hub"):
        raise ValueError("with max_resident, save_pretrained cannot push: call model.push_to_hub")


def on_disk_members(stock: type[PreTrainedModel], most_bytes: int | None) -> Members:
    def load(
        model: PreTrainedModel, tensors: Any, checkpoint_files: list[str], load_config: Any, **more: object
    ) -> Any:
        """A quantized model's class gives it `tensors`."""
        if _FILES in vars(model):  # an adapter's turn
            return getattr(stock, LOAD_WEIGHTS)(model, tensors, checkpoint_files, load_config, **more)
        if tensors is None:
            reader = Reader(read_headers(checkpoint_files))
            tensors = {
                key: Lazy(Stored.plain(key, one), reader, False) for key, one in reader.entries.items()
            }
        with next(iter(tensors.values())).reader as reader:
            reader.may_map = False  # a mapped file that is truncated would give a bus error
            rest = leave_on_disk(
                model, tensors, load_config.weight_mapping, load_config.dtype_plan, most_bytes
            )
            vars(model)[_FILES], absent = _Files(reader.files.values()), on_disk(model).keys()
            load_config = dataclasses.replace(load_config, sharded_metadata=None)
            more["expected_keys"] = [key for key in model.state_dict() if key not in absent]
            info, offloaded = getattr(stock, LOAD_WEIGHTS)(model, rest, checkpoint_files, load_config, **more)
        tune_reads(reader.files.values(), on_disk(model).values())
        info.missing_keys -= absent
        return info, offloaded

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(self: PreTrainedModel, *args: object, **kwargs: object) -> None:
        call, stacks = by_name(parameters_of(stock.save_pretrained), args, kwargs), on_disk(self)
        if getattr(self, HAS_ADAPTERS) or not stacks:
            return stock.save_pretrained(self, *args, **kwargs)
        _check_destination(self, folder := Path(call["save_directory"]), call)
        shard_bytes, own = parse_size(call.get("max_shard_size", _SHARD_SIZE)), getattr(self, NOT_SAVED)
        setattr(self, NOT_SAVED, {*(own or ()), *stacks})
        try:
            stock.save_pretrained(self, *args, **kwargs)
        finally:
            setattr(self, NOT_SAVED, own)
        if call.get("is_main_process", True) and self.should_save_on_this_rank(True):
            transforms = vars(self)[CONVERSIONS] if call.get("save_original_format", True) else []
            saving.add_experts(self, transforms, stacks, folder, shard_bytes or 0, call.get("variant"))
        return None

    def apply(self: PreTrainedModel, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Refuses a cast before it has changed anything."""
        for module in (module for module in self.modules() if not quantization_of(module)):
            for weight in (getattr(module, name) for name in stacks_on_disk(module)):
                if function(torch.empty(0, dtype=weight.dtype)).dtype != weight.dtype:
                    refuse_cast(weight.place.name)
        return getattr(stock, APPLY)(self, function, recurse)

    return {
        LOAD_WEIGHTS: staticmethod(load),
        "save_pretrained": save_pretrained,
        APPLY: apply,
        IGNORED_BY_DDP: _NamesOnDisk(),
    }


def on_disk_class(stock: type[PreTrainedModel], most_bytes: int | None) -> type[PreTrainedModel]:
    return make_subclass(stock, on_disk_members, most_bytes)
