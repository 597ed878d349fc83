"""Private names of FSDP2 and DTensor, and mends for what older releases of torch get wrong in them."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hmc_kernels._interface import is_before
from hmc_patches import compat
from hmc_patches.compat.transformers import implementation_of

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

STRIDED = ("torch.distributed.tensor.placement_types:_StridedShard",)


def is_fsdp(module: nn.Module) -> bool:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")  # slow to import, and in use only if it has been
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def strided_shard(axis: int, runs: int) -> "Placement":
    """Each rank holds its part of each of the runs that lie along the axis."""
    compat.require("an adapter on sharded experts", STRIDED)
    from torch.distributed.tensor.placement_types import _StridedShard

    _let_gather()
    return _StridedShard(axis, split_factor=runs)


@functools.cache
def _let_gather() -> None:
    """torch 2.10 and 2.11 take a strided shard only as the trace of a second cut along the same axis."""
    if is_before("2.10") or not is_before("2.12"):
        return
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    stock = DTensor.full_tensor

    @functools.wraps(stock)
    def full_tensor(self: Any, **options: Any) -> Tensor:
        cuts = [cut for cut in self.placements if not cut.is_replicate()]
        if len(cuts) != 1 or not isinstance(cut := cuts[0], _StridedShard) or any(options.values()):
            return stock(self, **options)
        axis, runs, mesh = cut.dim, cut.split_factor, self.device_mesh
        if self.shape[axis] % (runs * mesh.size(self.placements.index(cut))):
            return stock(self, **options)
        # With the runs on an axis of their own, it is an ordinary shard.
        placements = [Shard(axis + 1) if other is cut else other for other in self.placements]
        own = self.to_local().unflatten(axis, (runs, -1))
        return stock(DTensor.from_local(own, mesh, placements)).flatten(axis, axis + 1)

    DTensor.full_tensor = full_tensor  # type: ignore[method-assign]


def _after_forward(group: Any, module: nn.Module, inputs: Any, output: Any) -> Any:
    """What activation checkpointing has gathered again stays so, for the backward that comes next."""
    if torch._C._current_graph_task_id() == -1:
        return type(group).post_forward(group, module, inputs, output)
    group._training_state = type(group._training_state).IDLE
    return output


def mend_experts(model: nn.Module) -> None:
    """Under expert parallelism, before 2.10."""
    if not is_before("2.10"):
        return
    experts: list[Any] = [m for m in model.modules() if is_fsdp(m) and implementation_of(m)]
    for module in experts:
        # Where no other rank shares them, FSDP would scale their gradients with PREMUL_SUM, which only NCCL
        # has. After a plain sum it divides. From 2.10 on it would then divide twice.
        module.set_force_sum_reduction_for_comms(True)
        if group := module._get_fsdp_state()._fsdp_param_group:
            group.post_forward = functools.partial(_after_forward, group)


class _IntegersStayFrozen(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.requires_grad_ and not (args[0].is_floating_point() or args[0].is_complex()):
            return args[0]
        return func(*args, **kwargs or {})


@functools.cache
def let_integers_shard() -> None:
    """Before 2.12, FSDP makes each shard trainable and then freezes it, which fails for quantized weights."""
    if not (is_before("2.12") and dist.is_available()):
        return
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    stock = FSDPParam._init_sharded_param

    @functools.wraps(stock)
    def shard(*args: Any, **kwargs: Any) -> None:
        with _IntegersStayFrozen():
            stock(*args, **kwargs)

    FSDPParam._init_sharded_param = shard  # type: ignore[method-assign]
