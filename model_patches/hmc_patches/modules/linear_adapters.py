"""PEFT's LoRA on a linear layer whose input is bfloat16.

PEFT keeps a float32 copy of the input for each adapter's backward. Here the factors are rounded instead, as
autocast would round them, so that all the layers that read one input share it.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hmc_kernels._interface import has_few_rows
from hmc_patches.core.children import can_fuse
from hmc_patches.core.state import backend_of, needs_stock
from hmc_patches.core.swap import stock_class
from hmc_patches.modules.linears import project

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer


def _is_plain(wrapper: "LoraLayer", adapter: str, x: Tensor) -> bool:
    factors = (wrapper.lora_A[adapter], wrapper.lora_B[adapter])
    dropout = wrapper.lora_dropout[adapter]
    drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)
    if adapter in wrapper.lora_variant or drops or not can_fuse(dropout, x):
        return False
    return all(stock_class(f) is nn.Linear and f.bias is None and can_fuse(f, x) for f in factors)


def plain_adapters(wrapper: "LoraLayer", x: Tensor) -> list[str] | None:
    """Those that add to the base layer's result now. None if it has one that is more than two factors."""
    if not hasattr(wrapper, "lora_variant") or (wrapper.merged and wrapper.disable_adapters):
        return None
    if wrapper.disable_adapters or wrapper.merged:
        return []
    adapters = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    return adapters if all(_is_plain(wrapper, adapter, x) for adapter in adapters) else None


def run(wrapper: "LoraLayer", x: Tensor) -> Tensor | None:
    """None where PEFT's own code must run. For a decoded token, rounding the factors would cost the most."""
    if x.dtype != torch.bfloat16 or (not torch.is_grad_enabled() and has_few_rows(x)) or needs_stock():
        return None
    if not (adapters := plain_adapters(wrapper, x)):
        return None
    out, backend = wrapper.base_layer(x), backend_of(wrapper.base_layer)
    for adapter in adapters:
        a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight * wrapper.scaling[adapter]
        lora_hidden = project(wrapper, x, a.to(x.dtype), None, backend)
        out = out + project(wrapper, lora_hidden, b.to(x.dtype), None, backend)
    return out
