"""A launch that is repeated gives what the whole call would."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._ops.linear import linear

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def counted(function):
    def body(*args):
        run.calls += 1
        return function(*args)

    run = repeatable(body)
    run.calls = 0
    return run


def product(x, weight):
    return linear(x, weight, None, backend="cpu")


def assert_right(run, x, weight, factor=1):
    torch.testing.assert_close(
        run(x, weight).float(), factor * x.float() @ weight.float().T, atol=0.1, rtol=0.01
    )


def test_only_the_first_of_like_calls_runs_the_python(launches):
    run = counted(product)
    for _ in range(3):
        assert_right(run, torch.randn(2, 40), torch.randn(24, 40))
    assert (run.calls, launches["linear"]) == (1, 3)
    assert_right(run, torch.randn(3, 40), torch.randn(24, 40))
    assert_right(run, torch.randn(2, 40), torch.randn(40, 24).T)
    assert_right(run, torch.randn(2, 40), torch.randn(24, 40).bfloat16())
    assert run.calls == 4


@pytest.mark.parametrize(
    ("function", "factor"),
    [
        pytest.param(lambda x, weight: product(2 * x, weight), 2, id="before"),
        pytest.param(lambda x, weight: 2 * product(x, weight), 2, id="after"),
        pytest.param(lambda x, weight: product(x, weight) + product(x, weight), 2, id="two launches"),
        pytest.param(lambda x, weight: x @ weight.T, 1, id="no launch"),
    ],
)
def test_a_call_that_is_more_than_a_launch_always_runs(function, factor):
    run = counted(function)
    for _ in range(2):
        assert_right(run, torch.randn(2, 40), torch.randn(24, 40), factor)
    assert run.calls == 2


def test_operands_that_were_copied_or_were_one_tensor():
    run, x = counted(product), torch.randn(8, 8)
    assert_right(run, x, x)
    assert_right(run, torch.randn(8, 8), torch.randn(8, 8))
    for _ in range(2):
        assert_right(run, torch.randn(2, 16)[:, ::2], x)


def test_gradients_profilers_and_freed_storage_take_the_whole_call():
    run, x, weight = counted(product), torch.randn(2, 40), torch.randn(24, 40, requires_grad=True)
    run(x, weight)
    with torch.enable_grad():
        assert run(x, weight).grad_fn is not None
    with torch.profiler.profile() as profile:
        run(x, weight)
    assert "hmc::linear" in {event.name for event in profile.events()}
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no storage"):
        run(x, weight)


def test_no_tensor_is_kept():
    run, weight = counted(product), torch.randn(24, 40)
    run(torch.randn(2, 40), weight)
    watched = weakref.ref(weight)
    del weight
    gc.collect()
    assert watched() is None


def test_threads_do_not_share_arguments():
    run, weight = counted(product), torch.randn(512, 256)
    inputs = [torch.randn(1, 256) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: run(x, weight)), inputs))
    assert all(torch.equal(got, product(x, weight)) for got, x in zip(results, inputs, strict=True))


def test_absent_outputs_stay_absent_and_bad_settings_reach_the_function():
    run, weight = counted(lambda x, weight, *_: (None, product(x, weight))), torch.randn(24, 40)
    for x in torch.randn(2, 2, 40):
        absent, y = run(x, weight)
        assert absent is None
        assert torch.equal(y, product(x, weight))
    assert run.calls == 1
    run(x, weight, ["a list has no hash"])
    assert run.calls == 2
