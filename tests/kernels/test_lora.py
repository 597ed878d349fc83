"""LoRA adapters inside the expert kernel, beside stacks that have had them added."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._ops.moe_ffn import MoeFfn
from tests.gpu.interpreter import NO_FALLBACK, interpret_one_in, interpret_only_if
from tests.kernels.test_moe_ffn import ACTIVATIONS, draw, floors_of_sums, plain, swiglu, transpose_stacks
from tests.parity import assert_matches, assert_same_on_any_threads, relative_error, with_gradients
from tests.quantized_oracle import decode, draw_quantized

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]
SCALES = {"gate_up": 0.75, "down": 2.0}


def with_factors(inputs, ranks=(3, 5), dtype=torch.float32, as_peft=True):
    for name, rank in zip(SCALES, ranks, strict=True):
        experts, outputs, size = inputs[name].shape
        if rank:
            lora_b = (torch.randn(outputs, rank, experts) * rank**-0.5 / 2).to(dtype).permute(2, 1, 0)
            inputs[f"{name}_lora_a"] = (torch.randn(experts, rank, size) * size**-0.5).to(dtype)
            inputs[f"{name}_lora_b"] = lora_b if as_peft else lora_b.contiguous()
    return inputs


def fused(backend, **rest):
    for name, scale in SCALES.items():
        if f"{name}_lora_a" in rest:
            rest[f"{name}_adapter"] = LoRAWeights(
                rest.pop(f"{name}_lora_a"), rest.pop(f"{name}_lora_b"), scale
            )
    return MoeFfn(**rest).apply(backend).y


def added(formula=swiglu, **inputs):
    for name, scale in SCALES.items():
        if f"{name}_lora_a" in inputs:
            inputs[name] = inputs[name] + scale * inputs.pop(f"{name}_lora_b").mT @ inputs.pop(
                f"{name}_lora_a"
            )
    return plain(**inputs, formula=formula)


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [
        pytest.param((0, 16, 8, 3, 2), (2, 2), id="empty"),
        pytest.param((1, 1, 1, 1, 1), (1, 1), id="smallest"),
        pytest.param((1, 515, 131, 19, 4), (16, 16), id="decoding"),
        pytest.param((700, 33, 17, 1, 1), (4, 0), id="one_busy_expert"),
        pytest.param((150, 330, 70, 4, 3), (0, 7), id="ragged"),
        pytest.param((24, 20, 12, 2, 1), (300, 70), id="rank_above_the_sizes"),
    ],
)
def test_shapes(backend, dtype, sizes, ranks):
    interpret_only_if(backend, dtype == torch.float32 and sizes[3] < 19)
    inputs = with_factors(draw(*sizes, dtype, bias=True), ranks)
    assert_matches(partial(fused, backend), added, inputs, dtype)


@given(*(st.integers(1, most) for most in (60, 150, 90, 20, 3, 20)), st.booleans(), st.booleans())
@interpret_one_in(10)
def test_any_size_and_layout(backend, tokens, hidden, width, experts, top_k, rank, as_peft, narrow):
    torch.manual_seed(tokens)
    dtype = torch.bfloat16 if narrow else torch.float32
    inputs = with_factors(
        draw(tokens, hidden, width, experts, top_k, dtype), (rank, rank + 1), dtype, as_peft
    )
    inputs["indices"][::3, 0] = experts  # unused
    assert_matches(
        partial(fused, backend), added, transpose_stacks(inputs), dtype, floors_of_sums(inputs, tokens)
    )


@pytest.mark.parametrize("name", ["gpt_oss", "relu2"])
def test_other_activations(backend, name):
    activation, formula = ACTIVATIONS[name]
    inputs = with_factors(draw(width=100, gated=name != "relu2"))
    run = partial(fused, backend, activation=activation)
    assert_matches(run, partial(added, formula=formula), inputs, torch.float32)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("kind", ["mxfp8", "fp8", "fp4"])
def test_quantized_stacks(backend, kind, tokens):
    interpret_only_if(backend, (kind, tokens) == ("fp8", 40))
    inputs = with_factors(draw(tokens, 160, 64, dtype=torch.bfloat16))
    quantized = {name: draw_quantized(kind, *inputs.pop(name).shape) for name in SCALES}
    values = {name: decode(stack.qdata, stack.scale, stack.block) for name, stack in quantized.items()}
    assert_matches(partial(fused, backend, **quantized), partial(added, **values), inputs, torch.bfloat16)


def test_mxfp8_rounds_the_stacks_but_not_the_updates(backend):
    inputs = with_factors(draw(64, 96, 64, dtype=torch.bfloat16))
    run = partial(fused, backend, mxfp8=True)
    got, want = with_gradients(run, inputs), with_gradients(added, inputs, widen=True)
    assert all(0.01 < relative_error(got[name], want[name]) < 0.1 for name in want)
    zeros = {name: torch.zeros_like(inputs.pop(name)) for name in SCALES}
    exact = added(**{name: t if name == "indices" else t.double() for name, t in (inputs | zeros).items()})
    assert relative_error(run(**inputs, **zeros), exact) < 0.01


def test_factors_train_alone_and_idle_experts_get_zeros(backend):
    inputs = with_factors(draw())
    inputs["indices"] %= 3
    frozen = {name: inputs.pop(name) for name in ("x", "weights", *SCALES, "down_lora_b")}
    wide = {name: t.double() for name, t in frozen.items()}
    got = assert_matches(partial(fused, backend, **frozen), partial(added, **wide), inputs, torch.float32)
    assert not any(grad[3:].any() for name, grad in got.items() if name.startswith("gradient"))


def test_threads_do_not_change_the_result(cpu_build):
    assert_same_on_any_threads(partial(fused, cpu_build), with_factors(draw(400, 130, 200, 3)))


def test_a_factor_of_the_wrong_shape_is_named():
    inputs = with_factors(draw())
    with pytest.raises(ValueError, match=r"lora_b of down has shape \[5, 4, 72\].*\[5, 5, 72\]"):
        fused("auto", **inputs | {"down_lora_b": inputs["down_lora_b"][:, :4]})
