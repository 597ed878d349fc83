"""Every family, against stock transformers."""

from pathlib import Path

import pytest
import torch

import hmc_hf
from hmc_patches.families.architectures import NOT_LAUNCHED, PARTLY_LAUNCHED
from hmc_patches.families.moe import FAMILIES
from hmc_patches.families.specs import Stock
from tests import tiny_models
from tests.model_parity import assert_same, generate, padded, patch, rows, tokens, train_step, twins
from tests.parity import relative_error

TABLE = {family.model_type: family for family in FAMILIES}
every_family = pytest.mark.parametrize("model_type", sorted(tiny_models.MODEL_TYPES))


def is_patched(classes):
    return bool(classes) and not any(isinstance(row, Stock) for row in classes.values())


def test_the_table_covers_the_families():
    assert sorted(TABLE) == sorted(tiny_models.MODEL_TYPES)
    experts = sum(is_patched(family.experts) for family in FAMILIES)
    gates = sum(is_patched(family.gates) for family in FAMILIES)
    assert (len(TABLE), experts, gates) == (77, 71, 69)
    readme = " ".join((Path(__file__).parents[2] / "README.md").read_text().split())
    assert f"the experts of {experts} and the gates of {gates} are fused" in readme


@every_family
def test_it_is_patched_as_the_table_says_and_stays_the_same_model(model_type, launches):
    stock, patched = twins(model_type)
    want = train_step(stock)
    assert_same(train_step(patched), want)
    family = TABLE[model_type]
    for kind, classes, kernel in (("gate", family.gates, "route"), ("experts", family.experts, "moe")):
        found = rows(patched, kind)
        assert {type(patched.get_submodule(row.module)).__name__ for row in found} == set(classes)
        for row in found:
            assert (row.patched, row.backend) == ((True, "cpu") if is_patched(classes) else (False, None))
            assert row.patched or row.reason
        assert bool(launches[kernel]) == bool(launches[f"{kernel}_backward"]) == is_patched(classes)

    assert_same(generate(patched, **padded(9)), generate(stock, **padded(9)))
    whole, *called = hmc_hf.patch_report(patched).decoding
    assert (whole.patched, bool(called)) == (model_type not in NOT_LAUNCHED, model_type in PARTLY_LAUNCHED)
    assert bool(launches["step"]) == whole.patched == (whole.reason is None)

    got = train_step(patch(patched.train(), backend="cpu", fused_loss=True))
    assert_same({"logits": want["logits"]} | got, want)
    assert bool(launches["cross_entropy"]) == (model_type != "ergo")  # its head is no plain Linear


@every_family
def test_each_bf16_module_gives_stocks_result_on_stocks_input(model_type):
    """Whole models cannot be compared in bf16, where one rounding sends a token to another expert."""
    stock, patched = twins(model_type, torch.bfloat16)
    calls = []
    for row in rows(patched, "gate", "experts"):
        if row.patched:
            stock.get_submodule(row.module).register_forward_hook(
                lambda _, args, kwargs, out, row=row: calls.append((row, args, kwargs, out)), with_kwargs=True
            )
    with torch.no_grad():
        stock.eval()(input_ids=tokens(), use_cache=False)
        kinds = {"gate": TABLE[model_type].gates, "experts": TABLE[model_type].experts}
        assert {row.kind for row, *_ in calls} == {kind for kind in kinds if is_patched(kinds[kind])}
        for row, args, kwargs, want in calls:
            got = patched.eval().get_submodule(row.module)(*args, **kwargs)
            if row.kind == "experts":
                assert got.dtype == want.dtype and relative_error(got, want.double()) < 0.02
                continue
            assert [(t.dtype, t.shape) for t in got] == [(t.dtype, t.shape) for t in want]
            assert relative_error(got[0], want[0].double()) < 0.005
            ours, theirs = (torch.zeros(g[0].shape).scatter_add(1, g[2], g[1].float()) for g in (got, want))
            agree = ((ours - theirs).abs() <= 0.02 * theirs.amax(1, keepdim=True)).all(1)
            assert agree.float().mean() > 0.9  # the rest are ties, which torch breaks as it likes


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v4", "gpt_oss", "granitemoe", "nemotron_h"])
def test_every_backend_and_build(model_type, backend):
    stock, patched = twins(model_type, backend=backend)
    ids = tokens(1, 52)  # long enough for the fused attention
    assert_same(train_step(patched, ids), train_step(stock, ids))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 1}),
        ("qwen3_moe", {"norm_topk_prob": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"norm_topk_prob": False, "n_group": 4, "topk_group": 2}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid"}),
        ("laguna", {"moe_router_logit_softcapping": 1.0}),
        ("lfm2_moe", {"use_expert_bias": False}),
    ],
)
def test_config_switches(model_type, overrides):
    stock, patched = twins(model_type, **overrides)
    assert all(row.patched for row in rows(patched, "gate", "experts"))
    assert_same(train_step(patched), train_step(stock))


def test_an_activation_that_we_lack_stays_stock_with_its_name():
    stock, patched = twins("qwen3_moe", hidden_act="mish")
    assert all(not row.patched and "Mish" in row.reason for row in rows(patched, "experts"))
    assert_same(train_step(patched), train_step(stock))


def test_a_switch_that_changes_after_patching_is_followed():
    stock = tiny_models.build("deepseek_v3")
    patched = patch(tiny_models.build("deepseek_v3"))
    before = train_step(patched)["logits"]
    for model in (stock, patched):
        gate = model.model.layers[1].mlp.gate
        gate.top_k, gate.routed_scaling_factor = 3, 4.0
    after = train_step(patched)
    assert not torch.allclose(after["logits"], before, atol=1e-3)
    assert_same(after, train_step(stock))
