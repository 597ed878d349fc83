"""Mends what FSDP2 gets wrong in older releases of torch. On newer ones these functions do nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hmc_kernels._older_torch import is_before
from hmc_patches.compat.fsdp import is_fsdp
from hmc_patches.compat.transformers import implementation_of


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
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.requires_grad_ and not (args[0].is_floating_point() or args[0].is_complex()):
            return args[0]
        return func(*args, **kwargs or {})


@functools.cache
def let_integers_shard() -> None:
    """Before 2.12, FSDP makes each shard trainable and then freezes it, which fails for packed weights."""
    if not (is_before("2.12") and dist.is_available()):
        return
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    stock = FSDPParam._init_sharded_param

    @functools.wraps(stock)
    def shard(*args: Any, **kwargs: Any) -> None:
        with _IntegersStayFrozen():
            stock(*args, **kwargs)

    FSDPParam._init_sharded_param = shard  # type: ignore[method-assign]
