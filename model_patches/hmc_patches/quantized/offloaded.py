"""Lets PEFT adapt layers whose weights accelerate has offloaded."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from hmc_patches.compat.accelerate import hook_setting
from hmc_patches.compat.torch import own_parameters


def is_offloaded(module: nn.Module) -> bool:
    return bool(hook_setting(module, "offload"))


@contextlib.contextmanager
def showing_devices(model: nn.Module) -> Iterator[None]:
    """PEFT puts an adapter where its layer's weight is, and on the meta device it would be lost.

    So for the while each offloaded weight is one repeated value, on the device that runs its layer.
    """
    with contextlib.ExitStack() as stack:
        for module in filter(is_offloaded, model.modules()):
            own, device = own_parameters(module), hook_setting(module, "execution_device") or "cpu"
            stack.callback(
                own.update, absent := {n: w for n, w in own.items() if w is not None and w.is_meta}
            )
            for name, weight in absent.items():
                value = torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)
                own[name] = nn.Parameter(value, weight.requires_grad)
            stack.callback(_pass_on_freezing, own, absent)
        yield


def _pass_on_freezing(shown: dict[str, nn.Parameter], absent: dict[str, nn.Parameter]) -> None:
    for name, weight in absent.items():
        weight.requires_grad_(shown[name].requires_grad)
