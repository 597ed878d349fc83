"""Adapts a `device_map` to experts that are not where the rest of the model is."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from hmc_hf import _machine

_INFERRED = ("auto", "balanced", "balanced_low_0", "sequential")


def without_overlaps(model: nn.Module, device_map: Mapping[str, Any]) -> dict[str, Any]:
    """The same placement, with no entry inside another.

    accelerate would first move all of the outer module to its device, with the experts that must stay out.
    """

    def entries(name: str, module: Any, device: Any) -> dict[str, Any]:
        prefix, device = f"{name}." * bool(name), device_map.get(name, device)
        if not any(other != name and other.startswith(prefix) for other in device_map):
            return {} if device is None else {name: device}
        members = (*module.named_children(), *module.named_parameters(recurse=False))
        members += tuple(module.named_buffers(recurse=False))
        return {k: v for last, member in members for k, v in entries(prefix + last, member, device).items()}

    is_nested = any(b != a and b.startswith(f"{a}." * bool(a)) for a in device_map for b in device_map)
    return entries("", model, None) if is_nested and "cpu" in device_map.values() else dict(device_map)


def beside_experts_on_disk(options: Mapping[str, Any]) -> Any:
    """Where the rest goes under `max_resident`. "auto" would count the experts, and offload for them."""
    device_map = options.get("device_map")
    if options.get("distributed_config") is not None:
        raise ValueError(
            "max_resident works with whole experts in each process: leave out distributed_config"
        )
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if options.get("max_memory") or "disk" in places:
        raise ValueError(
            "max_resident takes the place of accelerate's offload: leave out max_memory, and name only "
            "devices in device_map"
        )
    return (_machine.accelerator() or "cpu") if device_map in _INFERRED else device_map
