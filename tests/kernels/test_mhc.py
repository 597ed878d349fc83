import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels import HyperBoundary, Mixing, mhc_boundary, mhc_collapse, mhc_post, mhc_pre
from tests.gpu.interpreter import interpret_one_in, interpret_only_if
from tests.parity import (
    TOLERANCE,
    assert_matches,
    assert_near,
    assert_same_on_any_threads,
    relative_error,
    with_gradients,
)

#: Otherwise a call that fell back would pass for parity.
pytestmark = [
    pytest.mark.accelerators,
    pytest.mark.filterwarnings("error:mhc(_backward)? is running .* instead of triton"),
]

DEFAULT = Mixing()


def rms(x, mixing):
    return x * (x.square().mean(-1, keepdim=True) + mixing.norm_epsilon).rsqrt()


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def plain_mixes(x, phi, alpha, bias, mixing):
    n = x.shape[-2]
    sizes = [n, n, n * n][: len(alpha)]
    projected = (rms(wide(x.flatten(-2)), mixing) @ phi.T).split(sizes, -1)
    logits = [m * a + b for m, a, b in zip(projected, alpha, bias.split(sizes), strict=True)]
    mixes = [logits[0].sigmoid() + mixing.epsilon]
    if len(alpha) > 1:
        mixes.append(mixing.post_scale * logits[1].sigmoid() + mixing.post_epsilon)
    if len(alpha) > 2:
        comb = logits[2].clamp(*mixing._bounds).unflatten(-1, (n, n)).softmax(-1) + mixing.epsilon
        comb = comb / (comb.sum(-2, keepdim=True) + mixing.epsilon)
        for _ in range(mixing.iterations - 1):
            comb = comb / (comb.sum(-1, keepdim=True) + mixing.epsilon)
            comb = comb / (comb.sum(-2, keepdim=True) + mixing.epsilon)
        mixes.append(comb)
    return mixes


def plain_collapse(x, weights, gain, mixing):
    h = (weights[..., None] * x).sum(-2).to(x.dtype)
    return h if gain is None else (gain * rms(wide(h), mixing)).to(x.dtype)


def plain_pre(x, phi, alpha, bias, gain=None, mixing=DEFAULT):
    pre, *others = plain_mixes(x, phi, alpha, bias, mixing)
    return plain_collapse(x, pre, gain, mixing), *others


def plain_post(x, comb, y, post):
    return post.to(x.dtype)[..., None] * y[..., None, :] + (x if comb is None else comb.to(x.dtype).mT @ x)


def plain_boundary(x, comb, y, post, phi, alpha, bias, gain, pre=None, mixing=DEFAULT):
    """In a narrow dtype it rounds where transformers does."""
    x = plain_post(x, comb, y, post)
    mixes = plain_mixes(x, phi, alpha, bias, mixing)
    return x, *mixes, plain_collapse(x, mixes[0] if pre is None else pre, gain, mixing)


HIDDEN = 72


@pytest.fixture(autouse=True)
def _a_width_that_the_backend_takes(request, monkeypatch):
    if "ascend" in request.node.name:
        monkeypatch.setitem(globals(), "HIDDEN", 80)


def draw(tokens=(37,), n=4, hidden=None, dtype=torch.float32, parts=3):
    hidden = hidden or HIDDEN
    rows = sum([n, n, n * n][:parts])
    return {
        "x": (torch.randn(*tokens, n, hidden) * torch.linspace(0.5, 2, n)[:, None]).to(dtype),
        "comb": torch.rand(*tokens, n, n),  # far from symmetric
        "y": torch.randn(*tokens, hidden).to(dtype),
        "post": 2 * torch.rand(*tokens, n),
        "phi": torch.randn(rows, n * hidden) * (n * hidden) ** -0.5,
        "alpha": torch.tensor([0.7, 1.1, 1.6][:parts]),
        "bias": 0.5 * torch.randn(rows),
        "gain": 1 + 0.3 * torch.randn(hidden),
        "pre": torch.rand(*tokens, n),
    }


def only(inputs, names):
    return {name: inputs[name] for name in names.split()}


def present(function, **options):
    return lambda **inputs: [t for t in function(**inputs, **options) if t is not None]


