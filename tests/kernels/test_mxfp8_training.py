"""Linear layers and experts whose three products are in MXFP8."""

from functools import partial

import pytest
import torch

from hmc_kernels import moe_ffn, mxfp8_linear
from tests.gpu.interpreter import NO_FALLBACK, interpret_only_if
from tests.kernels.test_moe_ffn import ACTIVATIONS, draw, plain, transpose_stacks
from tests.parity import assert_matches, assert_same_on_any_threads, relative_error, with_gradients
from tests.quantized_oracle import rounded

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return rounded(grad) @ rounded(weight, 0), rounded(grad, 0).T @ rounded(x, 0)


def linear_oracle(x, weight, bias):
    return (Product.apply(x.reshape(-1, x.shape[-1]), weight) + bias).reshape(*x.shape[:-1], len(weight))


@pytest.mark.parametrize(
    ("leading", "inputs", "outputs"),
    [((), 1, 1), ((0,), 32, 8), ((3,), 70, 33), ((2, 151), 130, 290), ((290,), 2100, 40)],
)
def test_linear(backend, dtype, leading, inputs, outputs):
    interpret_only_if(backend, (dtype == torch.float32 and inputs < 2100) or inputs == 70)
    shapes = {"x": (*leading, inputs), "weight": (outputs, inputs), "bias": (outputs,)}
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    got = assert_matches(partial(mxfp8_linear, backend=backend), linear_oracle, tensors, dtype)
    assert {result.dtype for result in got.values()} == {dtype}


def kept_by(function, *weights):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        function()
    return [(t.dtype, t.numel()) for t in kept if not any(t is weight for weight in weights)]


def test_linear_keeps_its_input_in_8_bits_and_only_for_the_weights_gradient():
    x, weight = torch.randn(64, 96, requires_grad=True), torch.randn(8, 96, requires_grad=True)
    assert kept_by(lambda: mxfp8_linear(x, weight), weight) == [
        (torch.float8_e4m3fn, 64 * 96),
        (torch.uint8, 2 * 96),
    ]
    assert kept_by(lambda: mxfp8_linear(x, weight), weight.requires_grad_(False)) == []


def test_linear_under_autocast_can_be_changed_in_place():
    x, weight = torch.randn(2, 5, 64, requires_grad=True), torch.randn(8, 64, requires_grad=True)
    with torch.autocast("cpu"):
        y = mxfp8_linear(x, weight).relu_()
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


class Expert(torch.autograd.Function):
    """One expert's weighted rows. Backward starts from the projected rows as they were kept, in 8 bits."""

    @staticmethod
    def forward(ctx, x, weight, gate_up, down, gate_up_bias, down_bias, formula):
        projected = rounded(x) @ rounded(gate_up).T + gate_up_bias
        ctx.save_for_backward(x, weight, gate_up, down, down_bias, rounded(projected))
        ctx.formula = formula
        return weight * (rounded(formula(projected)) @ rounded(down).T + down_bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight, gate_up, down, down_bias, projected = ctx.saved_tensors
        unweighted = rounded(grad) @ rounded(down, 0)
        activated, to_projected = torch.func.vjp(ctx.formula, projected)
        (grad_projected,) = to_projected(weight * unweighted)
        return (
            rounded(grad_projected) @ rounded(gate_up, 0),
            (unweighted * activated).sum(1, keepdim=True) + (grad * down_bias).sum(1, keepdim=True),
            rounded(grad_projected, 0).T @ rounded(x, 0),
            rounded(grad, 0).T @ rounded(weight * activated, 0),
            grad_projected.sum(0),
            (weight * grad).sum(0),
            None,
        )


def experts_oracle(x, indices, weights, gate_up, down, gate_up_bias, down_bias, formula):
    y = 0 * x
    for e in range(len(gate_up)):
        token, slot = torch.where(indices == e)
        stacks = (gate_up[e], down[e], gate_up_bias[e], down_bias[e])
        y = y.index_add(0, token, Expert.apply(x[token], weights[token, slot, None], *stacks, formula))
    return y


@pytest.mark.parametrize(
    ("name", "transposed", "sizes"),
    [
        ("swiglu", False, (2, 72, 40, 5, 2)),
        ("swiglu", False, (400, 530, 70, 2, 2)),
        ("swiglu", True, (90, 130, 300, 3, 2)),
        ("gpt_oss", True, (61, 72, 40, 5, 2)),
        ("relu2", False, (61, 64, 96, 5, 2)),
    ],
)
def test_experts(backend, dtype, name, transposed, sizes):
    interpret_only_if(backend, dtype == torch.float32 and sizes[0] == 61)
    activation, formula = ACTIVATIONS[name]
    inputs = draw(*sizes, dtype=dtype, gated=name != "relu2", bias=True)
    inputs["indices"][0, 0] = sizes[3]  # an unused slot
    inputs = transpose_stacks(inputs) if transposed else inputs
    got = with_gradients(partial(moe_ffn, activation=activation, mxfp8=True, backend=backend), inputs)
    want = with_gradients(partial(experts_oracle, formula=formula), inputs, widen=True)
    # A value that rounding moves across a tie changes by a whole step. In float32 that is rare, and the limit
    # is far below the 2.7% of one operand left unrounded. The 16-bit dtypes move many.
    limit = {torch.float32: 2e-3, torch.float16: 0.04, torch.bfloat16: 0.06}[dtype]
    for key in want:
        assert relative_error(got[key], want[key]) < limit, key


def test_experts_stay_near_high_precision_and_keep_8_bits(backend):
    inputs = draw(256, 128, 64, dtype=torch.bfloat16)
    run = partial(moe_ffn, mxfp8=True, backend=backend)
    got, want = with_gradients(run, inputs), with_gradients(plain, inputs, widen=True)
    assert all(0.03 < relative_error(got[key], want[key]) < 0.09 for key in want)
    inputs["x"].requires_grad_()
    assert kept_by(lambda: run(**inputs), *inputs.values()) == [
        (torch.float8_e4m3fn, 512 * 128),
        (torch.uint8, 512 * 4),
        *([(torch.int32, 5), *[(torch.int32, 512)] * 3, (torch.float32, 512)] if backend == "triton" else []),
    ]


def test_no_tokens_and_a_nan(backend):
    run = partial(moe_ffn, mxfp8=True, backend=backend)
    assert not any(result.any() for result in with_gradients(run, draw(0)).values())
    inputs = draw(9)
    inputs["x"][4, 70] = torch.nan
    assert run(**inputs).isnan().any(1).tolist() == [token == 4 for token in range(9)]


def test_results_do_not_depend_on_the_thread_count(cpu_build):
    assert_same_on_any_threads(partial(moe_ffn, mxfp8=True), draw(150, 200, 136, 3, dtype=torch.bfloat16))
