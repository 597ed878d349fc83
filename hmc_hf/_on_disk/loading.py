"""Puts stacks on disk in the places of a model's experts, before transformers loads the rest."""

import logging
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform

from hmc_hf import _machine
from hmc_hf._on_disk import budget
from hmc_hf._quantized.files import Reader, is_pickled
from hmc_hf._quantized.lazy import Lazy, Stacked
from hmc_hf._quantized.open_file import OpenFile
from hmc_hf._report import pattern_of
from hmc_kernels import FallbackWarning
from hmc_kernels._core.disk_tensor import DiskTensor, Place
from hmc_kernels._core.expert_cache import ExpertCache, StackReader
from hmc_patches.compat.torch import own_parameters
from hmc_patches.compat.transformers import IS_INITIALIZED
from hmc_patches.core.state import Probed, UnsupportedError
from hmc_patches.core.weights import quantization_of, split_ending
from hmc_patches.modules import experts
from hmc_patches.modules.expert_calls import names_of
from hmc_patches.quantized import modules
from hmc_patches.quantized.key_mappings import KeyMapping, trace
from hmc_patches.quantized.stacks import Stack

_log = logging.getLogger("hmc_hf")
_PAGE_CACHE_SHARE = 0.85  # of the memory that the model leaves


def one_expert_each(model: PreTrainedModel) -> Any:
    """What converters see of a model, if its stacks had only one expert."""

    def get_parameter(name: str) -> Tensor:
        return torch.empty(1, *model.get_parameter(name).shape[1:], device="meta")

    return SimpleNamespace(config=model.config, get_parameter=get_parameter)


def _converting(
    model: PreTrainedModel, mapping: KeyMapping, tensors: Mapping[str, Lazy]
) -> Callable[[int, Tensor], None]:
    """Gives the family's converter one expert at a time. It holds nothing of the model but its config."""
    layout = torch.empty(1, *model.get_parameter(mapping.target).shape[1:], device="meta")
    shell = SimpleNamespace(config=model.config, get_parameter=lambda name: layout)
    patterns = dict.fromkeys(mapping.sources.values())
    groups = [[key for key, own in mapping.sources.items() if own == pattern] for pattern in patterns]
    is_split = len(tensors[groups[0][0]].get_shape()) == 2

    def convert(index: int, device: str) -> dict[str, Tensor]:
        parts = {}
        for key in (keys[index if is_split else 0] for keys in groups):
            lazy = tensors[key]
            shape = lazy.get_shape() if is_split else (1, *lazy.get_shape()[1:])
            parts[key] = part = torch.empty(shape, dtype=lazy.tensor.dtype, device=device)
            if not part.is_meta:
                part.copy_(lazy[...]) if is_split else lazy.read_expert(index, part[0])
        return mapping.only(parts).apply(shell, parts)

    is_alone = mapping.has_one_target and mapping.keeps_rows
    if not is_alone or [tensor.shape for tensor in convert(0, "meta").values()] != [layout.shape]:
        raise UnsupportedError("its family's converter does not work on one expert at a time")

    def read(index: int, out: Tensor) -> None:
        out.copy_(convert(index, "cpu")[mapping.target][0])

    return read


def _reading(
    model: PreTrainedModel, mapping: KeyMapping, tensors: Mapping[str, Lazy]
) -> Callable[[int, Tensor], None]:
    tensors = {key: tensors[key] for key in mapping.sources}
    first = next(iter(tensors.values()))
    if mapping.converter is None:
        return first.read_expert
    if (projections := mapping.projections) and not getattr(mapping.converter, "spread", 0):
        stored: dict[str, Any] = {key: lazy.tensor for key, lazy in tensors.items()}
        return Lazy(Stacked(Stack(mapping.target, projections), stored), first.reader, False).read_expert
    return _converting(model, mapping, tensors)


def _layout(module: nn.Module, name: str, key: str, dtypes: Mapping[str, torch.dtype]) -> Tensor:
    """As the stack would lie in memory."""
    weight, quantization = own_parameters(module)[name], quantization_of(module)
    if quantization is None or (block := quantization.blocks.get(split_ending(name)[0])) is None:
        kept = (dtype for glob, dtype in dtypes.items() if re.search(glob.replace("*", ".*"), key))
        return torch.empty(weight.shape, dtype=next(kept, weight.dtype), device="meta")
    layout = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return layout.mT.contiguous().mT if block[1] == 1 else layout


def _stack_names(module: nn.Module, probed: Probed) -> list[str]:
    quantization = quantization_of(module)
    if (
        reason := quantization.unsupported_reason
        if quantization
        else modules.unsupported_reason(module, probed)
    ):
        raise UnsupportedError(reason)
    return [name for name in own_parameters(module) if split_ending(name)[0] in names_of(module)[:2]]


