"""Describes this machine and its software, for reports."""

import contextlib
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from hmc_kernels._compat import cpu_capabilities
from hmc_kernels._versions import installed


def versions() -> dict[str, str]:
    found = {
        name: installed(name) or "not installed" for name in ("hmc_hf", "torch", "transformers", "accelerate")
    }
    found |= {name: version for name in ("triton", "torch_npu") if (version := installed(name))}
    return found | {"python": platform.python_version()}


def processor() -> str:
    name = cpu_capabilities().get("cpu_name") or platform.processor() or "unknown"
    return f"{name} ({platform.machine()}), {torch.get_num_threads()} threads"


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def available_bytes() -> int:
    """The memory that this process can still take, if the launcher's others on this machine take as much."""
    available, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):  # unless it is in a container with a limit
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        available = min(available, int((group / "memory.max").read_text()) - int(used))
    return available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has had on the device."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Until the device has finished it."""
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return processor()
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return name(device) if name else device.type
