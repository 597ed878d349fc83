import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels import Routing, route
from tests.gpu.interpreter import NO_FALLBACK, interpret_only_if
from tests.parity import assert_matches, assert_same_on_any_threads

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]
SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda z: functional.softplus(z).sqrt(),
}


def expected_choice(logits, routing, bias):
    """Token by token, in float64."""
    z = logits.double()
    choice = (z if routing.select_on_logits else SCORES[routing.score](z)) + bias
    picks = []
    for values in choice.tolist():
        if routing.top_groups:
            size = len(values) // routing.groups
            ratings = [
                sum(sorted(values[g * size : (g + 1) * size])[-routing.group_top :])
                for g in range(routing.groups)
            ]
            kept = sorted(range(routing.groups), key=lambda g: -ratings[g])[: routing.top_groups]
            values = [v if e // size in kept else routing.group_fill for e, v in enumerate(values)]
        picks.append(sorted(range(len(values)), key=lambda e: -values[e])[: routing.top_k])
    return torch.tensor(picks, dtype=torch.int64).view(len(logits), routing.top_k)


def expected_weights(logits, indices, routing):
    picked = SCORES[routing.score](logits).gather(1, indices)
    if routing.normalize:
        picked = picked / (picked.sum(-1, keepdim=True) + routing.epsilon).clamp(min=routing.min_sum)
    return routing.scale * picked


def check(logits, routing, backend, want_indices, **steering):
    run = partial(route, routing=routing, backend=backend, **steering)
    weights, indices = run(logits)
    assert weights.dtype == logits.dtype
    if backend == "ascend":  # its operator has no rule for ties, so their order is free
        assert torch.equal(indices.sort().values, want_indices.sort().values)
    else:
        assert torch.equal(indices, want_indices)
    oracle = partial(expected_weights, indices=indices, routing=routing)
    assert_matches(lambda logits: run(logits)[0], oracle, {"logits": logits}, logits.dtype, {"logits": 0.2})


def needs_a_rule_for_ties(backend):
    if backend == "ascend":
        pytest.skip("torch_npu documents no rule for ties")


ROUTINGS = {
    "normalized": {"top_k": 4, "scale": 2.5},
    "raw": {"top_k": 3, "normalize": False, "scale": 1.5},
    "one": {"top_k": 1, "normalize": False, "scale": 1.5},
    "one_normalized": {"top_k": 1},
    "all": {"top_k": 24},
    "groups": {"top_k": 4, "groups": 4, "top_groups": 2},
    "groups_by_maximum": {"top_k": 4, "groups": 3, "top_groups": 1, "group_top": 1, "group_fill": 0.0},
    "on_logits": {"top_k": 2, "select_on_logits": True},
    "floored_sum": {"top_k": 2, "min_sum": 1.3, "epsilon": 0.01},
}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("name", ROUTINGS)
def test_matches_float64(backend, dtype, score, name):
    interpret_only_if(backend, dtype == torch.float32 or name in ("normalized", "groups"))
    routing = Routing(score=score, **ROUTINGS[name])
    logits = (2 * torch.randn(67, 24)).to(dtype)
    bias = 7 + 0.2 * torch.rand(24)  # a narrow band far from zero exposes a cast to bf16
    check(logits, routing, backend, expected_choice(logits, routing, bias), bias=bias)


@given(st.integers(0, 40), st.integers(1, 300), st.integers(1, 12), st.sampled_from(list(SCORES)))
def test_any_size(backend, tokens, experts, top_k, score):
    torch.manual_seed(tokens)
    routing = Routing(top_k=min(top_k, experts), score=score)
    logits = torch.randn(experts, tokens).T  # not contiguous
    check(logits, routing, backend, expected_choice(logits, routing, 0))


@pytest.mark.parametrize("with_text_bias", [True, False])
def test_vision_tokens_take_the_vision_bias(backend, with_text_bias):
    routing, logits = Routing(top_k=3, score="sqrtsoftplus"), torch.randn(33, 16)
    bias, vision_bias, mask = torch.randn(16) * with_text_bias, torch.randn(16), torch.rand(33) < 0.5
    steering = {"bias": bias if with_text_bias else None, "vision_bias": vision_bias}
    by_token = torch.where(mask[:, None], vision_bias, bias)
    check(logits, routing, backend, expected_choice(logits, routing, by_token), vision_mask=mask, **steering)
    check(logits, routing, backend, expected_choice(logits, routing, bias), **steering)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_hash_routing_may_repeat_an_expert(backend, dtype, id_dtype):
    table, ids = torch.randint(5, (50, 4), dtype=id_dtype), torch.randint(50, (21,), dtype=id_dtype)
    routing = Routing(top_k=4, score="sqrtsoftplus", scale=1.5)
    check(torch.randn(21, 5).to(dtype), routing, backend, table[ids].long(), hash_table=table, token_ids=ids)


def test_ties_go_to_the_lower_id(backend):
    needs_a_rule_for_ties(backend)
    logits = torch.zeros(1, 40)
    logits[0, [35, 17]] = 1
    assert route(logits, Routing(top_k=4), backend=backend)[1].tolist() == [[17, 35, 0, 1]]


def test_rounded_scores_choose_as_a_16_bit_gate_does(backend):
    needs_a_rule_for_ties(backend)
    logits = torch.tensor([[6.0, 6.0625, 0.0]], dtype=torch.bfloat16)  # one sigmoid in bf16, two in fp32
    for rounded, winner in ((False, 1), (True, 0)):
        routing = Routing(top_k=1, score="sigmoid", round_scores=rounded)
        assert route(logits, routing, backend=backend)[1].item() == winner


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("name", ["normalized", "groups", "all"])
def test_non_finite_logits_give_valid_ids_and_nan_stays_visible(backend, score, name):
    routing, logits = Routing(score=score, **ROUTINGS[name]), torch.randn(5, 24)
    logits[0], logits[1, 7], logits[2], logits[3] = math.nan, math.nan, math.inf, -math.inf
    weights, indices = route(logits, routing, backend=backend)
    for row in indices.tolist():
        assert len(set(row)) == routing.top_k and set(row) <= set(range(24))
    assert weights[:2].isnan().any(1).all() and weights[4].isfinite().all()


def test_a_score_that_underflows_has_a_zero_gradient(backend):
    logits = torch.tensor([[-200.0, 1.0, 30.0]], requires_grad=True)
    weights, _ = route(logits, Routing(top_k=3, score="sqrtsoftplus", normalize=False), backend=backend)
    weights.sum().backward()
    assert logits.grad[0, 0] == 0
    assert logits.grad[0, 2].item() == pytest.approx(0.5 / math.sqrt(30))


def test_threads_do_not_change_the_result(cpu_build):
    routing = Routing(top_k=6)
    inputs = {"logits": torch.randn(1500, 64)}
    assert_same_on_any_threads(lambda logits: route(logits, routing, backend=cpu_build)[0], inputs)


TABLE, IDS = torch.zeros(10, 2, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(8)}, ValueError, r"logits has shape \[8\]"),
        ({"logits": torch.zeros(3, 8, dtype=torch.int64)}, TypeError, "logits has dtype torch.int64"),
        ({"logits": [[1.0]]}, TypeError, "logits must be a tensor"),
        ({"routing": Routing(top_k=9)}, ValueError, "top_k is 9, but there are only 8"),
        ({"routing": Routing(top_k=2, groups=3, top_groups=1)}, ValueError, "do not split into 3"),
        ({"routing": Routing(top_k=3, groups=4, top_groups=1)}, ValueError, "hold only 2 experts"),
        ({"routing": 2}, TypeError, "routing must be"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias has shape \[7\]"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias is on meta"),
        ({"vision_mask": torch.zeros(3)}, TypeError, "vision_mask has dtype"),
        ({"hash_table": TABLE}, ValueError, "needs both"),
        ({"hash_table": TABLE, "token_ids": IDS + 10}, ValueError, "token id 10"),
        ({"hash_table": TABLE, "token_ids": IDS - 1}, ValueError, "token id -1"),
        ({"hash_table": TABLE + 8, "token_ids": IDS}, ValueError, "expert id 8"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
        ({"backend": "fast"}, ValueError, "unknown backend 'fast'"),
    ],
)
def test_bad_input_is_named(backend, changes, error, message):
    with pytest.raises(error, match=message):
        route(**{"logits": torch.zeros(3, 8), "routing": Routing(top_k=2), "backend": backend} | changes)


@pytest.mark.parametrize(
    "switches", [{"top_k": 0}, {"top_k": 2.0}, {"score": "tanh"}, {"scale": math.nan}, {"top_groups": 2}]
)
def test_bad_switches_are_named(switches):
    with pytest.raises(ValueError, match=next(iter(switches))):
        Routing(**{"top_k": 2} | switches)
