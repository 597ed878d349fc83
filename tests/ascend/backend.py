"""Runs tests whose tensors are on the CPU, or on the meta device, through the `ascend` backend."""

import contextlib

from hmc_kernels._backends import ascend
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._backends.device import self_check
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core import dispatch
from hmc_kernels._core.kernel import KERNELS
from tests.ascend.contract import stand_in


def install(monkeypatch, torch_npu, bindings=None):
    backend = DeviceBackend("ascend", lambda: ascend.toolkit(Npu(torch_npu, bindings), ("cpu", "meta")))
    monkeypatch.setitem(dispatch.BACKENDS, "ascend", backend)
    monkeypatch.setattr(dispatch, "served_by", lambda like: "ascend")
    dispatch.choose.cache_clear()
    return backend


@contextlib.contextmanager
def ascend_backend(monkeypatch, chip, checks_itself=True, bindings=None):
    """A fresh backend. A kernel that fails would fall back and pass the test, so that is an error here."""
    backend = install(monkeypatch, stand_in(chip), bindings)
    if not checks_itself:
        monkeypatch.setattr(self_check, "fault_of", lambda *args: None)
    yield backend
    faults = {name: fault for (name, _), fault in backend.verdicts.items() if fault and name in KERNELS}
    assert not faults, faults  # those of hyper_multicore show in its `outcomes`
