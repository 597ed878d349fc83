"""Integer and NVFP4 weights, products with 8-bit activations, and the search for scales."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels._core.compare import INT8_TOLERANCE
from hmc_kernels._core.quantized import MXFP4, NVFP4
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._ops.linear import BatchedLinear, QuantizedLinear
from hmc_kernels._ops.quantize import dequantize
from hmc_kernels._ops.scale_search import global_scale_for, quantize_with_search
from hmc_kernels._options import Scoring
from tests.kernels.test_lora import SCALES, added, fused, with_factors
from tests.kernels.test_moe_ffn import draw, swiglu
from tests.parity import (
    assert_matches,
    assert_near,
    assert_same_on_any_threads,
    relative_error,
    with_gradients,
)
from tests.quantized_oracle import E2M1, INTEGER_KINDS, draw_quantized, in_int8, values_of

int8 = pytest.mark.parametrize("int8", [False, True], ids=["floats", "int8"])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def linear(x, weight, bias=None, backend="auto", int8=False):
    return QuantizedLinear(x=x, weight=weight, bias=bias, int8_activations=int8).apply(backend).y


def check_linear(weight, rows, dtype, backend, int8):
    (outputs, inputs), values = weight.shape, values_of(weight)
    tensors = {"x": torch.randn(rows, inputs).to(dtype), "bias": torch.randn(outputs).to(dtype)}
    run = partial(linear, weight=weight, backend=backend, int8=int8)
    assert_matches(run, lambda x, bias: (in_int8(x) if int8 else x) @ values.T + bias, tensors, dtype)


@pytest.mark.accelerators
@int8
@pytest.mark.parametrize("kind", [*INTEGER_KINDS, "fp4"])
def test_linear(backend, kind, int8):
    sizes = (0, 3, 32), (1, 1, 32), (1, 70, 1126), (2, 9, 768), (3, 131, 154), (4, 33, 64), (23, 140, 1126)
    for (rows, outputs, inputs), dtype in zip(
        sizes, (torch.float32, torch.bfloat16, torch.float32) * 3, strict=False
    ):
        weight = draw_quantized(kind, outputs, inputs - (kind == "fp4") * (inputs % 32))
        check_linear(weight, rows, dtype, backend, int8)


@given(
    st.sampled_from(list(INTEGER_KINDS)),
    st.integers(1, 14),
    st.integers(1, 90),
    st.integers(1, 700),
    st.booleans(),
)
def test_any_size(cpu_build, kind, rows, outputs, pairs, int8):
    torch.manual_seed(pairs)
    check_linear(draw_quantized(kind, outputs + 8, 2 * pairs + 8), rows, torch.float32, cpu_build, int8)


@int8
@pytest.mark.parametrize("kind", ["int4_zero_128", "int8_zero_48", "nvfp4"])
def test_sums_too_long_for_the_cache(cpu_build, kind, int8):
    check_linear(draw_quantized(kind, 40, 2400), 280, torch.float32, cpu_build, int8)
    check_linear(draw_quantized(kind, 2400, 64), 280, torch.float16, cpu_build, int8)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("kind", "byte"), [("int4", 255), ("int8", 255), ("int8", 0), ("fp4", 0x77)])
def test_the_largest_products_do_not_saturate(cpu_build, kind, byte, rows):
    weight = draw_quantized(kind, 16, 512)
    weight.qdata.view(torch.uint8).fill_(byte)
    for x in (torch.ones(rows, 512), -torch.ones(rows, 512)):
        assert_near(linear(x, weight, int8=True), x.double() @ values_of(weight).T, 1e-5)


@pytest.mark.accelerators
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_hides_no_nan_and_makes_none_of_zeros(backend, rows, value):
    x = torch.zeros(rows, 96)
    x[0, 40] = value
    y = linear(x, draw_quantized("int4_zero", 20, 96), backend=backend, int8=True)
    assert not y[0].isfinite().any() and not y[1:].any()


@pytest.mark.accelerators
@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_dequantizing_rounds_once(backend, kind):
    weight = draw_quantized(kind, 2, 37, 2150)
    want = values_of(weight).float()
    # NVFP4's two scales are first multiplied in float32.
    got = dequantize(weight.mT, torch.float32, backend=backend).mT
    torch.testing.assert_close(got, want, rtol=3e-7 * kind.startswith("nvfp4"), atol=0)


def experts_on(kind, tokens, dtype):
    inputs = with_factors(draw(tokens, 288, 160, 3, dtype=dtype, bias=True), dtype=dtype)
    return inputs, {stack: draw_quantized(kind, *inputs.pop(stack).shape) for stack in SCALES}


@pytest.mark.accelerators
@dtypes
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("kind", ["int4_zero", "int8_zero_48", "nvfp4_modelopt"])
def test_experts_with_lora(backend, dtype, tokens, kind):
    inputs, stacks = experts_on(kind, tokens, dtype)
    oracle = partial(added, **{name: values_of(stack) for name, stack in stacks.items()})
    assert_matches(partial(fused, backend, **stacks), oracle, inputs, dtype)


def experts_in_int8(x, indices, weights, block=32, **rest):
    def project(name, expert, rows):
        lora = SCALES[name] * rows @ rest[f"{name}_lora_a"][expert].T @ rest[f"{name}_lora_b"][expert]
        return in_int8(rows, block) @ rest[name][expert].T + rest[f"{name}_bias"][expert] + lora

    y = 0 * x
    for expert in range(3):
        token, slot = torch.where(indices == expert)
        out = project("down", expert, swiglu(project("gate_up", expert, x[token])))
        y = y.index_add(0, token, out * weights[token, slot, None])
    return y


@pytest.mark.accelerators
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("kind", ["int4_zero", "int8", "nvfp4"])
def test_experts_on_8_bit_activations(backend, tokens, kind):
    inputs, stacks = experts_on(kind, tokens, torch.float32)
    values = {name: values_of(stack) for name, stack in stacks.items()}
    got = with_gradients(partial(fused, backend, **stacks, int8_activations=True), inputs)
    want = with_gradients(partial(experts_in_int8, **values), inputs, widen=True)
    # Leaving out either rounding gives 4e-3. Backward reads the activations as they were before theirs.
    assert relative_error(got.pop("output 0"), want["output 0"]) < 3e-4
    for name, gradient in got.items():
        assert relative_error(gradient, want[name]) < (INT8_TOLERANCE if "weights" in name else 3e-4), name


def test_8_bit_floats_keep_their_activations(backend):
    weight, x = draw_quantized("mxfp8", 8, 64), torch.randn(3, 64)
    assert torch.equal(linear(x, weight, backend=backend, int8=True), linear(x, weight, backend=backend))


@pytest.mark.parametrize("rows", [2, 70])
def test_results_do_not_depend_on_the_thread_count(cpu_build, rows):
    run = partial(linear, weight=draw_quantized("int4_zero", 700, 520), int8=True)
    assert_same_on_any_threads(run, {"x": torch.randn(rows, 520).bfloat16()})


@pytest.mark.accelerators
@pytest.mark.parametrize("rows", [1, 5])
def test_a_matrix_for_each_group_of_rows(backend, rows):
    x, stack = (
        torch.randn(rows, 3, 96).transpose(0, 1),
        draw_quantized("int4_zero", 120, 96).by_head(3, slice(None)),
    )
    assert_near(BatchedLinear(x=x, weight=stack).apply(backend).y, x.double() @ values_of(stack).mT, 2e-5)


@pytest.mark.accelerators
@int8
def test_the_fused_loss_reads_a_packed_head(backend, int8, monkeypatch):
    monkeypatch.setattr("hmc_kernels._ops.head_loss.BLOCK_LOGITS", 1)
    weight, labels = (
        draw_quantized("int8", 300, 64),
        torch.randint(300, (140,)).index_fill(0, torch.tensor(3), -100),
    )

    def oracle(x, bias):
        logits = (in_int8(x) if int8 else x) @ values_of(weight).T + bias
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def run(x, bias):
        return head_loss(x, weight, bias, labels, Scoring(), int8_activations=int8, backend=backend)

    assert_matches(run, oracle, {"x": torch.randn(140, 64), "bias": torch.randn(300)}, torch.float32)


def test_parts_that_do_not_fit_are_refused():
    x, (int4, nvfp4) = torch.ones(2, 64), (draw_quantized(kind, 8, 64) for kind in ("int4_zero", "nvfp4"))
    for weight, message in (
        (replace(int4, zero_point=int4.zero_point[:4]), r"zero point of weight has shape \[4, 1\]"),
        (replace(int4, global_scale=nvfp4.global_scale), "takes no global scale"),
        (replace(int4, block=(1, 8)), "cannot have blocks of 1 by 8"),
        (replace(nvfp4, global_scale=None), "needs a global scale"),
        (replace(nvfp4, zero_point=int4.zero_point), "has no zero points"),
    ):
        with pytest.raises(ValueError, match=message):
            linear(x, weight)


def without_search(x, format):
    """The error when each group's scale just spans it, and is never rounded unless it is a power of two."""
    groups = x.double().view(-1, 16 if format == NVFP4 else 32)
    amax, least = groups.abs().amax(1, keepdim=True), groups.amin(1, keepdim=True).clamp(max=0)
    if format.startswith("uint4"):
        step = (groups.amax(1, keepdim=True).clamp(min=0) - least) / 15
        grid = step * (torch.arange(16) + (least / step).round())
    elif format.startswith("uint8"):
        grid = amax / 127 * torch.arange(-128, 128)
    else:
        grid = E2M1 * (amax / 6 if format == NVFP4 else 2 ** (amax.log2().floor() - 2))
    return float((groups[..., None] - grid[:, None]).abs().amin(-1).norm() / groups.norm())


