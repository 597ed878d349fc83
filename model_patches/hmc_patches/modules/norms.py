"""RMSNorms. They need no table: a probe finds which of four variants a class computes."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hmc_kernels._interface import Norm, RmsNorm, apply_and_bind, launch_bound
from hmc_patches.core import probe
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.state import (
    Forward,
    Patch,
    Probed,
    UnsupportedError,
    is_fused_elementwise,
    is_readable,
    make,
    require_readable,
)
from hmc_patches.core.swap import check_swappable, stock_class

#: The attribute that holds epsilon, what is added to the weight, and whether it rounds before the weight.
Variant = tuple[str, float, bool]


def recognises(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__ and not isinstance(module, nn.RMSNorm)


def _norm(epsilon: float, variant: Variant) -> Norm:
    return make(Norm, epsilon=epsilon, weight_offset=variant[1], round_before_weight=variant[2])


def build(stock: ModuleClass, patch: Patch[Variant]) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            (x,), weight, epsilon = args, self.weight, getattr(self, patch.detail[0])
            if out := launch_bound(RmsNorm, self, (patch.backend, epsilon), x, weight):
                return out.y
            readable = weight.dtype != torch.float64 and is_readable(weight) and is_readable(x)
            if readable and is_fused_elementwise(RmsNorm.name, patch.backend, x):
                call = RmsNorm(x=x, weight=weight, norm=_norm(epsilon, patch.detail))
                return apply_and_bind(call, patch.backend, self, (patch.backend, epsilon), x, weight).y
        return stock.forward(self, *args, **kwargs)

    return forward


def _probe(module: Any, epsilon: str) -> Variant:
    small = probe.randomized(module, lambda _, weight: probe.random(len(weight)))
    # Rows down to a size at which epsilon decides the result.
    x = probe.random(8, len(module.weight), scale=torch.logspace(-4, 1, 8, dtype=torch.float32)[:, None])
    # Only a norm that rounds before it multiplies lets a float32 weight widen the result.
    round_before_weight = small.forward(x.bfloat16()).dtype == torch.float32
    # Only a norm that adds 1 to its weight gives anything with a weight of zeros.
    adds_one = probe.randomized(small, lambda _, weight: torch.zeros_like(weight)).forward(x).any()
    variant = (epsilon, float(adds_one), round_before_weight)
    call = RmsNorm(x=x, weight=small.weight, norm=_norm(getattr(small, epsilon), variant))
    probe.compare(small, lambda: [small.forward(x)], lambda: [call.apply("reference").y], [x])
    return variant


def plan(module: Any, backend: str, probed: Probed) -> Patch[Variant]:
    stock = stock_class(module)
    if len(inspect.signature(stock.forward).parameters) != 2:
        raise UnsupportedError("it takes a gate beside its input, so it is fused only as part of its parent")
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    if not tensors:
        raise UnsupportedError("it has no weight, so it is fused only as part of its parent")
    if list(tensors) != ["weight"] or module.weight.ndim != 1:
        raise UnsupportedError("it does not have just one weight vector")
    require_readable(tensors.items())
    check_swappable(module)
    epsilon = next((name for name in ("variance_epsilon", "eps") if name in vars(module)), None)
    if epsilon is None:
        raise UnsupportedError("it does not say what its epsilon is")
    switches = [value for value in vars(module).values() if isinstance(value, int | float | str | None)]
    key = (stock, module.weight.shape, *switches)
    return Patch(backend, probe.once(probed, key, _probe, module, epsilon))
