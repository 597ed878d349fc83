"""PEFT's LoRA on a patched model, beside the same adapters on a stock one."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
import transformers
from peft.tuners.lora.layer import ParamWrapper

import hmc_hf
from tests import tiny_models
from tests.model_parity import (
    TOLERANCE,
    assert_rounds_as_stock,
    assert_same,
    generate,
    patch,
    rows,
    tokens,
    train_step,
)
from tests.parity import assert_near

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def config(stacks=STACKS, modules=(), r=4, **options):
    return peft.LoraConfig(
        r=r, target_modules=list(modules), target_parameters=stacks, init_lora_weights=False, **options
    )


def adapt(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**options))


def twins(model_type="qwen3_moe", **options):
    stock = tiny_models.build(model_type)
    model = adapt(patch(copy.deepcopy(stock), backend="cpu"), **options)
    return adapt(stock, **options), model


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=tokens()).logits


@pytest.fixture
def whole_updates(monkeypatch):
    """The names of the parameters that PEFT has updated whole."""
    names, register = [], torch.nn.utils.parametrize.register_parametrization

    def noting(module, name, *args):
        names.append(name)
        return register(module, name, *args)

    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", noting)
    return names


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "deepseek_v4", "granitemoe"])
def test_gradients_with_adapters_on_routed_and_shared_experts_and_gates(
    model_type, patch_first, whole_updates, launches
):
    gate = "router.weight" if model_type in ("gpt_oss", "granitemoe") else "gate.weight"
    options = {"stacks": [*STACKS, gate], "modules": ["q_proj", "q_a_proj", "gate_proj", "up_proj"]}
    stock, model = adapt(tiny_models.build(model_type), **options), tiny_models.build(model_type)
    model = adapt(patch(model), **options) if patch_first else patch(adapt(model, **options))
    got = train_step(model)
    assert set(whole_updates) == {"weight"} and launches["moe"] == launches["moe_backward"] > 0
    assert_same(got, train_step(stock))
    assert all(grad.any() for name, grad in got.items() if "experts" in name)
    assert model.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("patch_first", [False, True])
def test_no_fused_path_skips_an_adapter(patch_first, launches):
    options = {"stacks": [*STACKS, "gate.weight"], "modules": ["q_proj", "v_proj"]}
    stock, model = adapt(tiny_models.build("qwen3_moe"), **options), tiny_models.build("qwen3_moe")
    if patch_first:
        model = adapt(patch(model, backend="cpu"), **options)
    else:
        model = patch(adapt(model, **options), backend="cpu")
    got = train_step(model)
    assert_same(got, train_step(stock))
    assert len(got) == 2 + 4 * 10 and all(t.any() for t in got.values())
    assert launches["moe"] == launches["route"] == 4


def test_experts_without_a_gate():
    stock, model = twins("nemotron_h", stacks=["experts.up_proj", "experts.down_proj"])
    assert_same(train_step(model), train_step(stock))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_attached_merged_and_reloaded_agree_where_a_stack_is_square(model_type, tmp_path):
    """Then swapped factors would still have the right shapes."""
    sizes = {"intermediate_size": 32, "hidden_size": 64}
    sizes |= {"moe_intermediate_size": 32} if model_type == "qwen3_moe" else {}
    base = tiny_models.build(model_type, **sizes)
    base.save_pretrained(tmp_path / "base")
    model = adapt(patch(copy.deepcopy(base)))
    want = logits(model)
    assert (want - logits(base)).abs().max() > 0.01
    model.save_pretrained(tmp_path / "adapter")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_near(logits(peft.PeftModel.from_pretrained(stock, tmp_path / "adapter")), want, TOLERANCE)
    assert_near(logits(model.merge_and_unload()), want, TOLERANCE)


def test_disabled_merged_and_several_adapters(whole_updates):
    def visit(model):
        torch.manual_seed(1)
        model.add_adapter("other", config(r=3, lora_alpha=5, use_rslora=True))
        with model.disable_adapter():
            results = {"disabled": logits(model)}
        model.merge_adapter()
        results["merged"] = logits(model)
        model.unmerge_adapter()
        model.base_model.set_adapter(["default", "other"])
        return results | train_step(model.train())

    stock, model = twins()
    got = visit(model)
    assert not whole_updates and sum("other" in name for name in got) == 4 * len(rows(model, "experts"))
    assert_same(got, visit(stock))


def test_decoding_and_checkpointing():
    stock, model = twins()
    assert_same(generate(model, tokens(1, 5)), generate(stock, tokens(1, 5)))
    want = train_step(stock.train())
    model.train().activation_checkpointing_enable()
    assert_same(train_step(model), want)


def test_autocast():
    stock = tiny_models.build("qwen3_moe", num_experts_per_tok=8)
    model = adapt(patch(copy.deepcopy(stock), backend="cpu"))
    assert_rounds_as_stock(model, adapt(stock))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("cause", ["a hook", "another method", "another function"])
def test_a_fallback_keeps_the_adapter_and_is_reported(model_type, cause):
    stock, model = twins(model_type)
    experts = model.get_submodule(rows(model, "experts")[0].module)
    if cause == "a hook":
        experts.act_fn = torch.nn.SiLU()
        experts.act_fn.register_forward_hook(lambda *_: None)
    else:
        eager = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS["batched_mm"]
        experts.forward = eager.__get__(experts) if cause == "another method" else partial(eager, experts)
    with pytest.warns(hmc_hf.FallbackWarning, match="has a hook|builds the whole updated"):
        assert_same(train_step(model), train_step(stock))
    assert rows(model, "experts")[0].patched == (
        cause == "another function"
    )  # which may be a wrapper of ours


def test_only_wrappers_of_patched_experts_change_and_unpatching_restores_them():
    def classes(model):
        return {type(module) for module in model.modules() if isinstance(module, ParamWrapper)}

    stock, model = twins()
    assert classes(stock) == {ParamWrapper} != classes(model)
    assert_near(logits(pickle.loads(pickle.dumps(model))), logits(stock), TOLERANCE)
    assert classes(hmc_hf.unpatch_model(model)) == {ParamWrapper}
    assert torch.equal(logits(model), logits(stock))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_dropout": 0.5}, {"lora_bias": True}])
def test_adapters_on_bfloat16_linear_layers_keep_no_float32_input(options):
    def layer(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config(None, ["q_proj"], **options))
        return model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")

    def results(module, x):
        kept = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            out = module(x)
        grads = torch.autograd.grad(
            out.square().sum(), [x, *(p for p in module.parameters() if p.requires_grad)]
        )
        return [out, *grads], any(t.dtype == torch.float32 and t.numel() == x.numel() for t in kept)

    base = tiny_models.build("qwen3_moe", torch.bfloat16, attention_bias=True)
    x = torch.randn(3, 17, base.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    (got, widened), (want, _) = results(layer(patch(copy.deepcopy(base))), x), results(layer(base), x)
    assert widened == bool(options)
    for ours, stocks in zip(got, want, strict=True):
        assert ours.dtype == stocks.dtype
        assert_near(ours, stocks, 0.02)


@pytest.mark.sweep
def test_it_compiles_whole():
    stock = tiny_models.build("qwen3_moe", num_hidden_layers=1)
    model, stock = adapt(patch(copy.deepcopy(stock), backend="cpu")), adapt(stock)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same(train_step(model), train_step(stock))
