"""Finds the compiled kernels, picks the build for this processor, and calls into it."""

import ctypes
import functools
import os
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

import torch  # loaded first, so that the kernels share its OpenMP runtime and threads

#: Fastest first.
BUILDS = ("avx512_bf16", "avx512", "avx2", "portable")
CAP_VARIABLE = "HMC_CPU_ISA"
_ERRORS = {1: ValueError, 2: MemoryError}  # hmc::Status


class Build(NamedTuple):
    """A loaded library, or the reason why there is none."""

    name: str | None = None
    handle: ctypes.CDLL | None = None
    unsupported_reason: str | None = None


def find(name: str) -> Traversable:
    # The variable lets the tests load a build with AddressSanitizer in it.
    folder = os.environ.get("HMC_CPU_LIBRARY_DIR")
    return (Path(folder) if folder else resources.files("hmc_kernels._backends.cpu")) / name


@functools.cache
def load(name: str) -> Build:
    if name != "portable":
        portable = load("portable")
        if portable.handle is None:
            return portable
        if not portable.handle.hmc_cpu_supports(name.encode()):
            return Build(unsupported_reason=f"this processor lacks the {name} instructions")
    file = find(f"libhmc_cpu_{name}.so")
    if not file.is_file():
        note = find("not_built.txt")
        cause = note.read_text() if note.is_file() else f"{file.name} is missing"
        reason = f"the CPU kernels are not built ({cause}); install GCC 11 or newer and reinstall hmc_hf"
        return Build(unsupported_reason=reason)
    try:
        with resources.as_file(file) as path:
            handle = ctypes.CDLL(str(path))
    except OSError as error:
        reason = f"the CPU kernels do not load ({error}); reinstall hmc_hf on this machine"
        return Build(unsupported_reason=reason)
    handle.hmc_last_error.restype = ctypes.c_char_p
    return Build(name, handle)


@functools.cache
def active() -> Build:
    """The fastest build that runs here, no faster than the environment's cap."""
    cap = os.environ.get(CAP_VARIABLE, "").lower() or BUILDS[0]
    if cap not in BUILDS:
        raise ValueError(f"{CAP_VARIABLE}={cap} names no instruction set: use one of {BUILDS}, or unset it")
    builds = (load(name) for name in BUILDS[BUILDS.index(cap) :])
    return next((build for build in builds if build.handle), load("portable"))


def mappings_are_limited() -> bool:
    """By `ulimit -v`, `ulimit -d` or strict overcommit."""
    handle = active().handle
    assert handle is not None, "`unsupported_reason` keeps calls away from a backend that did not load"
    return bool(handle.hmc_mappings_are_limited())


def address_of(kernel: str) -> int:
    return ctypes.cast(getattr(active().handle, kernel), ctypes.c_void_p).value or 0


def launch(kernel: str, args: "ctypes.Array[ctypes.c_int64]") -> None:
    """Runs a kernel on torch's threads. The caller keeps every tensor in `args` alive until it returns."""
    handle = active().handle
    assert handle is not None, "`unsupported_reason` keeps calls away from a backend that did not load"
    size = ctypes.c_int64(ctypes.sizeof(args))
    if status := getattr(handle, kernel)(ctypes.byref(args), size, torch.get_num_threads()):
        raise _ERRORS.get(status, RuntimeError)(handle.hmc_last_error().decode())
