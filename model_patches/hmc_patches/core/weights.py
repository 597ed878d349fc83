"""How a module holds a quantized weight: `qdata` under the weight's own name, and scales beside them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hmc_kernels._interface import BLOCK, DiskTensor, QuantizedWeight, dequantize
from hmc_patches.compat.accelerate import WRAPPING
from hmc_patches.compat.torch import PARAMETERS, own_parameters
from hmc_patches.core.copies import ModuleClass, shallow_clone
from hmc_patches.core.marks import Mark

#: A weight's name, followed by this, is that of its scales. Despite the name, they multiply.
SCALE = "_scale_inv"
#: Likewise for each part of a quantized weight.
ENDINGS = {"qdata": "", "scale": SCALE, "zero_point": "_zero_point", "global_scale": "_global_scale"}
QUANTIZATION = "_hmc_packing"
UNQUANTIZED = "_hmc_unquantized"  # why `quantize_model` left a module as it was


@dataclass(frozen=True, eq=False)
class Quantization(Mark):
    """
    Attributes:
        formats: For each quantized weight, its row in the table of formats.
        blocks: For each, the rows and columns that share a scale.
        unsupported_reason: Why no kernel reads them, so that they are dequantized for each call.
        transposed: The stock weights are [..., inputs, outputs], and these are stored the other way round.
    """

    formats: dict[str, str]
    blocks: dict[str, tuple[int, int]]
    unsupported_reason: str | None
    transposed: bool = False


def quantization_of(module: nn.Module) -> Quantization | None:
    return vars(module).get(QUANTIZATION)


def stacks_on_disk(module: nn.Module) -> list[str]:
    """The names of its parameters that `max_resident` has left in their files."""
    return [name for name, weight in own_parameters(module).items() if type(weight) is DiskTensor]


def unquantized_class(module: nn.Module) -> ModuleClass:
    return getattr(type(module), "_hmc_unquantized_class", type(module))


def split_ending(key: str) -> tuple[str, str]:
    """The key of the weight that this is a part of, and the rest."""
    ending = next((ending for ending in ENDINGS.values() if ending and key.endswith(ending)), "")
    return key.removesuffix(ending), ending


def part_names(module: nn.Module) -> list[str]:
    """The module's parameters that make up its quantized weights."""
    weights = vars(module)[QUANTIZATION].blocks
    return [name for name in own_parameters(module) if split_ending(name)[0] in weights]


def stored(module: Any, name: str) -> QuantizedWeight:
    """A quantized weight, standing for the stock parameter. GPT-OSS stores its transpose, cut into blocks."""
    own, quantization = own_parameters(module), vars(module)[QUANTIZATION]
    qdata = own[name] if name in own else module.parametrizations[name].original
    is_cut = qdata.ndim == 4
    return QuantizedWeight(
        qdata.flatten(2) if is_cut else qdata,
        own[name + SCALE],
        quantization.formats[name],
        quantization.blocks[name],
        is_cut or quantization.transposed,
        own.get(name + ENDINGS["zero_point"]),
        own.get(name + ENDINGS["global_scale"]),
    )


def weight_of(module: Any, name: str, dtype: torch.dtype) -> Tensor | QuantizedWeight:
    """What a kernel should read. An adapter on a parameter applies to its values, never to its `qdata`."""
    quantization = quantization_of(module)
    if quantization is None or name not in quantization.blocks:
        return getattr(module, name)
    quantized = stored(module, name)
    if name in own_parameters(module):
        return quantized
    if quantized.shape != quantized.qdata.shape:
        raise NotImplementedError(
            f"{name} is {format_name(quantized)}, so a parametrization would take the bytes' shape for the "
            "weight's: call model.dequantize() first"
        )
    values = dequantize(quantized, dtype)
    for parametrization in module.parametrizations[name]:
        values = parametrization(values)
    return values.to(dtype)


def values_of(module: Any, name: str, dtype: torch.dtype) -> Tensor:
    weight = weight_of(module, name, dtype)
    return dequantize(weight, dtype) if isinstance(weight, QuantizedWeight) else weight


def with_weights(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """A stock clone that has these in the places of its weights of the same names, and of their scales."""
    plain = parametrize.type_before_parametrizations(module)
    own = {name: t for name, t in own_parameters(module).items() if split_ending(name)[0] not in weights}
    hidden = (QUANTIZATION, *WRAPPING, *weights)  # pruning makes a weight an attribute
    return shallow_clone(
        module, getattr(plain, "_hmc_unquantized_class", plain), {PARAMETERS: own | weights}, hidden
    )


def without_values(module: nn.Module) -> Any:
    """The module as it would be dequantized, with those weights on the meta device."""
    quantization = quantization_of(module)
    if quantization is None:
        return module
    shapes = {name: stored(module, name).shape for name in quantization.blocks}
    return with_weights(
        module, {name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()}
    )


def format_name(weight: QuantizedWeight) -> str:
    """As users know it."""
    spec = weight.spec
    if spec.is_integer:
        return spec.element.removeprefix("u")
    if spec.element == "e2m1":
        return "nvfp4" if spec.global_scale else "mxfp4"
    return "mxfp8" if sorted(weight.block) == [1, BLOCK] and spec.scale == "e8m0" else "fp8"


def format_of(module: nn.Module) -> str | None:
    names = getattr(quantization_of(module), "blocks", ())
    return "+".join(dict.fromkeys(format_name(stored(module, name)) for name in names)) or None
