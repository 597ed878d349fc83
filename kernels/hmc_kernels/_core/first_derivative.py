"""Makes a second derivative an error, where it would otherwise be wrong."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_second(name: str) -> NoReturn:
    raise RuntimeError(
        f"hmc::{name} cannot be differentiated, because the fused operators have no second derivative: "
        "use hmc_hf.unpatch_model(model), and model.dequantize() if it is quantized"
    )


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, loss: Tensor, name: str) -> Tensor:
        ctx.operator = name
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        refuse_second(f"{ctx.operator}'s gradient")


class _Once(torch.autograd.Function):
    """Ties the loss's gradient to the loss, so that every path back to its operands meets `_Refuse`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(loss)
        ctx.operator = name
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            grad = _Refuse.apply(grad, *ctx.saved_tensors, ctx.operator)
        return grad, None


def differentiable_once(loss: Tensor, name: str) -> Tensor:
    """For an operator that finds its gradients in forward, which autograd would take for constants.

    A compiled graph refuses a second derivative by itself.
    """
    return _Once.apply(loss, name) if loss.requires_grad and not torch.compiler.is_compiling() else loss
