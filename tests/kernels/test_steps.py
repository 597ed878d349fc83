"""The recorder and the small kernels of a decoding step, against torch's own operators."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels._core.decode import values
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.records import map_tensors
from hmc_kernels._ops.compress import Compress
from hmc_kernels._ops.linear import BatchedLinear, Projected
from hmc_kernels._ops.quantize import quantize
from hmc_kernels._ops.scale_search import quantize_with_search
from hmc_kernels._steps.recorder import NoStageError, Recorder
from hmc_kernels._steps.stages import StageList
from tests.parity import assert_near

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def recorded(function, *inputs):
    """The function as a launch. It is recorded on other values than it will be given."""
    recorder = Recorder("cpu")
    own = [recorder.add_input(torch.ones_like(x)) for x in inputs]
    with torch.no_grad(), recorder.recording(), recorder.attempt():
        out = function(*own)
    stages = StageList(recorder, [(out, len(recorder.launches))])

    def launch(*given):
        for mine, x in zip(own, given, strict=True):
            mine.copy_(x)
        stages.launch(range(len(recorder.launches)))
        return stages.placed(out)

    return launch


FUNCTIONS = {
    "arithmetic": lambda x, y: (x + y) * 0.3 - y[..., :1] / (x * x + 1),
    "activations": lambda x, y: functional.silu(x) + x.sigmoid() * y.tanh() - functional.relu(-x),
    "smooth": lambda x, y: functional.gelu(x, approximate="tanh") + functional.softplus(y) + x.exp(),
    "roots": lambda x, y: (x**2 + 1).rsqrt() + (y * y + 2).sqrt().log() + (y * y + 1).reciprocal(),
    "waves": lambda x, y: x.cos() * y.sin() + x.floor(),
    "clamps": lambda x, y: x.clamp(-0.5, 0.7) + y.clamp(max=0.2) + (x * 1).clamp_(min=0.1).mul_(y),
    "copies": lambda x, y: torch.cat(
        (x[..., 1::2], -y.flatten(1)[:, None, : x.shape[2]].expand_as(x)), -1
    ).mT.contiguous(),
    "stack": lambda x, y: torch.stack((x, y), -1).flatten(2).repeat_interleave(2, 1).float(),
    "layer_norm": lambda x, y: functional.layer_norm(x, x.shape[2:], y[0, 0], y[0, -1]),
    "rms": lambda x, y: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.1).to(x.dtype),
    "products": lambda x, y: functional.linear(x, y[0], y[0, :, 0].contiguous()) @ y[-1],
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_operators_as_stages(cpu_build, dtype, name, inference):
    x, y = torch.randn(2, 2, 3, 533).to(dtype)
    with torch.inference_mode(inference):
        got = recorded(FUNCTIONS[name], x, y)(x, y)
    want = FUNCTIONS[name](x, y)
    assert got.dtype == want.dtype
    assert_near(got, FUNCTIONS[name](x.double(), y.double()), TOLERANCES[dtype])


@given(st.lists(st.integers(1, 19), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_any_broadcast_and_strides(cpu_build, shape, random):
    order = random.sample(range(len(shape)), len(shape))
    x = torch.empty_permuted(shape, order).normal_()
    y = torch.randn([random.choice((1, size)) for size in shape][random.randrange(len(shape)) :])
    assert torch.equal(recorded(torch.mul, x, y)(x, y), x * y)


def test_integers_are_exact(cpu_build):
    def function(x, y):
        return ((x + 2**30) * y - 7).clamp(min=2**31 + 1) + y.int()

    x, y = torch.randint(2**20, (2, 9))
    assert torch.equal(recorded(function, x, y)(x, y), function(x, y))


def test_an_embedding_names_an_id_out_of_range(cpu_build):
    ids, table = torch.tensor([[4, 0]]), torch.randn(5, 7)
    launch = recorded(functional.embedding, ids, table)
    assert torch.equal(launch(ids, table), table[ids])
    with pytest.raises(ValueError, match="id 5 is out of range"):
        launch(ids + 1, table)


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x[0].item(), "reads a tensor's value"),
        (lambda x: x * x.tolist()[0], "with tolist"),
        (lambda x: x + 1 if x[0] else x, "reads a tensor's value"),
        (lambda x: x + torch.rand(3), "calls rand"),
        (lambda x: x.cumsum(0), "calls cumsum"),
        (lambda x: x.add(x, alpha=2), "in a form that has no stage"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.long(), "does not give integers"),
        (lambda x: x.mul_(2), "on a tensor that it was given"),
        (lambda x: torch.zeros(3).add_(x), "on a tensor that it was given"),
        (lambda x: x + OUTSIDE, "neither a weight nor computed"),
    ],
)
def test_what_a_launch_could_not_repeat_is_refused(function, reason):
    with pytest.raises(NoStageError, match=reason):
        recorded(function, torch.ones(3))


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 2), st.integers(1, 21), st.integers(0, 99))
def test_the_compressor_at_any_place_in_a_group(cpu_build, tokens, ratio, halves, width, seed):
    torch.manual_seed(seed)
    kv, gate = torch.randn(2, 3, tokens, halves * width)
    tail, counts = torch.randn(3, halves * ratio, 2 * halves * width), torch.randint(3 * ratio, (3,))
    call = Compress(
        kv=kv, gate=4 * gate, position_bias=torch.randn(ratio, halves * width), counts=counts, tail=tail
    )
    call.check()
    got, want = (map_tensors(torch.Tensor.normal_, call.outputs()) for _ in range(2))
    BACKENDS["cpu"].run(call, got), call.reference(want)
    torch.testing.assert_close(vars(got), vars(want))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [1, 6, 11])
@pytest.mark.parametrize("format", ["mxfp8", "uint4_bfloat16", "uint8_float16"])
def test_each_heads_rows_of_a_packed_weight(cpu_build, format, tokens, transposed):
    plain = torch.randn(3 * 40, 64)
    packed = (
        quantize(plain)
        if format == "mxfp8"
        else quantize_with_search(plain, format, zero_points="4" in format)
    )
    stack, want = packed.by_head(3, slice(16, None)), values(packed, torch.float64).view(3, 40, 64)[:, 16:]
    stack, want = (stack.mT, want.mT) if transposed else (stack, want)
    x = torch.randn(3, tokens, want.shape[2])
    BACKENDS["cpu"].run(
        BatchedLinear(x=x, weight=stack), out := Projected(y=torch.empty(3, tokens, want.shape[1]))
    )
    assert_near(out.y, x.double() @ want.mT, 2e-5)
