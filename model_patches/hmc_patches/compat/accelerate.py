"""Private names of accelerate. If they change, its wrapper counts as another library's forward."""

from torch import nn

HOOK, OLD_FORWARD = "_hf_hook", "_old_forward"
#: All that may lie between a call of a module and its class's forward.
WRAPPING = ("forward", HOOK, OLD_FORWARD)
_OWN_SETTINGS = "_hmc_own_settings"


def hook_setting(module: nn.Module, name: str) -> str | int | None:
    """Such as "offload" or "execution_device"."""
    return getattr(getattr(module, HOOK, None), name, None)


def is_offloaded_to_cpu(module: nn.Module) -> bool:
    """Whether its weights wait in memory, and not on disk, to be copied to a device for each call."""
    weights = getattr(getattr(module, HOOK, None), "weights_map", None)
    held = getattr(getattr(weights, "dataset", None), "state_dict", None) or {}
    names = [name for name, _ in module.named_parameters(recurse=False)]
    return bool(held and names) and all(f"{weights.prefix}{name}" in held for name in names)  # type: ignore[union-attr]


def execute_on_cpu(module: nn.Module, on_cpu: bool) -> None:
    """Has accelerate bring the inputs to the weights, and the output back. Or undoes that."""
    settings = vars(getattr(module, HOOK)) if hasattr(module, HOOK) else {}
    settings.update(settings.pop(_OWN_SETTINGS, {}))
    if on_cpu and is_offloaded_to_cpu(module):
        ours = {"execution_device": "cpu", "io_same_device": True}
        settings.update(ours | {_OWN_SETTINGS: {name: settings[name] for name in ours}})