@pytest.mark.parametrize("size", [1e-20, 0.02, 1e20])
@pytest.mark.parametrize("format", ["uint4_bfloat16", "uint4_float32", "uint8_bfloat16", NVFP4, MXFP4])
def test_the_search_beats_plain_rounding(backend, format, size):
    x = (size * torch.randn(3, 37, 96)).bfloat16()
    options = format.startswith("uint4"), global_scale_for(float(x.abs().max())) if format == NVFP4 else None
    got, want = (values_of(quantize_with_search(x, format, *options, on)) for on in (backend, "reference"))
    assert relative_error(got, x.double()) < (0.995 if format == MXFP4 else 0.96) * without_search(x, format)
    assert (got != want).float().mean() < 0.01


@pytest.mark.parametrize("format", ["uint4_float16", "uint8_float16", NVFP4, MXFP4])
def test_the_search_keeps_zeros_and_copes_with_one_sided_groups(backend, format):
    x = torch.cat((torch.zeros(1, 32), 1 + torch.rand(2, 32), -torch.ones(1, 32))).half()
    x[1:, 5] = 0
    global_scale = global_scale_for(2) if format == NVFP4 else None
    got = values_of(quantize_with_search(x, format, format.startswith("uint4"), global_scale, backend))
    assert not got[x == 0].any()
    assert_near(got, x, 0.15)
