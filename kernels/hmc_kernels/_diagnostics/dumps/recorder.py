"""What dumps and watches share: observing every kernel, saying where a call is, and saving it."""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hmc_kernels._backends.cpu import library
from hmc_kernels._core import callers
from hmc_kernels._core.compare import on_host
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_kernels._core.kernel import Kernel, Out
from hmc_kernels._core.observers import Run, observers
from hmc_kernels._core.quantized import Weight
from hmc_kernels._core.records import map_tensors, tensors_in
from hmc_kernels._diagnostics.calls import NamedCall, Operand, split_name
from hmc_kernels._diagnostics.dumps.files import Entry
from hmc_kernels._diagnostics.dumps.folder import Folder, NotSavedError
from hmc_kernels._versions import installed


class Site(NamedTuple):
    """Where a call is made. Invocations are counted for each layer, kernel and direction."""

    layer: str | None
    kernel: str
    direction: str
    invocation: int
    rank: int
    backend: str

    def __str__(self) -> str:
        layer = f" in {self.layer}" if self.layer else ""
        details = f"{self.direction}, invocation {self.invocation}, rank {self.rank}, {self.backend} backend"
        return f"{self.kernel}{layer} ({details})"


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({library.active().name or 'no'} build)"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("hmc_hf", "torch", "torch_npu", "triton")
    return {package: version for package in packages if (version := installed(package))}


def _rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0


def snapshot(named: NamedCall[Any], name: str, operand: Operand) -> Operand:
    """It is contiguous and on the CPU, and has zeros where it could hold anything."""
    field, value = operand
    if any(isinstance(x, DiskTensor) and x.nbytes > x.place.cache.most_bytes for x in tensors_in(value)):
        raise NotSavedError(f"{name} is larger than max_resident: raise that, or choose other operands")
    if "shared" in field.traits and isinstance(value, Tensor) and value.is_cpu and value.is_contiguous():
        return Operand(field, value.detach())
    return Operand(field, on_host(value, named.call.unused(name, named.outputs)))


class Recorder:
    """It sees the kernel calls of every thread, since backward may run on others."""

    sees_all = True

    def __init__(self, model: nn.Module | None, folder: Folder) -> None:
        self.folder, self.counts = folder, Counter[tuple[str | None, str, str]]()
        self._names = {} if model is None else {id(m): (m, name) for name, m in model.named_modules()}
        self._lock = threading.Lock()

    def record(self, site: Site, named: NamedCall[Any], run: Run) -> str | None:
        """Calls `run` once, and returns what that does."""
        raise NotImplementedError

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        observers.append(self)
        try:
            with callers.tracking(module for module, _ in self._names.values()):
                yield
        finally:
            observers.remove(self)

    def observe(self, backend: str, call: Kernel[Out], out: Out, run: Run) -> str | None:
        (direction, modules, _), (kernel, is_backward) = callers.current(), split_name(call.name)
        # The head's loss finds a gradient in its forward pass, and computes logits again in backward.
        if is_backward:
            direction = "backward"
        elif direction == "backward" and not call.both_passes:
            direction = "recompute"
        layer = next(
            (self._names[key][1] for module in modules if (key := id(module())) in self._names), None
        )
        with self._lock:
            invocation = self.counts[layer, kernel, direction]
            self.counts[layer, kernel, direction] += 1
        site = Site(layer, kernel, direction, invocation, _rank(), backend)
        return self.record(site, NamedCall(call, out), run)

    def save(
        self,
        site: Site,
        named: NamedCall[Any],
        fallback: str | None,
        before: Mapping[str, Operand],
        names: Collection[str],
        stages: Sequence[str] = (),
        task: int | None = None,
        rows: slice | None = None,
    ) -> Path:
        """`before` has snapshots of inputs from before the call. Raises `NotSavedError`."""
        entries, span = [], None if rows is None else [rows.start, rows.stop]
        for role, side, early in (("input", named.inputs, before), ("output", named.outputs, {})):
            for name in (name for name in side if name in names):
                field, value = early.get(name, side[name])
                cut = rows is not None and field.kind == "tokens" and value.shape[0] == named.tokens
                part: Weight = map_tensors(lambda tensor: tensor[rows], value) if cut else value
                copy = part if name in early else snapshot(named, name, Operand(field, part)).value
                entries.append(Entry(role, name, field.kind, side[name].value, copy, span if cut else None))
        facts = site._asdict() | {"level": "L0" if rows is None else "L1", "stages": list(stages)}
        facts |= {"task": task, "rows": span, "left_out": sorted(named.operands.keys() - set(names))}
        facts |= {"fallback": fallback, "device": describe_device(named.call.like().device)}
        return self.folder.save(facts | {"versions": _versions(), "options": named.options}, entries)
