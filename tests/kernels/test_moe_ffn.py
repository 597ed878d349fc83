import math
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels import Activation, moe_ffn
from tests.gpu.interpreter import NO_FALLBACK, interpret_one_in, interpret_only_if
from tests.parity import (
    TOLERANCE,
    assert_matches,
    assert_near,
    assert_same_on_any_threads,
    relative_error,
    with_gradients,
)

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]


def swiglu(projected):
    g, u = projected.chunk(2, -1)
    return functional.silu(g) * u


def halves(formula):
    return lambda projected: formula(*projected.chunk(2, -1))


def gpt_oss(projected):
    g, u = projected[:, ::2].clamp(max=1.5), projected[:, 1::2].clamp(-1.5, 1.5)
    return g * (1.702 * g).sigmoid() * (u + 1)


#: Each family's formula as it writes it, beside the switches that should mean the same.
ACTIVATIONS = {
    "swiglu": (Activation(), swiglu),
    "limited": (
        Activation(limit=1.5),
        halves(lambda g, u: functional.silu(g.clamp(max=1.5)) * u.clamp(-1.5, 1.5)),
    ),
    "limited_after": (
        Activation(limit=1.5, limit_after=True),
        halves(lambda g, u: functional.silu(g).clamp(max=1.5) * u.clamp(-1.5, 1.5)),
    ),
    "gpt_oss": (Activation(limit=1.5, alpha=1.702, up_offset=1.0, interleaved=True), gpt_oss),
    "capped": (
        Activation(gate_cap=2.0, up_cap=3.0),
        halves(lambda g, u: 2 * (g / 2).tanh() * g.sigmoid() * 3 * (u / 3).tanh()),
    ),
    "gelu": (
        Activation(function="gelu_tanh"),
        halves(lambda g, u: functional.gelu(g, approximate="tanh") * u),
    ),
    "relu2": (Activation(function="relu2"), lambda u: u.relu() ** 2),
}


def plain(x, indices, weights, gate_up, down, gate_up_bias=None, down_bias=None, formula=swiglu):
    """An expert at a time, as transformers' eager experts go."""
    y = 0 * x
    for expert in range(len(gate_up)):
        token, slot = torch.where(indices == expert)
        projected = x[token] @ gate_up[expert].T + (0 if gate_up_bias is None else gate_up_bias[expert])
        out = formula(projected) @ down[expert].T + (0 if down_bias is None else down_bias[expert])
        y = y.index_add(0, token, out * weights[token, slot, None])
    return y


def draw(tokens=37, hidden=72, width=40, experts=5, top_k=2, dtype=torch.float32, gated=True, bias=False):
    projected = width * (1 + gated)
    inputs = {
        "x": torch.randn(tokens, hidden),
        "weights": torch.rand(tokens, top_k),
        "gate_up": torch.randn(experts, projected, hidden) * hidden**-0.5,
        "down": torch.randn(experts, hidden, width) * width**-0.5,
    }
    if bias:
        inputs |= {"gate_up_bias": torch.randn(experts, projected), "down_bias": torch.randn(experts, hidden)}
    return {name: t.to(dtype) for name, t in inputs.items()} | {
        "indices": torch.randint(experts, (tokens, top_k))
    }


def floors_of_sums(inputs, tokens):
    """The gradients of parameters are sums over tokens, which may cancel where there are few of them."""
    return {name: 0.5 * tokens**0.5 for name in inputs if name.startswith(("gate_up", "down"))}


def transpose_stacks(inputs):
    return inputs | {name: inputs[name].mT.contiguous().mT for name in ("gate_up", "down")}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [2, 61])
def test_activations_and_biases(backend, dtype, name, tokens):
    interpret_only_if(backend, tokens == 61 if dtype == torch.float32 else (tokens, name) == (2, "gpt_oss"))
    activation, formula = ACTIVATIONS[name]
    inputs = draw(tokens, dtype=dtype, gated=name != "relu2", bias=True)
    # On a coarse grid the projections are exact in every dtype, so all agree on which side of a limit they
    # lie, and some lie on it.
    for operand, steps in (("x", 2), ("gate_up", 8), ("gate_up_bias", 8)):
        inputs[operand] = (inputs[operand] * steps).round() / steps
    run = partial(moe_ffn, activation=activation, backend=backend)
    assert_matches(run, partial(plain, formula=formula), inputs, dtype)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts", "top_k"),
    [
        pytest.param(0, 16, 8, 3, 2, id="empty"),
        pytest.param(1, 1, 1, 1, 1, id="smallest"),
        pytest.param(1, 515, 131, 8, 4, id="decoding"),
        pytest.param(9, 256, 128, 8, 2, id="few_rows_each"),
        pytest.param(700, 33, 17, 1, 1, id="one_busy_expert"),
        pytest.param(150, 130, 70, 4, 3, id="ragged"),
        pytest.param(24, 2100, 20, 2, 1, id="deep"),
        pytest.param(24, 20, 1100, 2, 1, id="wide"),
    ],
)
def test_shapes_and_layouts(backend, dtype, transposed, tokens, hidden, width, experts, top_k):
    interpret_only_if(
        backend,
        dtype == (torch.bfloat16 if transposed else torch.float32)
        and (experts < 8 or tokens == 1 + 8 * transposed),
    )
    inputs = draw(tokens, hidden, width, experts, top_k, dtype)
    inputs = transpose_stacks(inputs) if transposed else inputs
    got = assert_matches(partial(moe_ffn, backend=backend), plain, inputs, dtype)
    assert got["output 0"].dtype == dtype


