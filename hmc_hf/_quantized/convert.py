"""Quantizes a checkpoint on disk."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from hmc_hf._quantized import compressed, mxfp8, vllm
from hmc_hf._quantized.files import FLOATS, write_json
from hmc_hf._quantized.quantizer import unquantized_modules
from hmc_hf._quantized.rounding import Rounding, owner
from hmc_hf._quantized.writing import Writing
from hmc_patches.core.weights import SCALE
from hmc_patches.quantized import key_mappings
from hmc_patches.quantized.stacks import is_columnwise


class Conversion(Writing):
    """What becomes of each tensor. Making it reads only headers, and finds what would go wrong later."""

    def __init__(self, rounding: Rounding) -> None:
        super().__init__(rounding.checkpoint)
        self.rounding, self.mappings, for_vllm = rounding, rounding.mappings, rounding.for_vllm
        model, shapes = self.model, self.checkpoint.shapes
        #: ModelOpt's MXFP8 has the tensors of compressed-tensors too.
        self.is_compressed, self.opens_in_stock = for_vllm or rounding.format != "mxfp8", False
        if not self.is_compressed:
            self.opens_in_stock = key_mappings.opens_in_stock(model, shapes, rounding.columnwise)
            drafts = mxfp8.plain_modules({key: shapes[key] for key in self.unloaded.keys}, ())
            unquantized = [*unquantized_modules(model, rounding.choice.weights), *drafts]
            self.settings = mxfp8.our_settings(unquantized, self.opens_in_stock)
            return
        used = key_mappings.with_scales(one for one in rounding.transforms if one.was_used())
        stacked = {one.target for key, one in self.mappings.items() if len(shapes[key]) == 3}
        self.names = compressed.Names(model, used, stacked)
        self.contents = self._contents()
        self.settings = compressed.settings(*self.contents)
        try:
            vllm.check(model, *self.contents)
        except ValueError as error:
            if for_vllm:
                raise
            self.remarks.append(f"For vLLM, write it with --layout vllm. As it is, {error}.")

    @property
    def summary(self) -> str:
        counts = sorted(Counter(self.rounding.recipe.formats.values()).items())
        return "with " + " and ".join(f"{count} modules in {format.upper()}" for format, count in counts)

    def _size(self, key: str) -> int:
        entry = self.entries[key]
        if key not in self.mappings:
            return entry.nbytes
        each = self.rounding.recipe.bytes_per_value(owner(self.mappings[key]), FLOATS[entry.dtype])
        return int(math.prod(entry.shape) * each)

    def _matrices(
        self, key: str, read: Callable[[list[str]], Iterable[tuple[str, Tensor]]], tensor: Tensor
    ) -> dict[str, Tensor]:
        """What compressed-tensors has in this key's place. The first key of a stack gives all of it."""
        mapping = self.mappings[key]
        if mapping.target not in self.names.stacks:
            return {key: tensor}
        first, *others = mapping.sources
        if key != first:
            return {}
        (stack,) = mapping.apply(self.model, {key: tensor} | dict(read(others))).values()
        is_flipped = is_columnwise(self.model.get_submodule(owner(mapping)))
        return self.names.on_disk({mapping.target: stack.mT if is_flipped else stack})

    def _contents(self) -> compressed.Contents:
        """A tied head is named as its embedding is, though the files may not have it."""

        def on_meta(keys: Iterable[str]) -> list[tuple[str, Tensor]]:
            return [(key, torch.empty(self.entries[key].shape, device="meta")) for key in keys]

        forms = {
            name: self.rounding.form(key, matrix.shape[-1])
            for key, tensor in on_meta(self.mappings)
            for name, matrix in self._matrices(key, on_meta, tensor).items()
        }
        saved = {one.target: key for key, one in self.mappings.items()}
        plain = {key: entry.shape for key, entry in self.entries.items() if key not in self.mappings}
        for pair in self.model.all_tied_weights_keys.items():
            if keys := [saved[name] for name in pair if name in saved]:
                forms |= {name: forms[keys[0]] for name in pair if name not in saved}
            else:
                plain[pair[0]] = tuple(self.model.get_parameter_or_buffer(pair[0]).shape)
        return compressed.Contents(forms, plain)

    def _convert(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        if key not in self.mappings:
            return super()._convert(key, tensor)
        if not self.is_compressed:
            quantized = self.rounding.quantize(key, tensor, self.rounding.columnwise[key])
            return {key: quantized.qdata, key + SCALE: quantized.scale}
        written: dict[str, Tensor] = {}
        for name, matrix in self._matrices(key, self.checkpoint.tensors, tensor).items():
            written |= compressed.write(name, self.rounding.quantize(key, matrix, False))
        return written

    def _write_settings(self, folder: Path) -> None:
        config = self.checkpoint.settings
        if self.rounding.for_vllm and self.rounding.format == "mxfp8":
            vllm.write_modelopt_settings(folder, config, self.contents.plain)
        else:
            write_json(folder / "config.json", config | {"quantization_config": self.settings})
