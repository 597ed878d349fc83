"""Memory layouts that every backend agrees on."""

from torch import Tensor


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def empty_gradient(weight: Tensor) -> Tensor:
    """A dense tensor that lies as `weight` does, so that autograd can keep it without a copy."""
    return weight.new_empty(weight.mT.shape).mT if is_transposed(weight) else weight.new_empty(weight.shape)