@given(*(st.integers(1, most) for most in (80, 150, 90, 9, 4)), st.booleans(), st.booleans(), st.booleans())
@interpret_one_in(6)
def test_any_size(backend, tokens, hidden, width, experts, top_k, bias, transposed, narrow):
    torch.manual_seed(tokens)
    dtype = torch.bfloat16 if narrow else torch.float32
    inputs = draw(tokens, hidden, width, experts, top_k, dtype, bias=bias)
    inputs = transpose_stacks(inputs) if transposed else inputs
    assert_matches(partial(moe_ffn, backend=backend), plain, inputs, dtype, floors_of_sums(inputs, tokens))


def test_strided_operands(backend):
    inputs = {name: torch.stack((t, t), -1)[..., 0] for name, t in draw(bias=True).items()}
    inputs["indices"] = inputs["indices"].int()
    assert_matches(partial(moe_ffn, backend=backend), plain, inputs, torch.float32)


def test_error_is_no_larger_than_plain_torchs(backend, dtype):
    interpret_only_if(backend, dtype == torch.bfloat16)
    inputs = draw(256, 256, 128, 8, 4, dtype)
    want = with_gradients(plain, inputs, widen=True)
    ours, stock = with_gradients(partial(moe_ffn, backend=backend), inputs), with_gradients(plain, inputs)
    noise = 2 if dtype == torch.float32 else 1.1  # in float32 only the order of the sums differs
    for name in want:
        assert relative_error(ours[name], want[name]) <= noise * relative_error(stock[name], want[name]), name


