from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels._ops.attention import Attention
from tests.parity import assert_matches, assert_near, assert_same_on_any_threads


def attention(backend, **operands):
    return Attention(**operands).apply(backend).out


def plain(q, k, v, mask, causal, scale):
    mask = None if mask is None else mask[:, None]
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
    )


def draw(queries, keys, width, value_width, masking, dtype):
    mask = None
    if masking == "mask":
        mask = torch.rand(2, queries, keys) < 0.5
        mask[0, 0] = False  # a query that sees nothing
    return {
        "q": torch.randn(2, queries, 4, width).transpose(1, 2).to(dtype),
        "k": torch.randn(2, 2, keys, width).to(dtype),
        "v": torch.randn(2, 2, keys, value_width).to(dtype),
        "mask": mask,
        "causal": masking == "causal",
        "scale": 1.3 * width**-0.5,
    }


def floors(queries, keys, masking):
    """Where each query sees one key, the gradients of both are zero by cancellation."""
    return {"q": 0.5, "k": 0.5} if keys == 1 or (queries == 1 and masking == "causal") else {}


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
@pytest.mark.parametrize("sizes", [(1, 77, 64, 64), (3, 600, 20, 9), (70, 70, 64, 64), (300, 330, 21, 40)])
def test_matches_float64(backend, dtype, masking, sizes):
    inputs = draw(*sizes, masking, dtype)
    assert_matches(partial(attention, backend=backend), plain, inputs, dtype, floors(*sizes[:2], masking))


@given(*(st.integers(1, most) for most in (90, 150, 70, 70)), st.sampled_from(["none", "causal", "mask"]))
def test_any_size(backend, queries, keys, width, value_width, masking):
    torch.manual_seed(queries)
    inputs = draw(queries, keys, width, value_width, masking, torch.float32)
    assert_matches(
        partial(attention, backend=backend), plain, inputs, torch.float32, floors(queries, keys, masking)
    )


@pytest.mark.parametrize("queries", [1, 200])
def test_threads_do_not_change_the_result(cpu_build, queries):
    inputs = draw(queries, 200, 32, 32, "mask", torch.bfloat16)
    assert_same_on_any_threads(partial(attention, backend=cpu_build), inputs)


@pytest.mark.parametrize("operand", ["k", "mask"])
def test_an_operand_that_does_not_fit_is_named(backend, operand):
    inputs = draw(5, 6, 8, 8, "mask", torch.float32)
    with pytest.raises(ValueError, match=f"{operand} has shape"):
        attention(**inputs | {operand: inputs[operand][..., 1:]}, backend=backend)


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), (8, 1), (37, 1)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 1700), (16, 530), (20, 40)])
def test_sinks_with_any_sharing_of_a_long_cache(backend, heads, key_heads, queries, keys):
    q, sinks = 3 * torch.randn(2, heads, queries, 24), 3 * torch.randn(heads)
    k, v = torch.randn(2, key_heads, keys, 24 + 19).split([24, 19], -1)
    mask = torch.rand(2, queries, keys) < 0.7
    mask[1, :, : keys * 2 // 3] = False  # whole runs of keys are hidden
    operands = {"q": q, "k": k, "v": v, "mask": mask, "sinks": sinks, "causal": False, "scale": 0.3}
    scores = 0.3 * q.double() @ k.double().repeat_interleave(heads // key_heads, 1).mT
    scores = scores.masked_fill(~mask[:, None], -torch.inf)
    shares = torch.cat((scores, sinks[:, None, None].expand(2, -1, queries, 1)), -1).softmax(-1)[..., :-1]
    got = attention(backend, **operands)
    assert_near(got, shares @ v.double().repeat_interleave(heads // key_heads, 1), 2e-5)
    torch.set_num_threads(3)
    assert backend == "reference" or torch.equal(attention(backend, **operands), got)
