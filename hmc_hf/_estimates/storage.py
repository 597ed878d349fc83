"""How a model's weights are held, as they are stored or as `hmc-hf quantize` would write them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hmc_hf._quantized import reading
from hmc_hf._quantized.files import Entry, Reader
from hmc_hf._quantized.formats import Format
from hmc_kernels._core.quantized import (
    FORMATS,
    MXFP4,
    MXFP8,
    NVFP4,
    ROWWISE,
    QuantizedWeight,
    Weight,
    integer_format,
    scales_shape,
    zero_points_shape,
)
from hmc_kernels._core.records import tensors_in
from hmc_patches.modules import experts
from hmc_patches.quantized import key_mappings

_SAMPLE = (4096, 4096)
#: As a code or a scale of any format, it is a small number that is not subnormal.
_BYTE = 0x3B


class Coding(NamedTuple):
    """Of one kind of matrix. Without a `format` it is plain."""

    dtype: torch.dtype
    format: str | None = None
    block: tuple[int, int] = ROWWISE
    has_zero_points: bool = False

    @property
    def takes_int8(self) -> bool:
        return isinstance(weight := self.weight(_SAMPLE, "meta"), QuantizedWeight) and weight.takes_int8

    @property
    def bytes_per_value(self) -> float:
        return sum(part.nbytes for part in tensors_in(self.weight(_SAMPLE, "meta"))) / math.prod(_SAMPLE)

    def weight(self, shape: tuple[int, ...], device: str = "cpu") -> Weight:
        """Its values mean nothing."""

        def filled(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            tensor = torch.empty(size, dtype=dtype, device=device)
            tensor.view(torch.uint8).fill_(120 if dtype == torch.uint8 else _BYTE)
            return tensor

        if self.format is None:
            return filled(shape, self.dtype)
        spec, scales = FORMATS[self.format], scales_shape(shape, self.block)
        return QuantizedWeight(
            filled((*shape[:-1], shape[-1] // spec.per_byte), spec.qdata_dtypes[0]),
            filled(scales, spec.scale_dtypes[0]),
            self.format,
            self.block,
            zero_point=filled(zero_points_shape(scales, spec), torch.uint8) if self.has_zero_points else None,
            global_scale=filled((*shape[:-1], 1), torch.float32) if spec.global_scale else None,
        )


class Storage(NamedTuple):
    """
    Attributes:
        format: What to give `hmc-hf quantize`, or None if the files are so.
    """

    format: str | None
    experts: Coding
    linear: Coding
    head: Coding


def as_quantized(dtype: torch.dtype) -> list[Storage]:
    """Those of `Recipe`, the most exact first."""
    int8, mxfp8 = Coding(dtype, integer_format(8, dtype)), Coding(dtype, MXFP8)
    return [
        Storage("int8", int8, int8, int8),
        Storage("mxfp8", mxfp8, mxfp8, Coding(dtype)),
        Storage("int4", Coding(dtype, integer_format(4, dtype), ROWWISE, True), int8, int8),
        Storage("nvfp4", Coding(dtype, NVFP4, (1, 16)), int8, int8),
        Storage("mxfp4", Coding(dtype, MXFP4), int8, int8),
    ]


def as_stored(
    model: PreTrainedModel, entries: dict[str, Entry], format: Format | None, dtype: torch.dtype
) -> Storage:
    """The stock model is on the meta device. Of each kind of matrix, the commonest coding stands for all."""
    if format is None:
        return Storage(None, Coding(dtype), Coding(dtype), Coding(dtype))
    with Reader(entries) as reader:
        weights = reading.plan(model, key_mappings.family_transforms(model), reader, format).weights
    kinds: dict[str, list[Coding]] = {"experts": [], "linear": [], "head": []}
    for name, module in model.named_modules():
        kind = "head" if module is model.get_output_embeddings() else "linear"
        if experts.recognises(module) or isinstance(module, nn.Linear):
            found = [
                Coding(dtype, one.format, (one.block[0], max(one.block[1], 16)), one.zero_point is not None)
                if one.block[1] > 1
                else Coding(dtype, one.format)
                for one in weights.get(name, {}).values()
            ]
            kinds["experts" if experts.recognises(module) else kind] += found or [Coding(dtype)]
    return Storage(None, *(max(own, key=own.count, default=Coding(dtype)) for own in kinds.values()))
