"""Which format each matrix of a model gets."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hmc_cli.options import FORMATS
from hmc_hf._quantized.compressed import Form
from hmc_kernels._core.quantized import BLOCK, MXFP4, NVFP4, QuantizedWeight, integer_format
from hmc_kernels._ops.quantize import Quantize
from hmc_kernels._ops.scale_search import global_scale_for, quantize_with_search
from hmc_patches.modules import experts
from hmc_patches.quantized.targets import Choice


def check_format(format: object) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")


def check_quantizing(
    quantize: bool, format: str | None, activations: str | None, may_be_quantized: bool
) -> None:
    """Of a command's flags."""
    if format and not quantize:
        raise ValueError("--format needs --quantize: a quantized checkpoint runs in the format that it has")
    if activations and (format in (None, "mxfp8") if quantize else not may_be_quantized):
        raise ValueError("--activations needs integer or FP4 weights: add --quantize with such a --format")


def largest(name: str, weight: Tensor) -> float:
    """Its largest magnitude."""
    least, most = torch.aminmax(weight.detach())
    if not (least.isfinite() and most.isfinite()):
        raise ValueError(
            f"{name} holds NaN or Inf, which would spread through its block: repair the weights first"
        )
    return max(-float(least), float(most))


def _quantize(format: str, weight: Tensor, columnwise: bool, largest: Any) -> QuantizedWeight:
    if format == "mxfp8":
        out = Quantize(x=weight, rowwise=not columnwise, columnwise=columnwise).apply()
        quantized = out.by_row or out.by_column
        assert quantized is not None
        return quantized
    weight = weight.mT if columnwise else weight
    if format == "nvfp4":
        divisor = global_scale_for(largest)
        quantized = quantize_with_search(weight, NVFP4, global_scale=divisor)
    elif format == "mxfp4":
        quantized = quantize_with_search(weight, MXFP4)
    else:
        quantized = quantize_with_search(
            weight, integer_format(int(format[3:]), weight.dtype), format == "int4"
        )
    return quantized.mT if columnwise else quantized


class Recipe:
    """Four bits go to the routed experts, or without any, to all but the head. The rest gets eight.

    Attributes:
        formats: For each module.
    """

    def __init__(self, model: PreTrainedModel, choice: Choice, format: str) -> None:
        routed = {name for name in choice.weights if experts.recognises(model.get_submodule(name))}
        head = model.get_output_embeddings()
        ends = {name for name in choice.weights if model.get_submodule(name) is head} | {
            *choice.tied.values()
        }
        narrow = routed or choice.weights.keys() - ends
        self.formats = {
            name: format if format == "mxfp8" or name in narrow else "int8" for name in choice.weights
        }
        self._routed, self._largest = routed, dict[str, float]()
        self._forms: dict[tuple[str, torch.dtype], Form] = {}

    def _family(self, module: str) -> str:
        """vLLM fuses a layer with its siblings, so they need one global scale."""
        return module if module in self._routed else module.rpartition(".")[0]

    def note(self, sizes: Iterable[tuple[str, float]]) -> None:
        """The largest magnitudes in modules' weights. NVFP4 needs them all before it begins."""
        for module, size in sizes:
            self._largest[self._family(module)] = max(size, self._largest.get(self._family(module), 0))

    def bytes_per_value(self, module: str, dtype: torch.dtype) -> float:
        """Near enough to plan shards."""
        sizes: Mapping[str, float] = {"mxfp8": 33, "mxfp4": 17, "nvfp4": 18, "int8": 32, "int4": 16.5}
        format = self.formats[module]
        return (sizes[format] + dtype.itemsize * format.startswith("int")) / 32

    def form(self, module: str, dtype: torch.dtype) -> Form:
        """That of a sample."""
        if (kind := (self.formats[module], dtype)) not in self._forms:
            sample = torch.ones(2, BLOCK, dtype=dtype, device="cpu")
            self._forms[kind] = Form.of(_quantize(kind[0], sample, False, 1.0))
        return self._forms[kind]

    def quantize(self, module: str, weight: Tensor, columnwise: bool) -> QuantizedWeight:
        """A `columnwise` weight is [..., inputs, outputs]."""
        return _quantize(self.formats[module], weight, columnwise, self._largest.get(self._family(module)))
