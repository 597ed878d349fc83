"""How a module holds a packed weight: codes under the weight's own name, and scales beside them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hmc_kernels._ops.quantize import dequantize
from hmc_kernels._packed import BLOCK, FP4, Packed

#: A weight's name, followed by this, is that of its scales. Despite the name, they multiply.
SCALE = "_scale_inv"
PACKING = "_hmc_packing"
UNQUANTIZED = "_hmc_unquantized"  # why `quantize_model` left a module as it was


@dataclass(frozen=True)
class Packing:
    """
    Attributes:
        blocks: For each packed weight, the rows and columns that share a scale.
        obstacle: Why no kernel reads them, so that they are dequantized for each call.
    """

    blocks: dict[str, tuple[int, int]]
    obstacle: str | None


def packing_of(module: nn.Module) -> Packing | None:
    return vars(module).get(PACKING)


def unpacked_class(module: nn.Module) -> Any:
    return getattr(type(module), "_hmc_unpacked", type(module))


def stored(module: Any, name: str) -> Packed:
    """A packed weight, standing for the stock parameter. GPT-OSS stores its transpose, cut into blocks."""
    own = module._parameters
    codes = own[name] if name in own else module.parametrizations[name].original
    block = vars(module)[PACKING].blocks[name]
    if codes.ndim == 4:
        return Packed(codes.flatten(2), own[name + SCALE], block, True)
    return Packed(codes, own[name + SCALE], block)


def weight_of(module: Any, name: str, dtype: torch.dtype) -> Tensor | Packed:
    """What a kernel should read. An adapter on a parameter applies to its values, never to its codes."""
    packing = packing_of(module)
    if packing is None or name not in packing.blocks:
        return getattr(module, name)
    packed = stored(module, name)
    if name in module._parameters:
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


def twin(module: Any, weights: dict[str, Tensor]) -> Any:
    """A stock module that shares all with a packed one, but has these in the places of its packed weights."""
    plain = parametrize.type_before_parametrizations(module)
    other = object.__new__(getattr(plain, "_hmc_unpacked", plain))
    hidden = {PACKING, "forward", "_old_forward", "_hf_hook", *weights}  # pruning makes a weight an attribute
    vars(other).update({name: value for name, value in vars(module).items() if name not in hidden})
    own = {name: t for name, t in module._parameters.items() if name.removesuffix(SCALE) not in weights}
    other._parameters = own | weights
    return other


def without_values(module: nn.Module) -> Any:
    """The module as it would be unpacked, with those weights on the meta device."""
    packing = packing_of(module)
    if packing is None:
        return module
    shapes = {name: stored(module, name).shape for name in packing.blocks}
    return twin(
        module, {name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()}
    )


def format_of(module: nn.Module) -> str | None:
    packing = packing_of(module)
    if packing is None:
        return None
    packed = stored(module, next(iter(packing.blocks)))
    if packed.codes.dtype in FP4:
        return "mxfp4"
    return "mxfp8" if sorted(packed.block) == [1, BLOCK] and packed.scales.element_size() == 1 else "fp8"
