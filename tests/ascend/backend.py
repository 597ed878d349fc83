"""Runs tests whose tensors are on the CPU, or on the meta device, through the `ascend` backend."""

import contextlib

from hmc_kernels import _ascend, _backends
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._device import self_check
from hmc_kernels._device.backend import DeviceBackend
from tests.ascend.contract import stand_in


def install(monkeypatch, torch_npu):
    backend = DeviceBackend("ascend", lambda: _ascend.toolkit(Npu(torch_npu), ("cpu", "meta")))
    monkeypatch.setitem(_backends.BACKENDS, "ascend", backend)
    _backends.choose.cache_clear()
    return backend


@contextlib.contextmanager
def ascend_backend(monkeypatch, chip, checks_itself=True):
    """A fresh backend. A kernel that fails would fall back and pass the test, so that is an error here."""
    backend = install(monkeypatch, stand_in(chip))
    if not checks_itself:
        monkeypatch.setattr(self_check, "fault_of", lambda *args: None)
    yield backend
    assert not any(backend.verdicts.values()), {key[0]: why for key, why in backend.verdicts.items() if why}
