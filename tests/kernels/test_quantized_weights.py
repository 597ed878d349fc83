"""Linear layers and experts on frozen, quantized weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hmc_kernels._ops.linear import QuantizedLinear
from tests.gpu.interpreter import NO_FALLBACK, interpret_only_if
from tests.kernels.test_lora import fused
from tests.kernels.test_moe_ffn import ACTIVATIONS, draw, plain
from tests.parity import assert_matches, assert_same_on_any_threads
from tests.quantized_oracle import KINDS, draw_quantized, values_of

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def quantized_linear(x, weight, bias, backend="auto"):
    return QuantizedLinear(x=x, weight=weight, bias=bias).apply(backend).y


def check_linear(weight, rows, dtype, backend):
    (outputs, inputs), values = weight.shape, values_of(weight)
    tensors = {"x": torch.randn(rows, inputs).to(dtype), "bias": torch.randn(outputs).to(dtype)}
    run = partial(quantized_linear, weight=weight, backend=backend)
    assert_matches(run, lambda x, bias: x @ values.T + bias, tensors, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_linear(backend, dtype, kind):
    interpret_only_if(backend, dtype == torch.float32 or (dtype, kind) == (torch.bfloat16, "fp4"))
    ragged = 0 if kind == "fp4" else 5
    for rows, outputs, inputs in (
        (0, 3, 32),
        (1, 1, 32),
        (1, 270, 608),
        (3, 131, 160),
        (4, 33, 64),
        (23, 270, 608),
    ):
        check_linear(draw_quantized(kind, outputs, inputs - ragged * (outputs > 40)), rows, dtype, backend)


@pytest.mark.parametrize("kind", ["mxfp8", "fp8", "fp4"])
def test_sums_too_long_for_the_cache(cpu_build, kind):
    check_linear(draw_quantized(kind, 40, 2400), 280, torch.bfloat16, cpu_build)
    check_linear(draw_quantized(kind, 2400, 64), 280, torch.bfloat16, cpu_build)


@dtypes
@pytest.mark.parametrize("kind", ["mxfp8", "e5m2", "fp4"])
def test_streaming_reads_every_code_exactly(backend, dtype, kind):
    weight = draw_quantized(kind, 256, 64)
    codes = weight.qdata.view(torch.uint8).zero_()
    codes[:, 19] = torch.arange(256)
    for column in (38, 39) if kind == "fp4" else (19,):
        x = torch.eye(64, dtype=dtype)[[column]]
        want = values_of(weight)[:, column].to(dtype)
        got = quantized_linear(x, weight, None, backend=backend)[0]
        if backend == "ascend":  # the second term of x is 0, which makes NaN of an infinite weight
            got = torch.where(got.isnan() & want.isinf(), want, got)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@dtypes
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mxfp8", "swiglu"),
        ("fp8", "swiglu"),
        ("fp4", "gpt_oss"),
        ("columnwise", "relu2"),
        ("transposed", "swiglu"),
    ],
)
def test_experts(backend, dtype, tokens, kind, name):
    interpret_only_if(
        backend, (dtype, tokens) == ((torch.bfloat16, 1) if kind == "fp8" else (torch.float32, 40))
    )
    activation, formula = ACTIVATIONS[name]
    inputs = draw(tokens, 288, 160, 3, dtype=dtype, gated=name != "relu2", bias=True)
    shapes = {stack: inputs.pop(stack).shape for stack in ("gate_up", "down")}
    if kind == "transposed":
        stacks = {stack: draw_quantized("columnwise", e, k, n).mT for stack, (e, n, k) in shapes.items()}
    else:
        stacks = {stack: draw_quantized(kind, *shape) for stack, shape in shapes.items()}
    inputs["x"] /= 8  # below the activation's limit, at which the gradient jumps
    inputs["gate_up_bias"] /= 8
    run = partial(fused, **stacks, activation=activation, mxfp8=False, backend=backend)
    oracle = partial(
        plain, **{stack: values_of(quantized) for stack, quantized in stacks.items()}, formula=formula
    )
    if name == "relu2" and dtype == torch.bfloat16:
        inputs["gate_up_bias"] += 1
    assert_matches(run, oracle, inputs, dtype)


def test_one_stack_may_train_beside_a_quantized_one(backend):
    inputs, down = draw(20, 64, 32, bias=True), draw_quantized("mxfp8", 5, 64, 32)
    del inputs["down"]
    run = partial(fused, down=down, activation=ACTIVATIONS["swiglu"][0], mxfp8=False, backend=backend)
    assert_matches(run, partial(plain, down=values_of(down)), inputs, torch.float32)


@pytest.mark.parametrize("rows", [2, 70])
def test_results_do_not_depend_on_the_thread_count(cpu_build, rows):
    run = partial(quantized_linear, weight=draw_quantized("fp8", 700, 520), bias=None)
    assert_same_on_any_threads(run, {"x": torch.randn(rows, 520).bfloat16()})


def test_operands_that_do_not_fit_are_refused():
    weight = draw_quantized("mxfp8", 8, 64)
    with pytest.raises(ValueError, match=r"input of shape \[2, 32\] does not fit"):
        quantized_linear(torch.ones(2, 32), weight, None)
    with pytest.raises(ValueError, match=r"scale of weight has shape \[4, 2\], but must be \[8, 2\]"):
        quantized_linear(torch.ones(2, 64), replace(weight, scale=weight.scale[:4]), None)
    with pytest.raises(TypeError, match=r"the input has dtype torch\.float8_e4m3fn"):
        quantized_linear(weight.qdata, weight, None)


def test_a_format_is_what_the_weight_says_and_never_guessed():
    weight = draw_quantized("mxfp8", 8, 64)
    with pytest.raises(ValueError, match="unknown format 'int3'"):
        quantized_linear(torch.ones(2, 64), replace(weight, format="int3"), None)
    with pytest.raises(TypeError, match=r"has dtype torch\.float8_e4m3fn"):
        quantized_linear(torch.ones(2, 64), replace(weight, format="e5m2_e8m0"), None)
