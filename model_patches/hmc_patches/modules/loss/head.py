"""Runs a model's own forward with a head that defers its logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hmc_kernels._interface import PLAIN_TENSORS, compute_dtype
from hmc_patches.compat.accelerate import HOOK
from hmc_patches.compat.fsdp import is_fsdp
from hmc_patches.compat.torch import own_children
from hmc_patches.core.copies import shallow_clone
from hmc_patches.core.state import (
    global_unsupported_reason,
    patch_of,
    rounds_to_int8,
    tensor_unsupported_reason,
    warn,
)
from hmc_patches.core.swap import has_forward_override, is_watched
from hmc_patches.core.weights import quantization_of, stored, unquantized_class
from hmc_patches.modules.loss.deferred import DeferredLogits


def _head_name(model: PreTrainedModel) -> str | None:
    head = model.get_output_embeddings()
    return next(
        (name for name, child in own_children(model).items() if child is head and head is not None), None
    )


def unsupported_reason(model: PreTrainedModel) -> str | None:
    """Why the model would compute all its logits if it were called now."""
    if (name := _head_name(model)) is None:
        return "it has no output head of its own"
    head = own_children(model)[name]
    cls = type(head).__bases__[-1] if is_fsdp(head) else type(head)
    if quantization := quantization_of(head):
        if quantization.unsupported_reason:
            return f"{name} is packed, and {quantization.unsupported_reason}"
        cls = unquantized_class(head)
    if vars(cls).get("_hmc_stock", cls) is not nn.Linear:
        return f"{name} is a {cls.__module__}.{cls.__name__}, not a plain Linear"
    if has_forward_override(head) or is_watched(head):
        return f"{name} has a hook or a wrapper, which the fused loss would skip"
    if (patch := patch_of(head)) and patch.mxfp8:
        return f"{name} trains in MXFP8"
    return f"{name} is offloaded" if HOOK in vars(head) and head.weight.is_meta else None


class _Head:
    """Stands for the head in the model's forward."""

    def __init__(self, head: Any, backend: str) -> None:
        self._head, self._backend = head, backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: Tensor) -> Any:
        head = self._head
        # FSDP gathers a weight, and later reduces its gradient, only if its module is called.
        anchor = head(hidden[..., :0, :]).sum().float() if is_fsdp(head) else None
        if quantization_of(head) and type(head.weight) in PLAIN_TENSORS:
            packed, x = stored(head, "weight"), hidden.to(head.weight.device)
            x, int8 = x.to(compute_dtype(x, packed)), rounds_to_int8(head)
            return DeferredLogits(x, packed, head.bias, x.dtype, self._backend, anchor, int8_activations=int8)
        if reason := tensor_unsupported_reason("the head's weight", head.weight):
            warn(f"fused_loss computes all the logits: {reason}")
            return head(hidden)
        weight, dtype = head.weight, hidden.dtype
        if torch.is_autocast_enabled(weight.device.type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(weight.device.type)
            weight = weight if weight.dtype == torch.float32 else weight.to(dtype)
        return DeferredLogits(
            hidden.to(weight.device, dtype), weight, head.bias, dtype, self._backend, anchor
        )


def without_logits(
    model: PreTrainedModel, forward: Callable[[PreTrainedModel], ModelOutput], backend: str
) -> ModelOutput:
    """`forward(model)`, which returns a ModelOutput. Other threads may call the model meanwhile."""
    if reason := global_unsupported_reason() or unsupported_reason(model):
        warn(f"fused_loss computes all the logits: {reason}")
        return forward(model)
    name: Any = _head_name(model)
    changes = {name: _Head(own_children(model)[name], backend)}
    clone, before = shallow_clone(model, type(model), changes), vars(model) | changes
    output = forward(clone)
    vars(model).update({key: value for key, value in vars(clone).items() if before.get(key) is not value})
    computed = {key: value for key, value in output.items() if not isinstance(value, DeferredLogits)}
    return type(output)(**computed)
