"""Private names of accelerate. If they change, its wrapper counts as another library's forward."""

from torch import nn

HOOK, OLD_FORWARD = "_hf_hook", "_old_forward"
#: All that may lie between a call of a module and its class's forward.
WRAPPING = ("forward", HOOK, OLD_FORWARD)


def hook_setting(module: nn.Module, name: str) -> str | int | None:
    """Such as "offload" or "execution_device"."""
    return getattr(getattr(module, HOOK, None), name, None)
