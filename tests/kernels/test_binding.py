"""A bound launch gives what the whole call would."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from hmc_kernels._core.binding import apply_and_bind, launch_bound
from hmc_kernels._ops.linear import Linear


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Product(nn.Module):
    """`before` makes the operand from the input. `calls` counts those that were not bound."""

    def __init__(self, weight, before=lambda x: x):
        super().__init__()
        self.weight, self.before, self.calls = nn.Parameter(weight), before, 0

    def forward(self, x):
        if out := launch_bound(Linear, self, None, x, self.weight):
            return out.y
        self.calls += 1
        call = Linear(x=self.before(x), weight=self.weight)
        return apply_and_bind(call, "cpu", self, None, x, self.weight).y

    def assert_right(self, x):
        want = self.before(x).double() @ self.weight.double().T
        torch.testing.assert_close(self(x), want.float(), atol=1e-4, rtol=1e-5)


def test_only_the_first_of_like_calls_is_described(launches):
    product = Product(torch.randn(24, 40))
    for _ in range(3):
        product.assert_right(torch.randn(2, 40))
        product.weight.normal_()
    assert (product.calls, launches["linear"]) == (1, 3)
    product.assert_right(torch.randn(3, 40))
    product.assert_right(torch.randn(2, 80)[:, :40])
    assert product.calls == 3


@pytest.mark.parametrize(
    ("weight", "before", "x"),
    [
        pytest.param(torch.ones(24, 40), lambda x: 2 * x, torch.ones(2, 40), id="computed_input"),
        pytest.param(torch.ones(24, 40), lambda x: x, torch.ones(2, 80)[:, ::2], id="copied_input"),
        pytest.param(torch.ones(24, 80)[:, ::2], lambda x: x, torch.ones(2, 40), id="copied_weight"),
    ],
)
def test_a_call_that_is_more_than_a_launch_is_never_bound(weight, before, x):
    product = Product(weight, before)
    for _ in range(3):
        weight.normal_()
        product.assert_right(x.normal_())
    assert product.calls == 3


def test_an_input_that_is_the_weight():
    product = Product(torch.randn(8, 8))
    product.assert_right(product.weight.data)
    product.assert_right(torch.randn(8, 8))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(
            lambda product: setattr(product, "weight", nn.Parameter(torch.randn(8, 8))), id="replaced"
        ),
        pytest.param(lambda product: setattr(product.weight, "data", torch.randn(8, 8)), id="moved"),
        pytest.param(lambda product: setattr(product.weight, "data", product.weight.bfloat16()), id="cast"),
        pytest.param(lambda product: product.weight.t_(), id="transposed"),
        pytest.param(lambda product: product.weight.share_memory_().normal_(), id="shared"),
    ],
)
def test_the_guard_notices_a_weight_that_has_changed(change):
    product = Product(torch.randn(8, 8))
    product(torch.randn(2, 8))
    old = product.weight.data
    change(product)
    for _ in range(2):
        product.assert_right(torch.randn(2, 8))
    assert product.calls == 2, old


def test_gradients_profilers_and_freed_storage_take_the_whole_call():
    product, x = Product(torch.randn(24, 40, requires_grad=True)), torch.randn(2, 40)
    product(x)
    with torch.enable_grad():
        assert product(x).grad_fn is not None
    with torch.profiler.profile() as profile:
        product(x)
    assert "hmc::linear" in {event.name for event in profile.events()}
    for freed, argument in ((x, x), (product.weight, x.clone())):
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="has no storage"):
            product(argument)


def test_no_tensor_is_kept():
    product, x = Product(torch.randn(24, 40)), torch.randn(2, 40)
    watched = [weakref.ref(tensor) for tensor in (x, product, product.weight, product(x))]
    del x, product
    gc.collect()
    assert [reference() for reference in watched] == [None] * 4


def test_threads_do_not_share_arguments():
    product, inputs = Product(torch.randn(512, 256)), [torch.randn(1, 256) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(product.forward), inputs))
    for got, x in zip(results, inputs, strict=True):
        assert torch.equal(got, Linear(x=x, weight=product.weight).apply("cpu").y)
