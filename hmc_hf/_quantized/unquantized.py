"""A checkpoint as unquantized tensors under its published keys, which are read one at a time."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import PreTrainedConfig

from hmc_hf import _file_checks
from hmc_hf._loading import meta_model, read_config
from hmc_hf._quantized import formats, other_files, reading
from hmc_hf._quantized.files import (
    DTYPE_NAMES,
    WEIGHTS,
    CheckpointError,
    Entry,
    Reader,
    Source,
    read_headers,
    read_json,
    read_tensors,
)
from hmc_hf._quantized.matrices import Matrix
from hmc_kernels._core.quantized import QuantizedWeight
from hmc_kernels._ops.quantize import dequantize
from hmc_patches.compat.transformers import as_saved, require_quantizing
from hmc_patches.quantized import key_mappings, stacks

Tensors = Iterator[tuple[str, Tensor]]


class Checkpoint:
    """Making one reads only headers and small files.

    Attributes:
        settings: The content of its config.json.
        model: The stock model, on the meta device.
        other_files: The files that go with the weights, by their names.
        left_out: The names of the files that a copy will not have in any form.
        remarks: What else a user should know about a copy.
    """

    config: PreTrainedConfig
    settings: dict[str, Any]
    model: Any
    entries: dict[str, Entry]
    other_files: dict[str, Path]
    left_out: list[str]
    remarks: list[str]

    def tensors(self, keys: Iterable[str]) -> Tensors:
        """A float may come wider than its entry says, where rounding it would lose something."""
        raise NotImplementedError

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: entry.shape for key, entry in self.entries.items()}


class Files(Checkpoint):
    """As its files have it. If `format` is not None, it needs `Dequantized`."""

    def __init__(self, name: str) -> None:
        require_quantizing()
        self.name, self.config, source = name, read_config(name), Source(name, {})
        self.format = formats.detect(source, self.config)
        if not (paths := formats.weight_files(source, self.config, self.format)):
            raise CheckpointError(f"{name} has no {WEIGHTS}: download or save the model again")
        self.entries = read_headers(paths)
        if self.format is None:
            reading.check_plain(self.entries)
        _file_checks.check_tokenizer(source)
        _file_checks.read_generation_config(source)
        ignored = ["*/*", *other_files.WEIGHT_FILES]
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, ignore_patterns=ignored))
        self.other_files, self.left_out = other_files.beside(folder, paths)
        self.settings, self.remarks = read_json(str(folder / "config.json")), []
        self.settings.pop("transformers_weights", None)
        self.model = meta_model(self.config, len(self.entries))

    def tensors(self, keys: Iterable[str]) -> Tensors:
        return read_tensors({key: self.entries[key] for key in keys})


class Derived(Checkpoint):
    """It starts as a copy of what describes another."""

    def __init__(self, base: Checkpoint) -> None:
        self.base, self.model = base, base.model
        self.config, self.settings = copy.deepcopy(base.config), copy.deepcopy(base.settings)
        self.entries, self.other_files = dict(base.entries), dict(base.other_files)
        self.left_out, self.remarks = base.left_out, list(base.remarks)


class Dequantized(Derived):
    """Experts that were split only for quantizing are stacked again, as their family publishes them."""

    def __init__(self, base: Files) -> None:
        super().__init__(base)
        assert base.format is not None
        self._reader, model = Reader(base.entries), self.model
        self._reader.may_map = False
        dtype = self.config.dtype
        self._dtype = DTYPE_NAMES[
            dtype if isinstance(dtype, torch.dtype) else reading.usual_dtype(base.entries)
        ]
        self._makers: dict[str, Callable[[], Tensor]] = {}
        transforms = key_mappings.family_transforms(model)
        plan = reading.plan(model, transforms, self._reader, base.format)
        drafts = (key for key, codes in plan.matrices.codes.items() if codes in plan.unexpected_keys)
        for key, matrix in (plan.described | {key: plan.matrices.describe(key) for key in drafts}).items():
            self._replace_matrix(key, matrix)
        for key in plan.skipped:
            self.entries.pop(key, None)
        if plan.skipped:
            self.remarks.append(
                f"Left out, since they are for quantizing activations or the cache: {min(plan.skipped)} and "
                f"{len(plan.skipped) - 1} more tensors."
            )
        for stack in stacks.find(model, key_mappings.trace(model, transforms, self.entries)[1]):
            self._join(stack)
        self.entries = dict(sorted(self.entries.items()))
        for settings in (self.settings, self.settings.get("text_config") or {}):
            for name in ("quantization_config", "expert_dtype"):
                settings.pop(name, None)
        for name in other_files.QUANTIZATION_FILES:
            self.other_files.pop(name, None)

    def _replace_matrix(self, key: str, matrix: Matrix) -> None:
        like = self.entries[matrix.keys[0]]
        for old in (*matrix.keys, *matrix.skipped):
            self.entries.pop(old, None)
        is_cut = len(matrix.parts["qdata"].shape) == 4  # GPT-OSS's, which stands for its transpose
        shape = (matrix.shape[0], *matrix.shape[:0:-1]) if is_cut else matrix.shape

        def make() -> Tensor:
            parts = {name: part.read(self._reader).contiguous() for name, part in matrix.parts.items()}
            parts["qdata"] = parts["qdata"].flatten(2) if is_cut else parts["qdata"]
            weight = QuantizedWeight(parts["qdata"], parts["scale"], matrix.format, matrix.block)
            values = dequantize(weight.with_parts(parts), torch.float32)
            return values.mT if is_cut else values

        self.entries[key], self._makers[key] = like._replace(dtype=self._dtype, shape=tuple(shape)), make

    def _join(self, stack: stacks.Stack) -> None:
        model, target = self.model, stack.target
        like, shape = self.entries[stack.keys[0]], model.get_parameter(target).shape
        is_flipped = stacks.is_columnwise(model.get_submodule(target.rpartition(".")[0]))
        transforms = key_mappings.saving_transforms(model)

        def make(key: str) -> Tensor:
            whole = torch.empty(shape)
            for number, expert in enumerate(whole.mT if is_flipped else whole):
                for keys, rows in zip(stack.projections, stack.rows(expert), strict=True):
                    rows.copy_(self._read(keys[number]))
            return as_saved(model, transforms, {target: whole})[key]

        for key in stack.keys:
            del self.entries[key]
        for key, tensor in as_saved(model, transforms, {target: torch.empty(shape, device="meta")}).items():
            self.entries[key] = like._replace(shape=tuple(tensor.shape))
            self._makers[key] = functools.partial(make, key)

    def _read(self, key: str) -> Tensor:
        return self._makers[key]() if key in self._makers else self._reader.read(key)

    def tensors(self, keys: Iterable[str]) -> Tensors:
        return ((key, self._read(key)) for key in keys)
