"""Linear layers, which take our kernel while decoding and torch's otherwise."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from hmc_kernels._ops.linear import linear
from hmc_patches.state import Patch, UnsupportedError, is_fused, unreadable
from hmc_patches.swap import check_swappable, stock_class


def recognises(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def build(stock: Any, patch: Patch) -> Callable[..., Any]:
    def forward(self: Any, input: Tensor) -> Tensor:
        weight = self.weight
        plain = not (unreadable("weight", weight) or unreadable("input", input) or input.is_nested)
        if plain and is_fused(patch.backend, input, "few"):
            return linear(input, weight, self.bias, backend=patch.backend)
        return functional.linear(input, weight, self.bias)

    return forward


def plan(module: Any, backend: str, probed: dict[Any, Any]) -> Patch:
    if stock_class(module) is not nn.Linear:
        raise UnsupportedError(f"{type(module).__name__} is a subclass of nn.Linear")
    if reason := unreadable("weight", module.weight):
        raise UnsupportedError(reason)
    check_swappable(module)
    return Patch(backend)
