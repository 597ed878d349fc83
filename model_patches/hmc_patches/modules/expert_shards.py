"""Under expert parallelism, a rank holds the adapters of its own experts only.

The factors become DTensors. So PEFT gathers them to save and cuts them to load, and clipping sees their true
norm. Their gradients are scaled as FSDP scales those of the stacks.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.distributed.utils import is_dtensor

from hmc_patches.compat.fsdp import strided_shard
from hmc_patches.compat.torch import own_parameters
from hmc_patches.compat.transformers import implementation_of

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

_BATCHES = "_hmc_batches"  # on the experts: how many ranks hold distinct batches


def shard_adapters(wrapper: "LoraLayer") -> None:
    base = wrapper.get_base_layer()
    implementation = implementation_of(base)
    stack: Any = own_parameters(base).get(wrapper.parameter_name)
    if implementation is None or not is_dtensor(stack):
        return
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if stack.ndim < 3:
        raise ValueError(f"under expert parallelism only stacks take adapters, not {wrapper.parameter_name}")
    mesh, ranks = stack.device_mesh, implementation.ep_mesh
    vars(base)[_BATCHES] = mesh.size() // implementation.tp_mesh.size()
    for adapter in wrapper.lora_A:
        a, b = wrapper.lora_A[adapter], wrapper.lora_B[adapter]
        rank = a.weight.shape[0] // wrapper.num_experts
        for layer, axis, runs in ((a, 0, 1), (b, 1, rank)):  # lora_B has the experts innermost
            whole = layer.weight
            if is_dtensor(whole):
                continue
            if not whole.is_meta:  # ranks may have drawn different values
                dist.broadcast(whole.data, src=int(mesh.mesh.min()))
            own = whole.data.unflatten(axis, (runs, ranks.size(), -1)).select(
                axis + 1, ranks.get_local_rank()
            )
            cut = Shard(axis) if runs == 1 else strided_shard(axis, runs)
            placements = [cut if name == "ep" else Replicate() for name in mesh.mesh_dim_names]
            own = own.flatten(axis, axis + 1).clone(memory_format=torch.contiguous_format)
            shard = DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=whole.stride())
            layer.weight = nn.Parameter(shard, whole.requires_grad)


class _Average(torch.autograd.Function):
    """An expert's gradient sums the batches of its group. Backward makes it the mean over all batches."""

    @staticmethod
    def forward(ctx: Any, factor: Tensor, mesh: Any, batches: int) -> Tensor:
        ctx.mesh, ctx.batches = mesh, batches
        return factor.view_as(factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = (grad / ctx.batches).contiguous()
        for axis, name in enumerate(ctx.mesh.mesh_dim_names):
            if name != "ep" and ctx.mesh.size(axis) > 1:
                dist.all_reduce(grad, group=ctx.mesh.get_group(axis))
        return grad, None, None


def local(base: nn.Module, factor: Any) -> Tensor:
    """This rank's part of a factor."""
    batches = vars(base).get(_BATCHES)
    if batches is None or not is_dtensor(factor):
        return factor
    return _Average.apply(factor.to_local(), factor.device_mesh, batches)
