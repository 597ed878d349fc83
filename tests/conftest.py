import collections
import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from hmc_kernels import _backends
from hmc_kernels._cpu import library, repeats

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Each full collection would otherwise walk all that torch and transformers have imported."""
    gc.freeze()
    gc.set_threshold(20_000)


def forget_choices():
    for cached in (library.active, _backends.choose, _backends.warn_once):
        cached.cache_clear()
    repeats.known.clear()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    forget_choices()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    """With AMX, "auto" leaves many products to torch, and the tests of our kernels would not reach them."""
    found = {name: value for name, value in torch.cpu.get_capabilities().items() if "amx" not in name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)


def _use_build(name, monkeypatch):
    loaded = library.load(name)
    if loaded.problem and "processor lacks" in loaded.problem:
        pytest.skip(loaded.problem)
    monkeypatch.setenv(library.CAP_VARIABLE, name)
    forget_choices()
    assert library.active().name == name, loaded.problem
    return "cpu"


@pytest.fixture(params=library.BUILDS)
def cpu_build(request, monkeypatch):
    """Runs the test on each C++ build that this processor can run."""
    return _use_build(request.param, monkeypatch)


@pytest.fixture(params=["reference", *library.BUILDS])
def backend(request, monkeypatch):
    """The `backend` argument for the reference, and for each C++ build."""
    return "reference" if request.param == "reference" else _use_build(request.param, monkeypatch)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """A Trainer leaves its settings in accelerate's shared state and in the environment."""
    from accelerate.state import AcceleratorState

    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def launches(monkeypatch):
    """Counts the calls of each C++ kernel, so that a test can tell parity from a quiet fallback."""
    counts, launch = collections.Counter(), library.launch

    def counting(kernel, args):
        counts[kernel.removeprefix("hmc_").removesuffix("_forward")] += 1
        launch(kernel, args)

    for name, module in list(sys.modules.items()):
        if name.startswith("hmc_kernels._cpu.") and vars(module).get("launch") is launch:
            monkeypatch.setattr(module, "launch", counting)
    return counts
