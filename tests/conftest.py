import collections
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from hmc_kernels import _fallback
from hmc_kernels._backends.cpu import library
from hmc_kernels._compat import cpu_capabilities
from hmc_kernels._core import binding, dispatch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it at import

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
    for cached in (library.active, dispatch.choose, _fallback.warn_once):
        cached.cache_clear()
    binding._bound.clear()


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
    found = {name: value for name, value in cpu_capabilities().items() if "amx" not in name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found, raising=False)


def _use_build(name, monkeypatch):
    loaded = library.load(name)
    if loaded.unsupported_reason and "processor lacks" in loaded.unsupported_reason:
        pytest.skip(loaded.unsupported_reason)
    monkeypatch.setenv(library.CAP_VARIABLE, name)
    forget_choices()
    assert library.active().name == name, loaded.unsupported_reason
    return "cpu"


@pytest.fixture(params=library.BUILDS)
def cpu_build(request, monkeypatch):
    """Runs the test on each C++ build that this processor can run."""
    return _use_build(request.param, monkeypatch)


def pytest_configure(config):
    config.addinivalue_line("markers", "accelerators: `backend` also takes Triton and the Ascend emulations")


def pytest_generate_tests(metafunc):
    own = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in own):
        on_devices = metafunc.definition.get_closest_marker("accelerators")
        devices = ["triton", "ascend_A2", "ascend_A5"] if on_devices else []  # A3 has the kernels of A2
        metafunc.parametrize("backend", ["reference", *library.BUILDS, *devices], indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """The `backend` argument for the reference, each C++ build, and the backends for accelerators."""
    if request.param == "triton":
        from tests.gpu.backend import triton_backend

        with triton_backend(monkeypatch):
            yield "triton"
    elif request.param.startswith("ascend"):
        from tests.ascend.backend import ascend_backend

        with ascend_backend(monkeypatch, request.param.removeprefix("ascend_"), checks_itself=False):
            yield "ascend"
    else:
        yield "reference" if request.param == "reference" else _use_build(request.param, monkeypatch)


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
def no_plot(monkeypatch):
    from tests.finetuning import plot, skip_plot

    monkeypatch.setattr(plot, "draw", skip_plot)


@pytest.fixture
def launches(monkeypatch):
    """Counts the calls of each C++ kernel, so that a test can tell parity from a quiet fallback."""
    counts, launch = collections.Counter(), library.launch

    def counting(kernel, args):
        counts[kernel.removeprefix("hmc_").removesuffix("_forward")] += 1
        launch(kernel, args)

    monkeypatch.setattr(library, "launch", counting)
    return counts