def _check_files(reader: Reader) -> None:
    """It opens them all, so that they can be deleted from now on."""
    for key, entry in reader.entries.items():
        if reader.locate(key) is None and is_pickled(entry.path) and "expert" in key:
            raise ValueError(
                f"{key} does not lie in one piece in {entry.file}, or that is from before torch 1.6: "
                "save the model as safetensors, or leave out max_resident"
            )


def _report(resident: Mapping[str, tuple[int, str]], most_bytes: int) -> None:
    lines = "\n".join(dict.fromkeys(f"{pattern_of(name)}: {why}" for name, (_, why) in resident.items()))
    if (size := sum(size for size, _ in resident.values())) > most_bytes:
        raise ValueError(
            f"{size:,} bytes of experts cannot stay on disk, which is more than max_resident: raise it, or "
            f"use accelerate's device_map and offload_folder\n{lines}"
        )
    warnings.warn(
        f"hmc_hf: these experts are loaded whole, within max_resident:\n{lines}", FallbackWarning, 2
    )


def leave_on_disk(
    model: PreTrainedModel,
    tensors: Mapping[str, Lazy],
    transforms: Sequence[WeightTransform],
    dtypes: Mapping[str, torch.dtype],
    most_bytes: int | None,
) -> dict[str, Lazy]:
    """Returns the tensors that are still to be loaded.

    Args:
        model: On the meta device.
        dtypes: Globs for the parameters that the loader gives a dtype of their own.
        most_bytes: None for what the machine can spare.
    """
    _check_files(next(iter(tensors.values())).reader)
    mappings = {mapping.target: mapping for mapping in trace(model, transforms, tensors)[0]}
    blocks: dict[str, dict[str, StackReader]] = {}
    resident: dict[str, tuple[int, str]] = {}
    probed: Probed = {}
    for prefix, module in model.named_modules():
        if not experts.recognises(module):
            continue
        try:
            keys = {name: f"{prefix}.{name}" for name in _stack_names(module, probed)}
            if not mappings.keys() >= set(keys.values()):
                raise UnsupportedError("the checkpoint has no tensors that are its own")
            blocks[prefix] = {
                name: StackReader(_layout(module, name, key, dtypes), _reading(model, mappings[key], tensors))
                for name, key in keys.items()
            }
        except UnsupportedError as error:
            resident[prefix] = sum(weight.nbytes for weight in module.parameters()), str(error)
    if most_bytes is None:
        on_disk = sum(stack.layout.nbytes for block in blocks.values() for stack in block.values())
        rest = sum(weight.nbytes for weight in model.parameters()) - on_disk
        most_bytes = _spare_bytes(rest) + sum(size for size, _ in resident.values())
        _log.warning('hmc_hf: max_resident="auto" is %.1f GB.', min(most_bytes, on_disk) / 1e9)
    if resident:
        _report(resident, most_bytes)
    if not blocks:
        warnings.warn("hmc_hf: max_resident has no effect: no experts can stay on disk", FallbackWarning, 2)
        return dict(tensors)
    most_bytes -= sum(size for size, _ in resident.values())
    cache, taken = ExpertCache([list(block.values()) for block in blocks.values()], most_bytes), set[str]()
    for number, (prefix, block) in enumerate(blocks.items()):
        setattr(module := model.get_submodule(prefix), IS_INITIALIZED, True)
        for position, (name, stack) in enumerate(block.items()):
            place = Place(cache, number, position, f"{prefix}.{name}", torch.UntypedStorage(1, device="cpu"))
            weight = DiskTensor(stack.layout, place=place)
            own_parameters(module)[name] = nn.Parameter(weight, requires_grad=False)
            taken.update(mappings[f"{prefix}.{name}"].sources)
    return {key: lazy for key, lazy in tensors.items() if key not in taken}


def _spare_bytes(other_weights: int) -> int:
    if (spare := budget.spare_bytes(available := _machine.available_bytes(), other_weights)) <= 0:
        raise MemoryError(
            f"even without its experts this model takes {other_weights / 1e9:.1f} GB, and "
            f"{available / 1e9:.1f} GB are free: quantize it with hmc-hf quantize"
        )
    return spare


def tune_reads(files: Collection[OpenFile], stacks: Collection[DiskTensor]) -> None:
    """Where the page cache cannot hold all the experts, filling it costs more than reading past it."""
    for file in files:
        file.expect_random_reads()
    for cache in {stack.place.cache for stack in stacks}:
        cache.page_cache_bytes = int(_PAGE_CACHE_SHARE * (_machine.available_bytes() - cache.most_bytes))
        if sum(stack.nbytes for stack in stacks) > max(cache.most_bytes, cache.page_cache_bytes):
            try:
                for file in files:
                    file.allow_direct_reads()
            except OSError as error:
                _log.warning(
                    "hmc_hf: all experts are read through the page cache, which is slower: %s", error
                )
