"""Linear layers, which take our kernel while decoding and torch's otherwise."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from hmc_kernels._ops.linear import linear
from hmc_patches.state import Patch, UnsupportedError, patch_of, unreadable
from hmc_patches.swap import check_swappable, stock_class


def recognises(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def forward(self: Any, input: Tensor) -> Tensor:
    patch, weight = patch_of(self), self.weight
    if patch is None or unreadable("weight", weight) or unreadable("input", input) or input.is_nested:
        return functional.linear(input, weight, self.bias)
    return linear(input, weight, self.bias, backend=patch.backend)


def plan(module: Any, backend: str, probed: dict[Any, Any]) -> Patch:
    if stock_class(module) is not nn.Linear:
        raise UnsupportedError(f"{type(module).__name__} is a subclass of nn.Linear")
    if reason := unreadable("weight", module.weight):
        raise UnsupportedError(reason)
    check_swappable(module)
    return Patch(backend)
