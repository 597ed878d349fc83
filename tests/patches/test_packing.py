"""Examples that lie end to end in one row."""

import itertools

import pytest
import torch
from transformers import DynamicCache

import hmc_hf
from tests.model_parity import assert_same, patch, tokens, train_step, twins

LENGTHS = [5, 1, 0, 37, 3, 18]
OFFSETS = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def results(model, run):
    model.zero_grad()
    logits = run(tokens(1, sum(LENGTHS)))
    (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    return {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def one_by_one(model):
    return results(
        model, lambda ids: torch.cat([model(one).logits for one in ids.split(LENGTHS, 1) if one.numel()], 1)
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "call",
    [
        {},
        {"position_ids": POSITIONS},
        {"position_ids": torch.arange(64)[None]},
        {"attention_mask": torch.ones(1, 64)},
    ],
    ids=["offsets_alone", "restarting_positions", "running_positions", "full_mask"],
)
def test_each_v4_example_gets_what_it_gets_alone(backend, call):
    stock, patched = twins("deepseek_v4", backend=backend)
    got = results(patched, lambda ids: patched(ids, cu_seq_lens_q=OFFSETS, **call).logits)
    assert_same(got, one_by_one(stock))


def test_stock_lets_them_see_each_other():
    stock, _ = twins("deepseek_v4")
    got = results(
        stock, lambda ids: stock(ids, cu_seq_lens_q=OFFSETS, position_ids=POSITIONS, use_cache=False).logits
    )
    assert not torch.allclose(got["logits"], one_by_one(stock)["logits"], atol=1e-3)


def test_they_stay_apart_when_a_call_falls_back():
    stock, patched = twins("deepseek_v4")
    with pytest.warns(hmc_hf.FallbackWarning, match="output_attentions"):
        got = results(patched, lambda ids: patched(ids, cu_seq_lens_q=OFFSETS, output_attentions=True).logits)
    assert_same(got, one_by_one(stock))


def test_restarting_positions_alone_give_stocks_result():
    stock, patched = twins("deepseek_v4")
    assert_same(*(train_step(model, tokens(1, 64), position_ids=POSITIONS) for model in (patched, stock)))


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa", "glm5_next"])
def test_other_families_pack_as_stock_does(model_type):
    """Without flash-linear-attention, stock's recurrence runs on through the boundaries. Ours restarts."""
    stock, patched = twins(model_type)
    patch(patched, backend="cpu", linear_attention=False)
    offsets = OFFSETS.unique()
    call = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "position_ids": POSITIONS}
    assert_same(*(train_step(model, tokens(1, 64), **call) for model in (patched, stock)))


@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32", "qwen3_next"])
@pytest.mark.parametrize("offsets", [[0, 5, 70], [2, 5, 64], [0, 9, 5, 64]])
def test_lengths_that_do_not_add_up_are_named(model_type, offsets):
    with pytest.raises(ValueError, match=r"cu_seq_lens_q is .* end at 64"):
        twins(model_type)[1](tokens(1, 64), cu_seq_lens_q=torch.tensor(offsets), use_cache=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: {"input_ids": tokens(2, 32)}, "one row"),
        (lambda model: {"cache": DynamicCache(config=model.config)}, "cannot go with cu_seq_lens_q"),
        (lambda model: {"attention_mask": (POSITIONS > 0).long()}, "mask that hides tokens"),
        (lambda model: {"cu_seq_lens_q": torch.tensor([0, 5, 60])}, "end at 64"),
    ],
)
def test_what_cannot_go_with_packing_is_named(call, message):
    _, patched = twins("deepseek_v4")
    with pytest.raises(ValueError, match=message):
        patched(**{"input_ids": tokens(1, 64), "cu_seq_lens_q": OFFSETS} | call(patched))
