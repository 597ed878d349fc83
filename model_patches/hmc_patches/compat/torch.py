"""Private names of torch's modules. Their public iterators cost a decoding step more than some kernels do."""

import pkgutil
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as shared

from hmc_kernels._interface import is_tracking_hook
from hmc_patches import compat

PARAMETERS, BUFFERS, CHILDREN, APPLY = "_parameters", "_buffers", "_modules", "_apply"
COMPILED_CALL = "_compiled_call_impl"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"
MODULES = (
    *(f"torch.nn:Module().{name}" for name in (PARAMETERS, BUFFERS, CHILDREN, APPLY, *_HOOKS)),
    *(f"torch.nn.modules.module:_global{name}" for name in _HOOKS),
)
_FAKE = "torch._subclasses:FakeTensor"
#: Without it, a module that is traced on fake tensors runs stock's code.
FAKE_TENSORS = () if compat.missing([_FAKE]) else (pkgutil.resolve_name(_FAKE),)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's own table, in which an absent bias is None."""
    return module._parameters  # type: ignore[return-value]


def own_children(module: nn.Module) -> dict[str, nn.Module]:
    """The module's own table, in which a removed child is None."""
    return module._modules  # type: ignore[return-value]


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those that run before the call, and after it."""
    return module._forward_pre_hooks, module._forward_hooks


def without_hooks() -> dict[str, object]:
    """The attributes of a module that has none."""
    return {name: OrderedDict() for name in _HOOKS}


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ) and bool(hooks_of(module))


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    """Without those by which dumps follow the layers, which must not change what runs."""
    forward = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    forward = [hook for hook in forward if not is_tracking_hook(hook)]
    return [*forward, *module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def has_global_hooks() -> bool:
    return bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def offset_in_file(tensor: Tensor) -> int | None:
    """Of a tensor that `torch.load` has put on the meta device. A file from before torch 1.6 gives None."""
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    return None if start is None else start + int(tensor.storage_offset()) * tensor.itemsize


#: The attributes through which transformers' layers and torch's wrapper run a function under checkpointing.
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")
