"""Looks past FSDP2 and expert parallelism, so that the order of patching and sharding makes no difference.

FSDP renames a module's class, and between calls its parameters are shards.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.distributed.utils import is_dtensor

from hmc_patches.compat.fsdp import is_fsdp
from hmc_patches.compat.torch import CHILDREN, PARAMETERS, own_children, own_parameters
from hmc_patches.compat.transformers import IS_EXPERT_PARALLEL
from hmc_patches.core.copies import Members, ModuleClass, shallow_clone


def _own_class(module: nn.Module) -> ModuleClass:
    cls = type(module)
    return cls.__bases__[1] if is_fsdp(module) and cls.__bases__[0].__name__ == "FSDPModule" else cls


def gathered(model: nn.Module) -> nn.Module:
    """The model as it will be when it runs, to look at: a clone, with valueless tensors for its shards."""
    if not any(is_fsdp(module) or vars(module).get(IS_EXPERT_PARALLEL) for module in model.modules()):
        return model
    clones: dict[int, Any] = {}  # what is shared stays shared

    def whole(weight: Any) -> nn.Parameter:
        if not is_dtensor(weight) or "tp" in (weight.device_mesh.mesh_dim_names or ()):
            return weight  # tensor parallelism's shards stay shards
        empty = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
        return clones.setdefault(id(weight), nn.Parameter(empty, weight.requires_grad))

    def clone(module: nn.Module, under_fsdp: bool) -> nn.Module:
        under_fsdp, children = under_fsdp or is_fsdp(module), own_children(module).items()
        changes: Members = {
            CHILDREN: {name: None if c is None else clone(c, under_fsdp) for name, c in children}
        }
        if under_fsdp or vars(module).get(IS_EXPERT_PARALLEL):
            changes[PARAMETERS] = {name: whole(weight) for name, weight in own_parameters(module).items()}
        return clones.setdefault(id(module), shallow_clone(module, _own_class(module), changes))

    return clone(model, False)


@contextlib.contextmanager
def own_classes(model: nn.Module) -> Iterator[None]:
    """Inside, a module's class may be changed. FSDP's is then put back on top of it."""
    renamed = [(module, type(module)) for module in model.modules() if _own_class(module) is not type(module)]
    try:
        for module, cls in renamed:
            module.__class__ = cls.__bases__[1]
        yield
    finally:
        for module, cls in renamed:
            if type(module) not in (cls, cls.__bases__[1]):
                members = {"__deepcopy__": cls.__deepcopy__}  # type: ignore[attr-defined]
                cls = type(cls.__name__, (cls.__bases__[0], type(module)), members)
            module.__class__ = cls
