"""Quantizes and dequantizes a module. A quantized one runs on the kernels, patched or not."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hmc_kernels._interface import (
    QuantizedLinear,
    QuantizedWeight,
    apply_and_bind,
    compute_dtype,
    dequantize,
    launch_bound,
)
from hmc_patches.compat.fsdp import let_integers_shard
from hmc_patches.compat.torch import APPLY, own_parameters
from hmc_patches.compat.transformers import IS_INITIALIZED
from hmc_patches.core.copies import Members, ModuleClass, make_subclass
from hmc_patches.core.state import Probed, UnsupportedError, backend_of, is_intercepted, warn
from hmc_patches.core.swap import set_class, stock_class, unswap
from hmc_patches.core.weights import (
    QUANTIZATION,
    SCALE,
    Quantization,
    stored,
    unquantized_class,
    values_of,
    weight_of,
    with_weights,
)
from hmc_patches.modules import expert_calls, experts
from hmc_patches.modules.linears import project

_GROUPED = "DeepseekV4GroupedLinear"


def _multiply(module: nn.Module, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    backend, operands = backend_of(module), (x, weight.qdata, weight.scale, bias)
    if out := launch_bound(
        QuantizedLinear, module, guard := (backend, weight.format, weight.block), *operands
    ):
        return out.y
    if is_intercepted():
        return functional.linear(x, dequantize(weight, x.dtype), bias if bias is None else bias.to(x.dtype))
    call = QuantizedLinear(x=x.to(compute_dtype(x, weight)), weight=weight, bias=bias)
    return apply_and_bind(call, backend, module, guard, *operands).y


def _linear(self: Any, input: Tensor) -> Tensor:
    if "weight" in own_parameters(self):
        return _multiply(self, input, stored(self, "weight"), self.bias)
    weight = values_of(self, "weight", self.compute_dtype)  # an adapter has taken it
    return project(self, input, weight, self.bias, backend_of(self))


def _grouped_linear(self: Any, x: Tensor) -> Tensor:
    weight, groups = weight_of(self, "weight", self.compute_dtype), self.n_groups
    if is_intercepted():
        return _on_values(self, x)
    if not isinstance(weight, QuantizedWeight) or weight.shape[0] // groups % weight.block[0]:
        return _dequantizing(self, x)
    parts = zip(x.unbind(-2), weight.qdata.chunk(groups), weight.scale.chunk(groups), strict=True)
    outputs = [_multiply(self, rows, replace(weight, qdata=q, scale=scale), None) for rows, q, scale in parts]
    return torch.stack(outputs, -2)


def _dequantizing(self: Any, *args: Any, **kwargs: Any) -> Any:
    quantization = vars(self)[QUANTIZATION]
    reason = quantization.unsupported_reason or "its groups do not end where its blocks do"
    warn(f"{unquantized_class(self).__name__} dequantizes its weights on each call: {reason}")
    return _on_values(self, *args, **kwargs)


def _on_values(self: Any, *args: Any, **kwargs: Any) -> Any:
    weights = {name: values_of(self, name, self.compute_dtype) for name in vars(self)[QUANTIZATION].blocks}
    return with_weights(self, expert_calls.with_adapters(self, weights)).forward(*args, **kwargs)


def unsupported_reason(module: nn.Module, probed: Probed) -> str | None:
    """Why the kernels could not read this module's weights if they were quantized."""
    stock = stock_class(module)
    if stock is nn.Linear or stock.__name__ == _GROUPED:
        return None
    if not experts.recognises(module):
        return f"no kernel reads the packed weights of a {stock.__name__}"
    try:
        experts.plan(module, "auto", probed)
    except UnsupportedError as error:
        return str(error)
    return None


def quantized_members(stock: ModuleClass, fused: bool) -> Members:
    def apply(self: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes what the module computes in, and leaves its qdata and scales alone."""
        names = [name + end for name in vars(self)[QUANTIZATION].blocks for end in ("", SCALE)]
        own = [own_parameters(self).get(name) for name in names]
        self.compute_dtype = function(torch.empty(0, dtype=self.compute_dtype)).dtype

        def keeping(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in own):
                return function(tensor)
            tried = function(tensor.new_empty(0))
            return function(tensor) if tried.dtype == tensor.dtype else tensor.to(tried.device)

        return getattr(stock, APPLY)(self, keeping, recurse)

    kernel = (
        _linear
        if stock is nn.Linear
        else _grouped_linear
        if stock.__name__ == _GROUPED
        else expert_calls.forward
    )
    return {"forward": kernel if fused else _dequantizing, APPLY: apply, "_hmc_unquantized_class": stock}


def set_quantized(
    module: Any, weights: Mapping[str, QuantizedWeight], unsupported_reason: str | None
) -> None:
    """Puts these in the places of the module's weights of the same names."""
    let_integers_shard()
    unswap(module)
    module.compute_dtype = getattr(module, next(iter(weights))).dtype  # PEFT gives adapters this dtype
    for name, quantized in weights.items():
        for key, tensor in ((name, quantized.qdata), (name + SCALE, quantized.scale)):
            own_parameters(module)[key] = nn.Parameter(tensor, requires_grad=False)
    vars(module)[QUANTIZATION] = Quantization(
        formats={name: quantized.format for name, quantized in weights.items()},
        blocks={name: quantized.block for name, quantized in weights.items()},
        unsupported_reason=unsupported_reason,
    )
    setattr(module, IS_INITIALIZED, True)
    set_class(module, make_subclass(stock_class(module), quantized_members, unsupported_reason is None))


def freeze(module: Any) -> None:
    """Freezes what a load has made trainable, and lays a transposed stack out for decoding."""
    for name, block in vars(module)[QUANTIZATION].blocks.items():
        for tensor in (own_parameters(module)[name], own_parameters(module)[name + SCALE]):
            tensor.requires_grad_(False)
            if block[1] == 1 and not tensor.is_meta:
                tensor.data = tensor.data.mT.contiguous().mT


def set_dequantized(module: Any, dtype: torch.dtype | None = None) -> None:
    names = vars(module)[QUANTIZATION].blocks
    with torch.no_grad():
        values = {name: values_of(module, name, dtype or module.compute_dtype) for name in names}
    for name, tensor in values.items():
        del own_parameters(module)[name + SCALE]
        own_parameters(module)[name] = nn.Parameter(tensor.contiguous())
    set_class(module, unquantized_class(module))
    del vars(module)[QUANTIZATION], module.compute_dtype
