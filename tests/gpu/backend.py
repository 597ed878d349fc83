"""Runs tests whose tensors are on the CPU through the Triton kernels: interpreted, or on a GPU."""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from hmc_kernels._backends import triton
from hmc_kernels._backends.device import self_check
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core import dispatch
from hmc_kernels._core.records import map_tensors
from tests.gpu.interpreter import quicken


class ThroughTheGPU(DeviceBackend):
    """Copies whole storages there and back, so that strides, offsets and aliases stay as they are."""

    def unsupported_reason(self, device_type, dtype):
        return super().unsupported_reason("cuda", dtype)

    def run(self, call, out):
        copies = {}

        def move(tensor):
            storage = tensor.untyped_storage()
            _, copy = copies.setdefault(storage.data_ptr(), (storage, storage.cuda()))
            moved = torch.empty(0, dtype=tensor.dtype, device="cuda")
            return moved.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

        reason = super().run(*map_tensors(move, (call, out)))
        for storage, copy in copies.values():
            storage.copy_(copy)
        return reason


@contextlib.contextmanager
def triton_backend(monkeypatch, checks_itself=False):
    """A fresh backend. A kernel that fails would fall back and pass the test, so that is an error here."""
    pytest.importorskip("triton")
    quicken()
    backend = (ThroughTheGPU if torch.cuda.is_available() else DeviceBackend)("triton", triton.load)
    monkeypatch.setitem(dispatch.BACKENDS, "triton", backend)
    monkeypatch.setattr(dispatch, "served_by", lambda like: "triton")
    if not checks_itself and not torch.cuda.is_available():  # it would double the interpreter's time
        monkeypatch.setattr(self_check, "fault_of", lambda *args: None)
    dispatch.choose.cache_clear()
    yield backend
    assert not any(backend.verdicts.values()), set(backend.verdicts.values())


@functools.cache
def with_liger():
    """The kernels where Liger-Kernel is installed, and its modules.

    It is kept off the path, because transformers and TRL would import it into every process.
    """
    before = set(sys.modules)
    with mock.patch.object(sys, "path", [*sys.path, str(Path(sys.prefix) / "peers" / "liger")]):
        kernels = triton.all_kernels(with_liger=True)
    assert kernels["rms_norm"].library, "Liger-Kernel is not installed"
    return kernels, {
        name: sys.modules.pop(name) for name in set(sys.modules) - before if name.startswith("liger")
    }
