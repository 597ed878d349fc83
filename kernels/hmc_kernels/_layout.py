"""Memory layouts that every backend agrees on."""

from collections.abc import Callable

from torch import Tensor


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def empty_gradient(weight: Tensor, new_empty: Callable[..., Tensor]) -> Tensor:
    """A dense tensor that lies as `weight` does, so that autograd can keep it without a copy."""
    return new_empty(weight, weight.mT.shape).mT if is_transposed(weight) else new_empty(weight, weight.shape)


def empty_heads(like: Tensor, width: int | None = None) -> Tensor:
    """[batch, head, position, width], with a position's heads side by side, as the projections have them."""
    batch, heads, positions, own_width = like.shape
    width = own_width if width is None else width
    strides = (positions * heads * width, width, heads * width, 1)
    return like.new_empty_strided((batch, heads, positions, width), strides)