@pytest.fixture
def nan_filled_buffers():
    """In this mode torch fills what `empty` returns with NaN."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("tokens", [3, 50])
def test_unused_slots_and_idle_experts_get_exact_zeros(backend, dtype, tokens, nan_filled_buffers):
    interpret_only_if(backend, (dtype, tokens) == (torch.bfloat16, 50))
    for _step in range(3):
        inputs = draw(tokens, experts=4, dtype=dtype, bias=True)
        unused = torch.rand(tokens, 2) < 0.5
        unused[0], unused[1] = True, False
        inputs["indices"] = inputs["indices"].clamp(max=2).masked_fill(unused, 4)  # expert 3 is idle
        inputs["weights"][unused] = math.nan
        got = assert_matches(partial(moe_ffn, backend=backend), plain, inputs, dtype)
        assert not got["gradient of weights"][unused].any()
        assert not got["output 0"][0].any() and not got["gradient of x"][0].any()
        for stack in ("gate_up", "down", "gate_up_bias", "down_bias"):
            assert not got[f"gradient of {stack}"][3].any()


def test_every_slot_unused(backend, nan_filled_buffers):
    inputs = draw(bias=True) | {"indices": torch.full((37, 2), 5)}
    assert not any(t.any() for t in with_gradients(partial(moe_ffn, backend=backend), inputs).values())


@pytest.mark.parametrize("trained", ["x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"])
def test_one_gradient_alone(backend, trained):
    inputs = draw(bias=True)
    want = with_gradients(plain, inputs, widen=True)[f"gradient of {trained}"]
    frozen = partial(moe_ffn, **inputs, backend=backend)
    got = with_gradients(frozen, {trained: inputs[trained]})[f"gradient of {trained}"]
    assert_near(got, want, TOLERANCE[torch.float32])


def test_backward_keeps_only_the_projected_rows(backend):
    inputs = draw(dtype=torch.bfloat16)
    inputs["x"].requires_grad_()
    given_to_it, kept = {t.data_ptr() for t in inputs.values()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        moe_ffn(**inputs, backend=backend)
    order = [(5,), *[(37 * 2,)] * 4] if backend == "triton" else []
    assert [t.shape for t in kept if t.data_ptr() not in given_to_it] == [(37 * 2, 2 * 40), *order]


@pytest.mark.parametrize("tokens", [1, 37])
def test_autocast_multiplies_float32_stacks_in_bf16(backend, tokens):
    inputs = draw(tokens, bias=True)
    run = torch.autocast("cpu", torch.bfloat16)(partial(moe_ffn, backend=backend))
    got = assert_matches(run, plain, inputs, torch.bfloat16)
    assert {t.dtype for t in got.values()} == {torch.float32}
    assert torch.equal(got["output 0"], got["output 0"].bfloat16().float())


def test_a_nan_token_stays_in_its_own_row(backend):
    inputs = draw()
    inputs["x"][11, 3] = math.nan
    assert moe_ffn(**inputs, backend=backend).isnan().any(1).nonzero().tolist() == [[11]]


@pytest.mark.parametrize("tokens", [2, 300])
def test_threads_do_not_change_the_result(cpu_build, dtype, tokens):
    inputs = draw(tokens, 200, 136, 4, 3, dtype, bias=True)
    assert_same_on_any_threads(partial(moe_ffn, backend=cpu_build), inputs)


def test_the_reference_on_torchs_grouped_matmul(monkeypatch):
    """The path that it takes on a GPU."""
    calls, grouped_mm = [], torch._grouped_mm
    monkeypatch.setitem(
        sys.modules["hmc_kernels._reference.rows"].__dict__, "_has_grouped_kernel", lambda _: True
    )
    monkeypatch.setattr(torch, "_grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k))
    inputs = draw(dtype=torch.bfloat16, bias=True)
    inputs["indices"][inputs["indices"] == 1] = 5
    for layout in (inputs, transpose_stacks(inputs)):
        assert_matches(partial(moe_ffn, backend="reference"), plain, layout, torch.bfloat16)
    assert len(calls) == 12


@pytest.mark.slow
def test_a_stack_of_over_two_billion_elements(backend):
    if backend == "ascend":
        pytest.skip("the stack has more experts than torch_npu takes, and the offsets are torch_npu's own")
    experts, hidden, width = 1025, 2048, 512
    alone = draw(4, hidden, width, 1, 1, torch.bfloat16)
    # Only the last expert is ever touched, so the rest costs no memory.
    stacks = {name: alone[name].new_empty(experts, *alone[name].shape[1:]) for name in ("gate_up", "down")}
    assert stacks["gate_up"].numel() > 2**31
    for name, stack in stacks.items():
        stack[-1] = alone[name][0]

    def run(**changes):
        return with_gradients(partial(moe_ffn, **alone | changes, backend=backend), {"x": alone["x"]})

    torch.testing.assert_close(run(**stacks, indices=alone["indices"] + experts - 1), run(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("operand", "change", "error", "message"),
    [
        ("x", lambda t: t[None], ValueError, r"x has shape \[1, 37, 72\]"),
        ("x", lambda t: t.long(), TypeError, "x has dtype torch.int64"),
        ("x", lambda t: t[:, :70], ValueError, r"down has shape \[5, 72, 40\]"),
        ("indices", lambda t: t[:5], ValueError, "indices has shape"),
        ("indices", lambda t: t.float(), TypeError, "indices has dtype"),
        ("indices", lambda t: t * 0 + 6, ValueError, "expert id 6 of token 0 is out of range"),
        ("indices", lambda t: t * 0 - 1, ValueError, "expert id -1 of token 0 is out of range"),
        ("indices", lambda t: t * 0 + 2**40, ValueError, f"expert id {2**40}"),
        ("weights", lambda t: t[:, :1], ValueError, "weights has shape"),
        ("gate_up", lambda t: t[:, :40], ValueError, "gate_up has shape"),
        ("gate_up", lambda t: t.half(), TypeError, "gate_up has dtype torch.float16"),
        ("down", lambda t: t.to(torch.uint8), TypeError, "down has dtype torch.uint8"),
        ("down", lambda t: t.to("meta"), ValueError, "down is on meta"),
        ("down_bias", lambda t: t[:4], ValueError, "down_bias has shape"),
    ],
)
def test_bad_input_is_named(backend, operand, change, error, message):
    inputs = draw(bias=True)
    with pytest.raises(error, match=message):
        moe_ffn(**inputs | {operand: change(inputs[operand])}, backend=backend)
    assert moe_ffn(**inputs, backend=backend).isfinite().all()


def test_a_weight_whose_storage_was_freed_is_an_error(cpu_build):
    inputs = draw()
    inputs["down"].untyped_storage().resize_(0)  # as FSDP leaves it
    with pytest.raises(ValueError, match="has no storage"):
        moe_ffn(**inputs, backend=cpu_build)


@pytest.mark.parametrize(
    "switches",
    [{"function": "tanh"}, {"limit": 0.0}, {"alpha": math.nan}, {"function": "relu2", "limit": 1.0}],
)
def test_bad_switches_are_named(switches):
    with pytest.raises(ValueError, match=next(iter(switches))):
        Activation(**switches)
