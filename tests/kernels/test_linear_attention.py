"""Linear attention against its recurrence, a token at a time in float64."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels import Recurrence, linear_attention
from hmc_kernels._ops import linear_attention as declaration
from hmc_kernels._ops.sigmoid_gate import SigmoidGate
from tests.parity import assert_matches, assert_near, assert_same_on_any_threads, with_gradients

FORMS = ("by_head", "by_channel", "mamba2")


def oracle(
    x,
    conv_weight,
    log_decay,
    beta,
    recurrence,
    conv_bias=0,
    skip=None,
    gate=None,
    norm_weight=None,
    state=None,
    conv_state=None,
    starts=None,
    mask=None,
):
    (batch, tokens, heads), (channels, width) = beta.shape, conv_weight.shape
    is_delta, groups, keys = recurrence.rule == "delta", recurrence.key_heads, recurrence.key_width
    values = channels - 2 * groups * keys
    window = x.new_zeros(batch, channels, width)
    if conv_state is not None:
        window = torch.cat((window, conv_state), 2)[..., -width:]
    if state is None:
        state = x.new_zeros(batch, heads, keys, values // heads)
    elif not is_delta:
        state = state.mT
    outputs = []
    for t, (token, logs, rate) in enumerate(
        zip(x.unbind(1), log_decay.unbind(1), beta.unbind(1), strict=True)
    ):
        if starts is not None:
            window, state = window * ~starts[:, t, None, None], state * ~starts[:, t, None, None, None]
        window = torch.cat((window[..., 1:], token[..., None]), 2)
        mixed = functional.silu((window * conv_weight).sum(2) + conv_bias)
        mixed = mixed if mask is None else mixed * mask[:, t, None]
        if is_delta:
            q, k, v = mixed.split([groups * keys, groups * keys, values], 1)
        else:
            v, k, q = mixed.split([values, groups * keys, groups * keys], 1)
        q, k = (each.view(batch, groups, keys, 1).repeat_interleave(heads // groups, 1) for each in (q, k))
        state, v = state * logs.exp().view(batch, heads, -1, 1), v.view(batch, heads, 1, -1)
        if is_delta:
            q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
            q = q / keys**0.5
        state = state + k * rate[..., None, None] * (v - k.mT @ state if is_delta else v)
        outputs.append((q.mT @ state + (0 if skip is None else skip[:, None, None] * v)).flatten(1))
    y = torch.stack(outputs, 1)
    if gate is not None:
        opened = getattr(functional, recurrence.gate_function)(gate)
        y = (y if is_delta else y * opened).view(batch, tokens, heads if is_delta else groups, -1)
        y = y / (y.square().mean(3, keepdim=True) + recurrence.epsilon).sqrt()
        y = (y * norm_weight).flatten(2) * opened if is_delta else y.flatten(2) * norm_weight
    return y, state if is_delta else state.mT, window


def draw(
    form, tokens=45, dtype=torch.float32, batch=2, heads=4, groups=2, keys=20, values=12, width=4, without=()
):
    is_delta, channels = form != "mamba2", 2 * groups * keys + heads * values
    inputs = {
        "x": torch.randn(batch, tokens, channels + 3).to(dtype)[..., 3:],
        "conv_weight": (torch.randn(channels, width) / width**0.5).to(dtype),
        "conv_bias": torch.randn(channels).to(dtype) / 4,
        "log_decay": -(2 * torch.randn(batch, tokens, heads, *[keys] * (form == "by_channel")) - 4).exp(),
        "beta": torch.rand(batch, tokens, heads).to(dtype),
        "skip": torch.randn(heads),
        "gate": torch.randn(batch, tokens, heads * values).to(dtype),
        "norm_weight": torch.randn(values if is_delta else heads * values).to(dtype),
        "state": torch.randn(batch, heads, *((keys, values) if is_delta else (values, keys))),
        "conv_state": torch.randn(batch, channels, width).to(dtype),
        "starts": torch.rand(batch, tokens) < 0.03,
        "mask": torch.rand(batch, tokens) < 0.9,
        "recurrence": Recurrence(
            rule="delta" if is_delta else form,
            key_heads=groups,
            key_width=keys,
            gate_function="sigmoid" if form == "by_channel" else "silu",
            epsilon=1e-2,
        ),
    }
    return {name: value for name, value in inputs.items() if name not in without}


OPTIONAL = ("conv_bias", "skip", "gate", "norm_weight", "state", "conv_state", "starts", "mask")


def on(backend):
    return functools.partial(linear_attention, backend=backend)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 45, 161])
def test_it_matches_the_recurrence(backend, dtype, form, tokens):
    assert_matches(on(backend), oracle, draw(form, tokens, dtype), dtype)


@pytest.mark.parametrize("form", FORMS)
def test_without_the_optional_operands(backend, form):
    assert_matches(on(backend), oracle, draw(form, 35, without=OPTIONAL), torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_real_widths_and_more_sequences_than_a_round_takes(backend, form):
    wide = draw(form, 34, batch=1, heads=8, groups=1, keys=128, values=80)
    for inputs in (wide, draw(form, 130, batch=5, heads=2, keys=4, values=3)):
        assert_matches(on(backend), oracle, inputs, torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_the_reference_is_exact_in_float64_with_the_pieces_of_a_device(form, monkeypatch):
    monkeypatch.setattr(declaration, "_CHUNKS_ON_CPUS", 2)
    inputs = draw(form, 400, batch=1, heads=2, keys=4, values=3)
    inputs = {
        name: x.double() if getattr(x, "dtype", None) == torch.float32 else x for name, x in inputs.items()
    }
    assert_matches(on("reference"), oracle, inputs, torch.float64)


@given(
    form=st.sampled_from(FORMS),
    sizes=st.fixed_dictionaries(
        {name: st.integers(2, most) for name, most in {"tokens": 70, "keys": 35, "values": 35}.items()}
        | {"width": st.integers(1, 6), "groups": st.sampled_from([1, 2, 4])}
    ),
    history=st.integers(0, 7),
)
def test_any_sizes(backend, form, sizes, history):
    torch.manual_seed(history)
    inputs = draw(form, **sizes)
    inputs["conv_state"] = torch.randn(*inputs["conv_state"].shape[:2], history)
    assert_matches(on(backend), oracle, inputs, torch.float32)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("strength", [12, 40])
def test_a_strong_decay_keeps_its_small_gradient(backend, form, strength):
    """The gradient is about exp(-strength), far below the rounding of the others."""
    inputs = draw(form, 70, without=("starts",))
    inputs["log_decay"] = inputs["log_decay"] - strength
    got = assert_matches(on(backend), oracle, inputs, torch.float32)
    assert 0 < got["gradient of log_decay"].abs().max() < 1e-2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("strongest", [-1e4, -3e38, -torch.inf])
def test_weak_decays_are_exact_beside_the_strongest(backend, form, strongest):
    inputs = draw(form, 70)
    inputs["log_decay"][torch.rand_like(inputs["log_decay"]) < 0.1] = strongest
    assert_matches(on(backend), oracle, inputs, torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_the_states_continue_a_sequence(backend, form):
    inputs = draw(form, 140)
    inputs["starts"][:, 128] = True
    want, pieces = on(backend)(**inputs), []
    for tokens in (slice(129), slice(129, 130), slice(130, None)):
        part = {
            name: inputs[name][:, tokens] for name in ("x", "log_decay", "beta", "gate", "starts", "mask")
        }
        y, inputs["state"], inputs["conv_state"] = on(backend)(**inputs | part)
        pieces.append(y)
    for got, expected in zip(
        (torch.cat(pieces, 1), inputs["state"], inputs["conv_state"]), want, strict=True
    ):
        assert_near(got, expected, 2e-5)


@pytest.mark.parametrize("form", FORMS)
def test_nothing_passes_the_start_of_an_example(backend, form):
    inputs = draw(form, 70)
    inputs["starts"][:, 37] = True
    grads = with_gradients(lambda **given: on(backend)(**given)[0][:, 37:], inputs)
    for name in ("x", "beta", "log_decay", "state"):
        assert not grads[f"gradient of {name}"][:, :37].any()
    assert not grads["gradient of conv_state"].any() and grads["gradient of x"][:, 37].any()


@pytest.mark.parametrize("form", FORMS)
def test_the_threads_change_nothing(cpu_build, form):
    assert_same_on_any_threads(on("cpu"), draw(form, 140, keys=40, values=72))


def test_it_keeps_one_state_for_each_chunk(backend):
    inputs, kept = draw("by_head", 300, without=("state",)), []
    inputs["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        on(backend)(**inputs)
    assert [x.shape for x in kept if x.shape[-2:] == (20, 12)] == [(2, 2, 4, 20, 12)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["conv_weight", "log_decay", "beta", *OPTIONAL])
def test_a_wrong_shape_is_named(form, name):
    inputs = draw(form)
    with pytest.raises(ValueError, match=f"{name} has shape"):
        linear_attention(**inputs | {name: inputs[name][1:]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(2, 45, 127)}, "x has 127 channels"),
        ({"x": torch.zeros(2, 0, 128)}, "must have a token"),
        ({"beta": torch.zeros(2, 45, 3)}, "3 heads do not split among 2"),
        ({"gate": None}, "both gate and norm_weight"),
        ({"log_decay": torch.zeros(2, 45, 4, 20)}, r"log_decay has shape .* must be \[B, T, H\]"),
    ],
)
def test_other_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        linear_attention(**draw("mamba2") | changes)


@pytest.mark.accelerators
@pytest.mark.parametrize("gate_width", [1, 37])
def test_the_sigmoid_gate(backend, dtype, gate_width):
    inputs = {
        "x": torch.randn(3, 5, 37).to(dtype),
        "gate": 4 * torch.randn(3, 5, 80).to(dtype)[..., :gate_width],
    }
    assert_matches(
        lambda x, gate: SigmoidGate(x=x, gate=gate).apply(backend).y,
        lambda x, gate: x * gate.sigmoid(),
        inputs,
        dtype,
    )
