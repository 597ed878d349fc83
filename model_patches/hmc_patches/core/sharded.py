"""Shows a model under FSDP2 or expert parallelism as its modules will be when they run.

FSDP renames a module's class, and between calls its parameters are shards. Patching and reporting look past
both, so that their order beside sharding makes no difference.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.distributed.utils import is_dtensor

from hmc_patches.compat.fsdp import is_fsdp


def _gathered_shards(module: nn.Module, under_fsdp: bool = False) -> Iterator[tuple[nn.Module, str, Any]]:
    """Tensor parallelism's shards are left out, because they stay shards."""
    under_fsdp = under_fsdp or is_fsdp(module)
    if under_fsdp or vars(module).get("_is_expert_parallel"):
        own: dict[str, Any] = module._parameters
        for name, weight in own.items():
            if is_dtensor(weight) and "tp" not in (weight.device_mesh.mesh_dim_names or ()):
                yield module, name, weight
    for child in module.children():
        yield from _gathered_shards(child, under_fsdp)


@contextlib.contextmanager
def as_gathered(model: nn.Module) -> Iterator[None]:
    """Inside, classes are the modules' own, and a shard is a valueless plain tensor of the whole shape."""
    shards, stand_ins = list(_gathered_shards(model)), {}
    renamed = [(module, type(module)) for module in model.modules() if is_fsdp(module)]
    renamed = [(module, cls) for module, cls in renamed if cls.__bases__[0].__name__ == "FSDPModule"]
    try:
        for module, name, weight in shards:
            if id(weight) not in stand_ins:  # tied weights stay tied
                empty = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
                stand_ins[id(weight)] = nn.Parameter(empty, weight.requires_grad)
            module._parameters[name] = stand_ins[id(weight)]
        for module, cls in renamed:
            module.__class__ = cls.__bases__[1]
        yield
    finally:
        for module, name, weight in shards:
            module._parameters[name] = weight
        for module, cls in renamed:
            if type(module) not in (cls, cls.__bases__[1]):
                members = {"__deepcopy__": cls.__deepcopy__}  # type: ignore[attr-defined]
                cls = type(cls.__name__, (cls.__bases__[0], type(module)), members)
            module.__class__ = cls
