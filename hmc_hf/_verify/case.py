"""What a case is, and how its operands are drawn."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.compare import TOLERANCE
from hmc_kernels._core.quantized import Weight


class Sizes(NamedTuple):
    """By default, small enough for the reference on a CPU."""

    hidden: int = 256
    width: int = 128
    experts: int = 16
    top_k: int = 4
    rank: int = 8
    heads: int = 16
    index_heads: int = 16
    picks: int = 32
    vocabulary: int = 2048


class Case(NamedTuple):
    """`run(backend, *trained, *fixed)` gives tensors to compare, and `trained` gives gradients to compare."""

    name: str
    run: Callable[..., Sequence[Tensor]]
    trained: Sequence[Tensor]
    fixed: Sequence[Weight] = ()
    tolerance: float = TOLERANCE[torch.bfloat16]


def draw(*shape: int, size: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (size * torch.randn(shape)).to(dtype)


wide = partial(draw, dtype=torch.float32)
