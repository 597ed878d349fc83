"""Finds `hyper_multicore`, and decides for each call whether one of its kernels is to be trusted with it."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.self_check import describe, own_dtypes
from hmc_kernels._core.dispatch import BACKENDS, choose_for
from hmc_kernels._core.observers import observers
from hmc_kernels._fallback import warn_once

T = TypeVar("T")
_FAILURES = (RuntimeError, TypeError, ValueError)
SWITCH, OPERATOR_PATH = "HMC_MULTICORE", "ASCEND_CUSTOM_OPP_PATH"
_WAY_OUT = "import hmc_hf before torch, or source hyper_multicore_set_env.bash before Python starts"
#: The values of `OPERATOR_PATH` that this process gave it before torch was imported.
paths_set_in_time: set[str] = set()


def _environment_at_start() -> bytes | None:
    try:
        return Path("/proc/self/environ").read_bytes()
    except OSError:
        return None


def path_problem() -> str | None:
    """Why torch_npu may not have seen operators that were built out of its tree."""
    if not (folders := os.environ.get(OPERATOR_PATH)):
        return f"{OPERATOR_PATH} is not set, and it is too late once torch is imported: {_WAY_OUT}"
    if not any(Path(folder).is_dir() for folder in filter(None, folders.split(os.pathsep))):
        return f"{OPERATOR_PATH} names no folder that exists: {_WAY_OUT}"
    at_start = None if folders in paths_set_in_time else _environment_at_start()
    if at_start is not None and os.fsencode(f"{OPERATOR_PATH}={folders}") not in at_start.split(b"\0"):
        return f"{OPERATOR_PATH} was set late, and torch_npu reads it once, in `import torch`: {_WAY_OUT}"
    return None


def is_installed() -> bool:
    return importlib.util.find_spec("hyper_multicore") is not None


def ascend_backend() -> DeviceBackend:
    """It keeps the verdicts on these kernels with those on its own, and knows whether the device is lost."""
    backend = BACKENDS["ascend"]
    assert isinstance(backend, DeviceBackend)
    return backend


class Library:
    """
    Attributes:
        outcomes: For each kernel, the reasons for which calls did without it, and None if any ran on it.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.outcomes: dict[str, dict[str | None, None]] = {}
        self._built: dict[Hashable, Any] = {}

    def build(self, name: str, **settings: Any) -> Any:
        """Layers share one, since it holds only workspace."""
        key = (name, *settings.items())
        if key not in self._built:
            self._built[key] = getattr(self.module, name)(**settings)
        return self._built[key]

    def decline(self, name: str, reason: str) -> None:
        self.outcomes.setdefault(name, {})[reason] = None
        warn_once(f"hyper_multicore's {name} is not used: {reason}")

    def attempt(
        self,
        name: str,
        cache_key: Hashable,
        device: torch.device,
        check: Callable[[], str | None],
        run: Callable[[], T],
        collective: bool = False,
    ) -> T | None:
        """The result of `run`, once `check` has found no fault. A `collective` cannot fall back later."""
        ascend, results = ascend_backend(), list[T]()

        def explained_check() -> str | None:
            with torch.inference_mode(False):
                fault = check()
            return fault and "; ".join(filter(None, (fault, path_problem())))

        def explained_run() -> None:
            if observers:
                warn_once(f"dumps and profiles do not see into hyper_multicore's {name}: set {SWITCH}=0")
            try:
                results.append(run())
            except _FAILURES as error:
                error.add_note(f"{SWITCH}=0 runs torch_npu's operators in place of hyper_multicore's {name}.")
                if collective:
                    ascend.fault_from(error)  # which notes a lost device
                raise

        ascend.require_device()
        with own_dtypes(device):
            key, failures = (name, (device, cache_key)), () if collective else _FAILURES
            fault = ascend.run_checked(key, explained_check, explained_run, failures)
        if fault:
            self.decline(name, f"it {fault}")
            return None
        self.outcomes.setdefault(name, {})[None] = None
        return results[0]


@functools.cache
def load() -> Library | str:
    """A string says why there is none."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0 turns it off"
    if not is_installed():
        return "it is not installed, and is optional"
    if os.environ.get(OPERATOR_PATH):
        try:
            return Library(importlib.import_module("hyper_multicore"))
        except Exception as error:
            problem = "; ".join(filter(None, (f"importing it {describe(error)}", path_problem())))
    else:
        problem = str(path_problem())
    warn_once(f"hyper_multicore is not used: {problem}")
    return problem


def library_for(backend: str, like: Tensor) -> Library | None:
    on_ascend = backend == "ascend" or (backend == "auto" and not like.is_cpu and like.device.type == "npu")
    if not on_ascend or like.is_meta or torch.compiler.is_compiling():
        return None
    usable = choose_for(backend, like).name == "ascend"
    return library if usable and isinstance(library := load(), Library) else None
