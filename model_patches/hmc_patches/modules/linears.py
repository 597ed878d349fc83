"""Linear layers, which take our kernel wherever it is faster than torch's, or train in MXFP8."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hmc_kernels import mxfp8_linear
from hmc_kernels._interface import Linear, apply_and_bind, interception, launch_bound, linear_size
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.state import (
    Forward,
    Patch,
    Probed,
    UnsupportedError,
    check_quantized,
    is_fused,
    is_readable,
    require_readable,
    warn_stock,
)
from hmc_patches.core.swap import check_swappable, stock_class
from hmc_patches.core.weights import quantization_of


def recognises(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def project(
    module: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, widen: bool = False
) -> Tensor:
    """`functional.linear`, on our kernel where that is faster. With `widen`, of the weight in float32."""
    if out := launch_bound(Linear, module, (backend, widen), x, weight, bias):
        return out.y
    if x.is_cpu and _is_plain(x, weight):
        autocast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if autocast else x.dtype
        readable = weight.dtype == dtype or (widen and dtype == torch.float32)
        if readable and (bias is None or bias.dtype == dtype):
            cast = x.to(dtype) if autocast else x
            if is_fused(Linear.name, backend, cast, linear_size(x, weight)):
                call = Linear(x=cast, weight=weight, bias=bias)
                return apply_and_bind(call, backend, module, (backend, widen), x, weight, bias).y
    return functional.linear(x, weight.float() if widen else weight, bias)


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    if not (is_readable(weight) and is_readable(x)) or x.is_nested:
        return False
    return x.ndim > 0 and weight.numel() > 0 and torch.float64 not in (x.dtype, weight.dtype)


def build(stock: ModuleClass, patch: Patch) -> Forward:
    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        return project(self, input, self.weight, self.bias, patch.backend)

    def forward_in_mxfp8(self: nn.Linear, input: Tensor) -> Tensor:
        weight = self.weight
        if not _is_plain(input, weight):
            warn_stock(self, "MXFP8 takes plain tensors of 16 or 32 bits")
        elif reason := interception():
            warn_stock(self, f"{reason}, so its products are not in MXFP8")
        else:
            return mxfp8_linear(input, weight, self.bias, backend=patch.backend)
        return functional.linear(input, weight, self.bias)

    return forward_in_mxfp8 if patch.mxfp8 else forward


def plan(module: nn.Linear, backend: str, probed: Probed) -> Patch:
    if quantization := quantization_of(module):
        return check_quantized(quantization, backend)
    if stock_class(module) is not nn.Linear:
        raise UnsupportedError(f"{type(module).__name__} is a subclass of nn.Linear")
    require_readable([("weight", module.weight)])
    check_swappable(module)
    return Patch(backend)
