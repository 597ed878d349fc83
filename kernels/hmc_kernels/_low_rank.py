"""A low-rank update of a stack of experts, which kernels apply without building it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True, eq=False)
class LowRank:
    """Adds `scale * outward[e].T @ inward[e]` to expert e's [outputs, inputs] matrix.

    Attributes:
        inward: [E, rank, inputs]
        outward: [E, rank, outputs]
        narrow: Between the passes, `scale` times each row times `inward`: [T * K, rank] in expert order.
    """

    inward: Tensor
    outward: Tensor
    scale: float
    narrow: Tensor | None = None

    def added_to(self, stack: Tensor) -> Tensor:
        """The whole updated stack [E, outputs, inputs], for code that cannot take the factors."""
        with torch.autocast(stack.device.type, enabled=False):
            return torch.baddbmm(stack, self.outward.mT.to(stack), self.inward.to(stack), alpha=self.scale)


#: Those of `gate_up` and of `down`.
Updates = tuple[LowRank | None, LowRank | None]


def has_experts_innermost(factor: Tensor) -> bool:
    """PEFT stores `outward` so."""
    return factor.stride(0) == 1 and factor.stride(2) != 1


def empty_factor_gradient(factor: Tensor) -> Tensor:
    """A dense tensor that lies as `factor` does."""
    if has_experts_innermost(factor):
        return factor.new_empty(factor.shape[::-1]).permute(2, 1, 0)
    return factor.new_empty(factor.shape)
