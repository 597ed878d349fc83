"""Which tensors of a checkpoint a format quantizes, and to what."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hmc_hf._quantize import announce
from hmc_hf._quantized import reading, vllm
from hmc_hf._quantized.compressed import Form
from hmc_hf._quantized.files import FLOATS, CheckpointError
from hmc_hf._quantized.recipes import Recipe, largest
from hmc_hf._quantized.unquantized import Checkpoint, Derived, Tensors
from hmc_kernels._core.quantized import QuantizedWeight
from hmc_kernels._ops.quantize import dequantize
from hmc_patches.quantized import key_mappings, targets
from hmc_patches.quantized.key_mappings import KeyMapping
from hmc_patches.quantized.stacks import is_columnwise


def owner(mapping: KeyMapping) -> str:
    return mapping.target.rpartition(".")[0]


class Rounding:
    """Making it reads no weights, and finds what would go wrong later.

    Attributes:
        mappings: For each key to quantize.
        columnwise: Whether its inputs run down its columns.
        transforms: The family's, of which those that have matched a key say so.
    """

    def __init__(
        self, checkpoint: Checkpoint, format: str, skip: Sequence[str] = (), for_vllm: bool = False
    ) -> None:
        self.checkpoint, self.format, self.for_vllm, self._is_noted = checkpoint, format, for_vllm, False
        self.model = model = checkpoint.model
        self.entries, shapes = checkpoint.entries, checkpoint.shapes
        self.transforms = key_mappings.family_transforms(model)
        mappings = key_mappings.trace(model, self.transforms, shapes)[0]
        self.choice = targets.choose(
            model, [*skip, *vllm.skipped(model) * for_vllm], with_head=format != "mxfp8"
        )
        self.choice.fit(model, mappings, shapes, for_stock=format == "mxfp8")
        self.recipe = Recipe(model, self.choice, format)
        self.mappings = self._checked_mappings(mappings, shapes)
        self.columnwise = {key: self._is_columnwise(one, shapes[key]) for key, one in self.mappings.items()}
        reading.check_shapes(model, self.entries)
        announce(self.choice)

    def _checked_mappings(
        self, found: list[KeyMapping], shapes: dict[str, tuple[int, ...]]
    ) -> dict[str, KeyMapping]:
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
        return is_columnwise(self.model.get_submodule(owner(mapping))) != is_moved

    def _note_largest(self) -> None:
        formats, self._is_noted = self.recipe.formats, True
        keys = [
            key
            for key in self.entries
            if key in self.mappings and formats[owner(self.mappings[key])] == "nvfp4"
        ]
        self.recipe.note(
            (owner(self.mappings[key]), largest(key, tensor.to(self.entries[key].torch_dtype)))
            for key, tensor in self.checkpoint.tensors(keys)
        )

    def quantize(self, key: str, tensor: Tensor, columnwise: bool) -> QuantizedWeight:
        """That key's tensor, or some of its matrices."""
        if not self._is_noted:
            self._note_largest()
        largest(key, tensor := tensor.to(self.entries[key].torch_dtype))
        return self.recipe.quantize(owner(self.mappings[key]), tensor, columnwise)

    def form(self, key: str, inputs: int) -> Form:
        """Of that key's matrices."""
        return self.recipe.form(owner(self.mappings[key]), self.entries[key].torch_dtype)._replace(
            inputs=inputs
        )

    def rounded(self, key: str, tensor: Tensor) -> Tensor:
        return dequantize(self.quantize(key, tensor, self.columnwise[key]), torch.float32)


class Rounded(Derived):
    """With the values that `quantize_model` would give it."""

    def __init__(self, base: Checkpoint, format: str) -> None:
        super().__init__(base)
        self._rounding = Rounding(base, format)

    def tensors(self, keys: Iterable[str]) -> Tensors:
        for key, tensor in self.base.tensors(keys):
            yield key, self._rounding.rounded(key, tensor) if key in self._rounding.mappings else tensor
