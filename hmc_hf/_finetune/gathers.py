"""Spares a model under expert parallelism the gathers that do nothing. Call it before the first forward."""

import functools
from typing import Any

import torch

from hmc_patches.compat.fsdp import is_fsdp
from hmc_patches.compat.transformers import implementation_of


def _release(experts: Any, implementation: Any) -> None:
    """FSDP only copies the experts that no other rank shares. Without it, their gradient is scaled here."""
    ranks, stacks = implementation.ep_mesh.size(), list(experts.parameters(recurse=False))
    if any(stack.device_mesh.size() > ranks for stack in stacks):
        return
    state = experts._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    for stack in (stack for stack in stacks if stack.requires_grad):
        stack.register_hook(functools.partial(torch.div, other=ranks))


def spare(model: Any) -> None:
    for module in filter(is_fsdp, model.modules()):
        if implementation := implementation_of(module):
            _release(module, implementation)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    owner = embedding if head.weight is embedding.weight else head
    # The head is whole when memory peaks, at the end of forward, so a frozen one may as well stay so.
    if is_fsdp(owner) and not any(weight.requires_grad for weight in owner.parameters()):
        owner.set_reshard_after_backward(False, recurse=False)
