"""`patch_model(mxfp8=True)`."""

import copy

import peft
import pytest
import torch

import hmc_hf
from tests import tiny_models
from tests.kernels.test_mxfp8_training import linear_oracle
from tests.model_parity import assert_same, patch, rows, tokens, train_step
from tests.parity import assert_near, relative_error


def in_mxfp8(model):
    return {row.module for row in hmc_hf.patch_report(model).rows if row.precision == "mxfp8 training"}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("granitemoe", {}),
        ("gpt_oss", {}),
        (
            "deepseek_v4",
            {"index_topk": 64, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]},
        ),
        ("qwen3_moe", {"hidden_size": 72, "moe_intermediate_size": 52}),
    ],
)
def test_a_step_is_near_stocks_and_the_weights_stay(model_type, overrides, launches):
    # Every token takes every expert and every key, since rounding would otherwise change its choice.
    stock = tiny_models.build(model_type, num_hidden_layers=1, num_experts_per_tok=8, **overrides)
    model, ids = copy.deepcopy(stock), tokens(3, 37)
    weights = list(model.parameters())
    got, want = train_step(patch(model, mxfp8=True), ids), train_step(stock, ids)
    assert got.keys() == want.keys() and launches["quantize"] and launches["moe_backward"]
    assert all(
        a is b and torch.equal(a, c)
        for a, b, c in zip(weights, model.parameters(), stock.parameters(), strict=True)
    )
    assert got["loss"].item() == pytest.approx(want["loss"].item(), rel=0.01)
    whole = [
        torch.cat([step[name].flatten() for name in want if name not in ("loss", "logits")])
        for step in (got, want)
    ]
    assert 0.01 < relative_error(*whole) < 0.2
    assert_same(train_step(hmc_hf.unpatch_model(model), ids), want)


def test_each_reported_linear_layer_computes_in_mxfp8_and_no_other():
    model = patch(
        tiny_models.build("deepseek_v32"), mxfp8=True, mxfp8_skip=["layers.0", "o_proj"], dense=False
    )
    chosen = in_mxfp8(model)
    assert {"model.layers.1.self_attn.q_a_proj", "model.layers.1.mlp.experts"} <= chosen
    assert not any(
        part in name for name in chosen for part in ("layers.0", "o_proj", "indexer", "lm_head", "kv_b")
    )
    for row in rows(model, "linear"):
        layer = model.get_submodule(row.module)
        x = torch.randn(5, layer.in_features)
        want = linear_oracle(x, layer.weight, 0) if row.module in chosen else x @ layer.weight.T
        assert_near(layer(x), want, 1e-5, row.module)


def test_the_report_says_why_a_layer_keeps_its_precision():
    model = patch(tiny_models.build("afmoe"), mxfp8=True, mxfp8_skip="layers.3.mlp.experts")
    reasons = {row.module: row.reason for row in rows(model, "linear", "experts")}
    assert reasons["lm_head"] == "in high precision: it is an output head"
    assert reasons["model.layers.1.mlp.router.gate"] == "in high precision: it belongs to a gate"
    assert reasons["model.layers.3.mlp.experts"] == "in high precision: it was named to be skipped"
    assert "cpu, mxfp8 training" in repr(hmc_hf.patch_report(model))
    assert not in_mxfp8(patch(model))


def test_training_lowers_the_loss_as_high_precision_does():
    losses, ids = [], tokens(4, 32)
    for mxfp8 in (False, True):
        model = patch(tiny_models.build("qwen3_moe", num_hidden_layers=2), mxfp8=mxfp8)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        for _ in range(15):
            with torch.autocast("cpu"):
                loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and losses[1] < 4.5


def test_checkpointing_and_compiling_change_nothing():
    model = patch(tiny_models.build("qwen3_moe", num_hidden_layers=1), mxfp8=True)
    want = train_step(model)
    other = copy.deepcopy(model)
    other.compile(backend="aot_eager", fullgraph=True)
    assert_same(train_step(other), want)
    model.gradient_checkpointing_enable()
    assert_same(train_step(model), want)


def test_adapters_keep_their_precision():
    model = peft.get_peft_model(tiny_models.build("qwen3_moe"), peft.LoraConfig(target_modules=["q_proj"]))
    chosen = in_mxfp8(patch(model, mxfp8=True))
    assert any(name.endswith("q_proj.base_layer") for name in chosen) and not any(
        "lora" in name for name in chosen
    )


def test_bad_options():
    model = tiny_models.build("qwen3_moe")
    with pytest.raises(ValueError, match="set mxfp8=True"):
        hmc_hf.patch_model(model, mxfp8_skip=["o_proj"])
    with pytest.raises(ValueError, match="no module matches 'oproj'"):
        hmc_hf.patch_model(model, mxfp8=True, mxfp8_skip=["oproj"])
    with pytest.warns(hmc_hf.FallbackWarning, match="mxfp8=True has no effect"):
        hmc_hf.patch_model(model, mxfp8=True, mxfp8_skip=["layers"])
