"""How a module holds a quantized weight: codes under the weight's own name, and scales beside them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hmc_kernels._ops.quantize import dequantize
from hmc_kernels._packed import BLOCK, FP4, Packed
from hmc_patches.compat.accelerate import WRAPPING
from hmc_patches.compat.torch import PARAMETERS, own_parameters
from hmc_patches.core.copies import shallow_clone
from hmc_patches.core.marks import Mark

#: A weight's name, followed by this, is that of its scales. Despite the name, they multiply.
SCALE = "_scale_inv"
QUANTIZATION = "_hmc_packing"
UNQUANTIZED = "_hmc_unquantized"  # why `quantize_model` left a module as it was


@dataclass(frozen=True)
class Quantization(Mark):
    """
    Attributes:
        blocks: For each quantized weight, the rows and columns that share a scale.
        unsupported_reason: Why no kernel reads them, so that they are dequantized for each call.
    """

    blocks: dict[str, tuple[int, int]]
    unsupported_reason: str | None


def quantization_of(module: nn.Module) -> Quantization | None:
    return vars(module).get(QUANTIZATION)


def unquantized_class(module: nn.Module) -> Any:
    return getattr(type(module), "_hmc_unquantized_class", type(module))


def stored(module: Any, name: str) -> Packed:
    """A quantized weight, standing for the stock parameter. GPT-OSS stores its transpose, cut into blocks."""
    own = own_parameters(module)
    codes = own[name] if name in own else module.parametrizations[name].original
    block = vars(module)[QUANTIZATION].blocks[name]
    if codes.ndim == 4:
        return Packed(codes.flatten(2), own[name + SCALE], block, True)
    return Packed(codes, own[name + SCALE], block)


def weight_of(module: Any, name: str, dtype: torch.dtype) -> Tensor | Packed:
    """What a kernel should read. An adapter on a parameter applies to its values, never to its codes."""
    quantization = quantization_of(module)
    if quantization is None or name not in quantization.blocks:
        return getattr(module, name)
    packed = stored(module, name)
    if name in own_parameters(module):
        return packed
    if packed.codes.dtype in FP4:
        raise NotImplementedError(
            f"{name} is FP4, so a parametrization would take the bytes' shape for the weight's: "
            "call model.dequantize() first"
        )
    values = dequantize(packed, dtype)
    for parametrization in module.parametrizations[name]:
        values = parametrization(values)
    return values.to(dtype)


def values_of(module: Any, name: str, dtype: torch.dtype) -> Tensor:
    weight = weight_of(module, name, dtype)
    return dequantize(weight, dtype) if isinstance(weight, Packed) else weight


def with_weights(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """A stock clone that has these in the places of its weights of the same names, and of their scales."""
    plain = parametrize.type_before_parametrizations(module)
    own = {name: t for name, t in own_parameters(module).items() if name.removesuffix(SCALE) not in weights}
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


def format_of(module: nn.Module) -> str | None:
    quantization = quantization_of(module)
    if quantization is None:
        return None
    packed = stored(module, next(iter(quantization.blocks)))
    if packed.codes.dtype in FP4:
        return "mxfp4"
    return "mxfp8" if sorted(packed.block) == [1, BLOCK] and packed.scales.element_size() == 1 else "fp8"
