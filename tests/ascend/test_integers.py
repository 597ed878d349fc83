"""W8A8 and W4A8 weights, with the self-check on."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hmc_kernels import FallbackWarning
from tests import written_layouts
from tests.ascend.contract import calls
from tests.ascend.training import choosing_alike
from tests.hf.test_layouts import plain_checkpoint, write
from tests.kernels.test_integer_weights import experts_in_int8, linear
from tests.kernels.test_lora import SCALES, added, fused, with_factors
from tests.kernels.test_moe_ffn import draw
from tests.model_parity import patch, rows, tokens
from tests.parity import assert_matches, assert_near, relative_error, with_gradients
from tests.quantized_models import load
from tests.quantized_oracle import draw_quantized, in_int8, values_of

kinds = pytest.mark.parametrize("kind", ["int8_by_row", "int4_by_row"])
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
pytestmark = [
    pytest.mark.parametrize("chip", ["A2"]),
    pytest.mark.filterwarnings("error::hmc_hf.FallbackWarning"),
]


@kinds
@halves
@pytest.mark.parametrize("int8", [False, True])
def test_linear(ascend, kind, dtype, int8):
    weight, inputs = draw_quantized(kind, 40, 200), {"x": torch.randn(2, 5, 200), "bias": torch.randn(40)}
    inputs["x"][..., 7] = 100  # so that one scale for a token rounds quite unlike one for each block
    weight.qdata[:, 7 // weight.spec.per_byte] = 0x80 if kind == "int8_by_row" else 0x88

    def oracle(x, bias):
        return (in_int8(x, 200) if int8 else x) @ values_of(weight).T + bias

    run = partial(linear, weight=weight, backend="ascend", int8=int8)
    assert_matches(run, oracle, {name: x.to(dtype) for name, x in inputs.items()}, dtype)
    assert bool(calls["npu_dynamic_quant"]) == int8


@kinds
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_with_lora(ascend, kind, tokens):
    inputs = with_factors(draw(tokens, 288, 160, 3, dtype=torch.float16, bias=True), dtype=torch.float16)
    stacks = {name: draw_quantized(kind, *inputs.pop(name).shape) for name in SCALES}
    values = {name: values_of(stack) for name, stack in stacks.items()}
    assert_matches(partial(fused, "ascend", **stacks), partial(added, **values), inputs, torch.float16)
    assert not calls["npu_dynamic_quant"]
    got = with_gradients(partial(fused, "ascend", **stacks, int8_activations=True), inputs)
    want = with_gradients(partial(experts_in_int8, **values, block=288), inputs, widen=True)
    assert calls["npu_dynamic_quant"] and all(relative_error(got[name], want[name]) < 2e-2 for name in want)


@pytest.mark.parametrize("int8", [False, True])
def test_zero_points_and_what_is_left_to_the_reference(ascend, int8):
    weight, x = draw_quantized("int4_by_row", 8, 64), torch.randn(3, 64).half().requires_grad_()
    weight = replace(weight, zero_point=torch.randint(16, (8, 1), dtype=torch.uint8))
    y = linear(x, weight, backend="ascend", int8=int8)
    assert_near(y, (in_int8(x.double()) if int8 else x.double()) @ values_of(weight).T, 3e-3)
    with pytest.warns(FallbackWarning, match="no zero points in backward"):
        y.sum().backward()
    with pytest.warns(FallbackWarning, match="one scale for each output"):
        linear(x, draw_quantized("int4", 8, 64), backend="ascend", int8=int8)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_checkpoint_of_msmodelslim_runs_in_both_directions(ascend, tmp_path, activations):
    writers = written_layouts.w8a8_dynamic, written_layouts.w4a8
    write(tmp_path, plain_checkpoint(tmp_path), ("W8A8_DYNAMIC", "W4A8_DYNAMIC"), *writers)
    model = patch(load(tmp_path, dtype=torch.float16), backend="ascend", activations=activations)
    oracle = patch(load(tmp_path), backend="reference")
    with choosing_alike(model, oracle):
        want, got = (one(tokens()).logits for one in (oracle, model))
    with pytest.warns(FallbackWarning, match="route_backward"):
        got.float().sum().backward()
    assert relative_error(got, want.double()) < (3e-2 if activations else 5e-3)
    assert {row.backend for row in rows(model, "experts", "linear") if row.precision} == {"ascend"}
    assert "moe_ffn_backward" in ascend.ran and bool(calls["npu_dynamic_quant"]) == bool(activations)
