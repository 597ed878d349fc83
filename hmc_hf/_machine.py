"""Describes this machine and its software, for reports."""

import platform
import resource
import sys
from importlib import metadata

import torch

from hmc_kernels._older_torch import cpu_capabilities


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions() -> dict[str, str]:
    packages = ("hmc_hf", "torch", "transformers", "accelerate")
    optional = {package: _version(package) for package in ("triton", "torch_npu")}
    found = {package: _version(package) for package in packages}
    found |= {package: version for package, version in optional.items() if version != "not installed"}
    return found | {"python": platform.python_version()}


def processor() -> str:
    name = cpu_capabilities().get("cpu_name") or platform.processor() or "unknown"
    return f"{name} ({platform.machine()}), {torch.get_num_threads()} threads"


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has had on the device."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return processor()
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return name(device) if name else device.type
