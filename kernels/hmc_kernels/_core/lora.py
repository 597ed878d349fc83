"""LoRA on a stack of experts, which kernels apply without building the updated stack."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from hmc_kernels._core.checks import check, check_rank
from hmc_kernels._core.quantized import Weight
from hmc_kernels._core.records import Record, Stored


@dataclass(slots=True, eq=False)
class LoRAWeights:
    """Adds `scale * lora_b[e].T @ lora_a[e]` to expert e's [outputs, inputs] matrix."""

    lora_a: Annotated[Tensor, Stored("{}_inward")]  # [E, rank, inputs]
    lora_b: Annotated[Tensor, Stored("{}_outward")]  # [E, rank, outputs]
    scale: Annotated[float, Stored("{}_update_scale")]

    @property
    def rank(self) -> int:
        return self.lora_a.shape[1]

    def check(self, name: str, stack: Weight, like: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
        experts, outputs, inputs = stack.shape
        rank = max(1, check_rank(f"lora_a of {name}", self.lora_a, "E, rank, inputs").shape[1])
        check(f"lora_a of {name}", self.lora_a, "E, rank, inputs", (experts, rank, inputs), like, dtypes)
        check(f"lora_b of {name}", self.lora_b, "E, rank, outputs", (experts, rank, outputs), like, dtypes)

    def added_to(self, stack: Tensor) -> Tensor:
        """The whole updated stack [E, outputs, inputs], for code that cannot take the factors."""
        with torch.autocast(stack.device.type, enabled=False):
            return torch.baddbmm(stack, self.lora_b.mT.to(stack), self.lora_a.to(stack), alpha=self.scale)


class LoRAGradients(Record):
    lora_a: Annotated[Tensor | None, Stored("{}_inward")] = None
    lora_b: Annotated[Tensor | None, Stored("{}_outward")] = None