@pytest.mark.parametrize(
    "mixing",
    [
        DEFAULT,
        Mixing(iterations=1),
        Mixing(iterations=3, epsilon=0.05, norm_epsilon=0.3),
        Mixing(clamp_min=-0.5, clamp_max=1.0),
    ],
    ids=["default", "one_step", "large_epsilons", "clamped"],
)
@pytest.mark.parametrize("names", ["x phi alpha bias", "x phi alpha bias gain"])
def test_pre(backend, dtype, mixing, names):
    inputs = only(draw((2, 19), dtype=dtype), names)
    got = assert_matches(
        partial(mhc_pre, mixing=mixing, backend=backend), partial(plain_pre, mixing=mixing), inputs, dtype
    )
    assert [got[f"output {i}"].dtype for i in range(3)] == [dtype, torch.float32, torch.float32]


def test_the_clamp_passes_the_gradient_on_its_bounds(backend):
    inputs = only(draw(), "x phi alpha bias")
    inputs["phi"].zero_()
    inputs["bias"][8:12] = torch.tensor([-1.0, 1.0, -1.5, 1.5])
    run = partial(mhc_pre, mixing=Mixing(clamp_min=-1.0, clamp_max=1.0), backend=backend)
    assert (with_gradients(run, inputs)["gradient of bias"][8:12] != 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize("combined", [True, False])
def test_post(backend, dtype, combined):
    inputs = only(draw(dtype=dtype), "x comb y post") | ({} if combined else {"comb": None})
    assert_matches(partial(mhc_post, backend=backend), plain_post, inputs, dtype)


def test_a_transposed_comb_is_another_result(backend):
    inputs = only(draw(), "x comb y post")
    with pytest.raises(AssertionError):
        assert_matches(
            lambda comb, **rest: mhc_post(comb=comb.mT, **rest, backend=backend),
            plain_post,
            inputs,
            torch.float32,
        )


def test_the_final_collapse(backend, dtype):
    inputs = only(draw(dtype=dtype, parts=1), "x phi alpha bias")
    assert_matches(partial(mhc_collapse, backend=backend), plain_pre, inputs, dtype)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("tokens", "n", "hidden"), [(0, 4, 8), (1, 4, 2100), (70, 4, 64), (19, 3, 33), (5, 16, 20)]
)
def test_boundary(backend, dtype, shifted, tokens, n, hidden):
    if backend == "triton" and n > 8:
        n = 8  # the most that its kernels take
    interpret_only_if(backend, dtype == torch.bfloat16 or hidden < 100)
    inputs = draw((tokens,), n, hidden, dtype)
    if not shifted:
        del inputs["pre"]
    got = assert_matches(
        partial(mhc_boundary, backend=backend), plain_boundary, inputs, dtype, {"alpha": tokens**0.5}
    )
    assert sum(name.startswith("gradient") for name in got) == 8 + shifted


def test_streams_that_are_not_mixed_with_each_other(backend, dtype):
    inputs = draw(dtype=dtype, parts=2) | {"comb": None, "pre": None}
    mixing = Mixing(post_scale=1.5, post_epsilon=0.1)
    run = present(mhc_boundary, mixing=mixing, backend=backend)
    assert_matches(run, partial(plain_boundary, mixing=mixing), inputs, dtype)


@given(st.integers(1, 70), st.integers(2, 6), st.integers(1, 90), st.booleans())
@interpret_one_in(2)
def test_any_size(backend, tokens, n, hidden, shifted):
    torch.manual_seed(tokens)
    inputs = draw((tokens,), n, hidden + 1) | ({} if shifted else {"pre": None})
    assert_matches(
        partial(mhc_boundary, backend=backend), plain_boundary, inputs, torch.float32, {"alpha": 3.0}
    )


@pytest.mark.parametrize("output", range(5))
def test_a_missing_gradient_is_zero(backend, output):
    run = partial(mhc_boundary, backend=backend)
    assert_matches(
        lambda **k: run(**k)[output], lambda **k: plain_boundary(**k)[output], draw(), torch.float32
    )


