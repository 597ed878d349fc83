from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels._ops.linear import Linear
from hmc_kernels._ops.rms_norm import RmsNorm
from hmc_kernels._ops.rotary import PairRotary, Rotary
from hmc_kernels._options import Norm
from tests.parity import assert_matches, assert_same_on_any_threads


def linear(x, weight, bias, backend):
    return Linear(x=x, weight=weight, bias=bias).apply(backend).y


def rms_norm(x, weight, norm, backend):
    return RmsNorm(x=x, weight=weight, norm=norm).apply(backend).y


def rotary(q, k, cos, sin, backend):
    out = Rotary(q=q, k=k, cos=cos, sin=sin).apply(backend)
    return out.q_out, out.k_out


def pair_rotary(backend, **operands):
    return PairRotary(**operands).apply(backend).out


def plain_linear(x, weight, bias):
    return functional.linear(x, weight, bias)


def draw_linear(rows, inputs, outputs, dtype, bias=True):
    return {
        "x": torch.randn(*rows, inputs).to(dtype),
        "weight": (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype),
        "bias": torch.randn(outputs).to(dtype) if bias else None,
    }


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        ((0,), 8, 5),
        ((), 515, 131),
        ((2, 2), 64, 1000),
        ((3, 7), 70, 33),
        ((600,), 50, 70),
        ((40,), 5000, 19),
        ((40,), 19, 5000),
    ],
)
def test_linear(backend, dtype, transposed, rows, inputs, outputs):
    operands = draw_linear(rows, inputs, outputs, dtype)
    if transposed:
        operands["weight"] = operands["weight"].T.contiguous().T
    assert_matches(partial(linear, backend=backend), plain_linear, operands, dtype)


@given(st.integers(1, 70), st.integers(1, 200), st.integers(1, 200), st.booleans())
def test_linear_of_any_size(backend, rows, inputs, outputs, bias):
    torch.manual_seed(rows)
    operands = draw_linear((rows,), inputs, outputs, torch.bfloat16, bias)
    assert_matches(partial(linear, backend=backend), plain_linear, operands, torch.bfloat16)


@pytest.mark.parametrize("rows", [1, 50])
def test_linear_widens_a_frozen_16_bit_weight_exactly(backend, rows):
    x, weight = torch.randn(rows, 90), torch.randn(30, 90).bfloat16()
    run = partial(linear, weight=weight, bias=None, backend=backend)
    assert_matches(run, lambda x: x @ weight.double().T, {"x": x}, torch.float32)


def plain_norm(x, weight, offset):
    return (weight + offset) * x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt()


@pytest.mark.accelerators
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("round_first", [False, True])
@pytest.mark.parametrize("shape", [(0, 8), (1, 1, 1027), (3, 150, 70)])
def test_rms_norm(backend, dtype, offset, round_first, shape):
    norm = Norm(epsilon=0.01, weight_offset=offset, round_before_weight=round_first)
    inputs = {"x": (0.3 * torch.randn(shape)).to(dtype), "weight": torch.randn(shape[-1]).to(dtype)}
    run = partial(rms_norm, norm=norm, backend=backend)
    assert_matches(run, partial(plain_norm, offset=offset), inputs, dtype)


@pytest.mark.accelerators
@pytest.mark.parametrize(("round_first", "result"), [(False, torch.bfloat16), (True, torch.float32)])
def test_rms_norm_with_a_float32_weight(backend, round_first, result):
    run = partial(rms_norm, norm=Norm(epsilon=0.01, round_before_weight=round_first), backend=backend)
    inputs = {"x": torch.randn(9, 40).bfloat16(), "weight": torch.randn(40)}
    got = assert_matches(run, partial(plain_norm, offset=0), inputs, torch.bfloat16)
    assert got["output 0"].dtype == result


@pytest.mark.accelerators
@pytest.mark.parametrize(("width", "rotated", "tables"), [(64, 64, 1), (40, 18, 2), (2, 2, 2)])
def test_rotary(backend, dtype, width, rotated, tables):
    cos, sin = torch.randn(2, tables, 11, rotated).to(dtype)

    def apply_rope(x):
        low, high = x[..., :rotated].chunk(2, -1)
        rotated_part = x[..., :rotated] * cos[:, None] + torch.cat((-high, low), -1) * sin[:, None]
        return torch.cat((rotated_part, x[..., rotated:]), -1)

    q, k = torch.randn(2, 11, 4, width).transpose(1, 2), torch.randn(2, 2, 11, width)
    run = partial(rotary, cos=cos, sin=sin, backend=backend)
    assert_matches(
        run, lambda q, k: (apply_rope(q), apply_rope(k)), {"q": q.to(dtype), "k": k.to(dtype)}, dtype
    )


def test_threads_do_not_change_the_result(cpu_build):
    for rows in (1, 300):
        operands = draw_linear((rows,), 300, 260, torch.bfloat16, bias=False)
        assert_same_on_any_threads(partial(linear, backend=cpu_build), operands)
    inputs = {"x": torch.randn(700, 130), "weight": torch.randn(130)}
    assert_same_on_any_threads(partial(rms_norm, norm=Norm(epsilon=1e-6), backend=cpu_build), inputs)


def test_operands_that_do_not_fit_are_named(backend):
    x = torch.zeros(2, 8)
    with pytest.raises(ValueError, match=r"weight has shape \[3, 7\]"):
        linear(x, torch.zeros(3, 7), None, backend=backend)
    with pytest.raises(ValueError, match=r"bias has shape \[4\]"):
        linear(x, torch.zeros(3, 8), torch.zeros(4), backend=backend)
    with pytest.raises(ValueError, match=r"weight has shape \[7\]"):
        rms_norm(x, torch.zeros(7), Norm(epsilon=1e-6), backend=backend)
    with pytest.raises(ValueError, match="do not fit"):
        rotary(*torch.zeros(2, 1, 2, 5, 8), *torch.zeros(2, 1, 4, 8), backend=backend)


@pytest.mark.accelerators
@pytest.mark.parametrize("options", [{}, {"inverse": True}, {"epsilon": 0.1}])
@pytest.mark.parametrize(("tables", "width", "rotated"), [(1, 64, 32), (2, 37, 6), (2, 18, 18), (1, 8, 0)])
def test_pair_rotary(backend, dtype, options, tables, width, rotated):
    cos, sin = torch.randn(2, tables, 19, rotated).to(dtype)

    def plain(x):
        if "epsilon" in options:
            x = x * (x.square().mean(-1, keepdim=True) + options["epsilon"]).rsqrt()
        kept, tail = x.split([width - rotated, rotated], -1)
        rotated_part = torch.stack((-tail[..., 1::2], tail[..., ::2]), -1).flatten(-2)
        signed = -sin if "inverse" in options else sin
        return torch.cat((kept, tail * cos[:, :, None] + rotated_part * signed[:, :, None]), -1)

    run = partial(pair_rotary, cos=cos, sin=sin, **options, backend=backend)
    assert_matches(run, plain, {"x": torch.randn(2, 19, 3, width).to(dtype)}, dtype)
