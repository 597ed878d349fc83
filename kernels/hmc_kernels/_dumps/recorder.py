"""What dumps and watches share: standing in for the backends, saying where a call is, and saving it."""

import contextlib
import functools
import importlib.metadata
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import nn

from hmc_kernels import _backends
from hmc_kernels._cpu import library
from hmc_kernels._device.backend import DeviceBackend
from hmc_kernels._dumps.arguments import Call, Form, Value
from hmc_kernels._dumps.files import Entry
from hmc_kernels._dumps.folder import Folder
from hmc_kernels._dumps.forms import FORMS
from hmc_kernels._dumps.selection import count_tokens
from hmc_kernels._dumps.values import clear_unused, map_parts, on_host, parts
from hmc_kernels._observers import current_pass, recorders

#: Runs the kernel, and adds what it returns to the call's outputs. Says why the reference ran instead, if so.
Run = Callable[[], str | None]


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


@contextlib.contextmanager
def noting_fallbacks(backend: str, function: str) -> Iterator[list[str]]:
    """After the block, the list says why its calls of the function ran on the reference instead."""
    found, reasons = _backends.BACKENDS[backend], list[str]()
    if not isinstance(found, DeviceBackend):
        yield reasons
        return
    earlier = found.fallbacks.pop(function, {})
    try:
        yield reasons
    finally:
        reasons += found.fallbacks.get(function, ())
        if earlier:
            found.fallbacks[function] = earlier | dict.fromkeys(reasons)


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({library.active().name or 'no'} build)"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


@functools.cache
def _versions() -> dict[str, str]:
    found = {}
    for package in ("hmc_hf", "torch", "torch_npu", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0


class _StandIn:
    def __init__(self, call: Callable[..., Any], name: str, backend: Any) -> None:
        self._call, self._name, self._backend = call, name, backend

    def __getattr__(self, attribute: str) -> Any:
        found = getattr(self._backend, attribute)
        return (
            functools.partial(self._call, self._name, FORMS[attribute], found)
            if attribute in FORMS
            else found
        )


class Recorder:
    """A context manager that sees the kernel calls of every thread, since backward may run on others."""

    def __init__(self, model: nn.Module | None, folder: Folder) -> None:
        self.folder, self.counts = folder, Counter[tuple[str | None, str, str]]()
        self._names = {} if model is None else {id(m): (m, name) for name, m in model.named_modules()}
        self._lock = threading.Lock()

    def observe(self, site: Site, call: Call, run: Run) -> None:
        """Calls `run` once."""
        raise NotImplementedError

    def _intercept(self, name: str, backend: Any) -> _StandIn:
        return _StandIn(self._call, name, backend)

    def __enter__(self) -> Self:
        recorders.append(self)
        _backends.interceptors.append(self._intercept)
        return self

    def __exit__(self, *_: object) -> None:
        _backends.interceptors.remove(self._intercept)
        recorders.remove(self)

    def _site(self, backend: str, form: Form) -> Site:
        direction, callers = current_pass()
        # The head's loss finds a gradient in its forward pass, and computes logits again in backward.
        if form.function != form.kernel:
            direction = "backward"
        elif direction == "backward" and f"{form.kernel}_backward" in FORMS:
            direction = "recompute"
        layer = next(
            (self._names[key][1] for caller in callers if (key := id(caller())) in self._names), None
        )
        with self._lock:
            invocation = self.counts[layer, form.kernel, direction]
            self.counts[layer, form.kernel, direction] += 1
        return Site(layer, form.kernel, direction, invocation, _rank(), backend)

    def _call(self, backend: str, form: Form, function: Any, /, *args: Any, **keywords: Any) -> Any:
        call, results = form.read(args, keywords), []

        def run() -> str | None:
            with noting_fallbacks(backend, form.function) as reasons:
                results.append(function(*args, **keywords))
            call.note_result(results[0])
            return next(iter(reasons), None)

        self.observe(self._site(backend, form), call, run)
        return results.pop()

    def save(
        self,
        site: Site,
        call: Call,
        fallback: str | None,
        before: dict[str, Value],
        names: Collection[str],
        stages: Sequence[str] = (),
        task: int | None = None,
        rows: slice | None = None,
    ) -> Path:
        """`before` has copies of inputs as they were before the call. Raises `NotSavedError`."""
        entries, span = [], None if rows is None else [rows.start, rows.stop]
        for role, side in call.sides.items():
            for name in (name for name in side if name in names):
                kind, early = call.form.operands[name].kind, role == "input" and name in before
                value = before[name] if early else side[name]
                cut = rows is not None and kind == "tokens" and value.shape[0] == count_tokens(call)
                value = map_parts(lambda tensor: tensor[rows], value) if cut else value
                copy = clear_unused(call, name, value if early else on_host(value))
                entries.append(Entry(role, name, kind, side[name], copy, span if cut else None))
        device = next(iter(parts(entries[0].original).values())).device
        facts = site._asdict() | {"level": "L0" if rows is None else "L1", "stages": list(stages)}
        facts |= {"task": task, "rows": span, "left_out": sorted({*call.inputs, *call.outputs} - set(names))}
        facts |= {"fallback": fallback, "device": describe_device(device), "versions": _versions()}
        return self.folder.save(facts | {"options": call.options}, entries)
