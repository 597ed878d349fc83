"""Each operator's schema, fake kernel and autograd agree with what it does."""

import pytest
import torch

from hmc_kernels import (
    Activation,
    Layout,
    Mixing,
    Routing,
    moe_ffn,
    mxfp8_grouped_matmul,
    mxfp8_linear,
    mxfp8_quantize,
)
from hmc_kernels._ops import (
    attention,
    head_loss,
    indexer_kl,
    linear,
    mhc,
    mla,
    packed_linear,
    pair_rotary,
    rms_norm,
    rotary,
    route,
)
from hmc_kernels._ops import moe_ffn as moe
from hmc_kernels._options import Norm, Scoring
from tests.kernels.test_moe_ffn import draw
from tests.packed_oracle import draw_packed
from tests.parity import with_gradients


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def moe_operands():
    # The second result lies in an order of the backend's own, so every slot is used.
    stacks = (leaf(3, 8, 12).detach().mT.requires_grad_(), leaf(3, 8, 6), leaf(3, 12), None)
    factors = (leaf(3, 2, 8), leaf(12, 2, 3).detach().permute(2, 1, 0).requires_grad_(), None, None)
    return leaf(5, 8), torch.randint(3, (5, 2)), leaf(5, 2), *stacks, *factors


def mhc_operands():
    mixes = (leaf(5, 2), leaf(5, 2), leaf(5, 2, 2))
    return leaf(5, 2, 8), leaf(5, 8), *mixes, leaf(8, 16), leaf(3), leaf(8), leaf(8)


def parts(kind, *shape):
    packed = draw_packed(kind, *shape)
    return packed.codes, packed.scales.view(torch.uint8)


def main():
    return torch.randn(2, 6, 2, 4), torch.randn(2, 3, 4), torch.zeros(2, 6, 2), 0.5, 1


HALVED = Layout(ratio=2, first=torch.zeros(2, 6, dtype=torch.int64))
CALLS = {
    route: lambda b: (leaf(5, 8), torch.randn(8), None, None, None, None, torch.float32, b, Routing(top_k=2)),
    moe: lambda b: (*moe_operands(), None, None, [0] * 6, [0.5, 0.0], False, True, b, Activation()),
    packed_linear: lambda b: (leaf(2, 3, 64), *parts("fp4", 5, 64), [1, 32, 0], leaf(5), b),
    linear: lambda b: (leaf(2, 3, 8), leaf(5, 8), leaf(5), b),
    head_loss: lambda b: (leaf(3, 8), leaf(5, 8), leaf(5), torch.tensor([4, -100, 0]), True, b, Scoring()),
    rms_norm: lambda b: (leaf(2, 3, 8), leaf(8), b, Norm(epsilon=1e-6)),
    rotary: lambda b: (leaf(2, 4, 3, 8), leaf(2, 2, 3, 8), *torch.randn(2, 1, 3, 8), False, b),
    attention: lambda b: (leaf(2, 4, 6, 8), leaf(2, 2, 6, 8), leaf(2, 2, 6, 4), None, True, 0.3, b),
    pair_rotary: lambda b: (leaf(2, 3, 4, 8), *torch.randn(2, 1, 3, 4), False, 1e-6, b),
    mhc: lambda b: (*mhc_operands(), b, Mixing()),
    mla: lambda b: (
        leaf(2, 6, 3, 8),
        leaf(2, 6, 8),
        leaf(2, 3, 8),
        leaf(3),
        None,
        None,
        None,
        2,
        0,
        0.3,
        b,
        HALVED,
    ),
    indexer_kl: lambda b: (leaf(2, 6, 3, 8), leaf(2, 3, 8), leaf(2, 6, 3), *[None] * 4, *main(), b, HALVED),
}


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("module", CALLS, ids=lambda module: module.__name__.rpartition(".")[2])
def test_opcheck(module, name):
    results = torch.library.opcheck(module._forward.op, module._forward.flatten(*CALLS[module](name)))
    assert set(results.values()) == {"SUCCESS"}


def test_mxfp8_operators_compile():
    """`opcheck` cannot compare 8-bit floats, so the fake kernels are tried by tracing."""

    def run(x, indices, weights, gate_up, down):
        y = moe_ffn(mxfp8_linear(x, gate_up[0, :72]), indices, weights, gate_up, down, mxfp8=True)
        ends = torch.tensor([5, 37])
        grouped = mxfp8_quantize(y, columnwise=True, group_list=ends)
        outer = mxfp8_grouped_matmul(grouped, grouped, "TN", group_list=ends, group_type=2)
        return y + outer.mean() + grouped.dequantize()

    inputs, compiled = draw(), torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(run, inputs))


def test_the_profiler_sees_an_inference_call():
    with torch.profiler.profile() as profile:
        moe_ffn(**draw())
    assert "hmc::moe_ffn" in {event.name for event in profile.events()}


def test_meta_tensors_give_shapes():
    y = moe_ffn(**{name: t.to("meta") for name, t in draw().items()})
    assert y.is_meta and y.shape == (37, 72)


def test_a_second_derivative_is_an_error_and_not_zero():
    inputs = draw()
    x = inputs["x"].requires_grad_()
    (grad,) = torch.autograd.grad(moe_ffn(**inputs).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="moe_ffn_backward"):
        grad.sum().backward()