def test_frozen_parameters_and_strided_operands(backend):
    inputs = {name: torch.stack((t, t), -1)[..., 0] for name, t in draw().items()}
    got = with_gradients(partial(mhc_boundary, **inputs, backend=backend), only(inputs, "x y"))
    want = with_gradients(plain_boundary, inputs, widen=True)
    for name in got:
        assert_near(got[name], want[name], TOLERANCE[torch.float32], name)


def test_error_is_no_larger_than_plain_torchs(backend, dtype):
    inputs = draw((512,), 4, 256, dtype) | {"pre": None}
    want = with_gradients(plain_boundary, inputs, widen=True)
    ours, stock = (
        with_gradients(partial(mhc_boundary, backend=backend), inputs),
        with_gradients(plain_boundary, inputs),
    )
    for name in want.keys() - {"gradient of alpha"}:  # three numbers, whose error is mostly luck
        noise = 2.5 if dtype == torch.float32 else 1.2
        assert relative_error(ours[name], want[name]) <= noise * relative_error(stock[name], want[name]), name


def test_autocast_changes_nothing_but_the_blocks_output(backend):
    inputs = draw()
    inputs["y"] = inputs["y"].bfloat16()
    run = partial(mhc_boundary, backend=backend)
    with torch.autocast("cpu", torch.bfloat16):
        got = with_gradients(run, inputs)
    torch.testing.assert_close(got, with_gradients(run, inputs), rtol=0, atol=0)


def test_a_nan_token_stays_in_its_own_row(backend):
    inputs = draw()
    inputs["x"][11, 2, 3] = math.nan
    for output in mhc_boundary(**inputs, backend=backend):
        assert output.flatten(1).isnan().any(1).nonzero().tolist() == [[11]]


def test_threads_do_not_change_the_result(cpu_build, dtype):
    assert_same_on_any_threads(partial(mhc_boundary, backend=cpu_build), draw((200,), 4, 300, dtype))


@pytest.mark.parametrize("shifted", [False, True])
def test_the_module_chains_from_a_first_block(backend, shifted):
    first, second = (HyperBoundary(24, shifted=shifted, backend=backend) for _ in range(2))
    x, y = torch.randn(2, 5, 4, 24), torch.randn(2, 5, 24)
    streams, pre, post, comb, block_input = first(x)
    assert torch.equal(streams, x)
    want = plain_collapse(x, torch.eye(4)[0] if shifted else pre, first.weight, DEFAULT)
    torch.testing.assert_close(block_input, want)
    want = plain_boundary(x, comb, y, post, *second.parameters(), pre=pre if shifted else None)
    torch.testing.assert_close(second(streams, y, pre, post, comb), want)
    with pytest.raises(ValueError, match="post and comb"):
        second(streams, y)


@pytest.mark.parametrize(
    ("operand", "change", "error", "message"),
    [
        ("x", lambda t: t[0, 0], ValueError, r"x must be .* \[\.\.\., n, D\]"),
        ("x", lambda t: t.long(), TypeError, "x has dtype"),
        ("x", lambda t: t.repeat(1, 5, 1), ValueError, "20 streams"),
        ("y", lambda t: t[:5], ValueError, "y has shape"),
        ("y", lambda t: None, TypeError, "y must be a tensor"),
        ("comb", lambda t: t[..., :3], ValueError, "comb has shape"),
        ("post", lambda t: t.to("meta"), ValueError, "post is on meta"),
        ("pre", lambda t: t[:, :2], ValueError, "pre has shape"),
        ("phi", lambda t: t.T, ValueError, r"phi has shape \[288, 24\]"),
        ("alpha", lambda t: t[:1], ValueError, "alpha has shape"),
        ("bias", lambda t: t[:8], ValueError, "bias has shape"),
        ("gain", lambda t: t[:8], ValueError, "gain has shape"),
    ],
)
def test_bad_input_is_named(operand, change, error, message):
    inputs = draw()
    with pytest.raises(error, match=message):
        mhc_boundary(**inputs | {operand: change(inputs[operand])})


@pytest.mark.parametrize(
    "switches", [{"iterations": 0}, {"clamp_min": 1.0, "clamp_max": 0.0}, {"epsilon": -1.0}]
)
def test_bad_switches_are_named(switches):
    with pytest.raises(ValueError, match=next(iter(switches))):
        Mixing(**switches)
