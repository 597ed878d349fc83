"""Layers of the gated delta rule and of Mamba-2, and the gates around them, against stock transformers."""

import copy
import importlib
import io
import warnings

import pytest
import torch
from torch import nn
from transformers import DynamicCache

import hmc_hf
from hmc_hf._finetune import packing_probe
from hmc_hf._finetune.batches import boundaries
from hmc_patches.families.architectures import LINEAR_ATTENTION
from hmc_patches.families.specs import Stock
from hmc_patches.modules import linear_attention, sigmoid_gates
from tests import tiny_models
from tests.kernels.test_linear_attention import oracle
from tests.model_parity import (
    assert_rounds_as_stock,
    assert_same,
    generate,
    padded,
    patch,
    rows,
    tokens,
    train_step,
    twins,
)
from tests.parity import assert_near, relative_error

QWEN, KIMI, GRANITE = "qwen3_5_moe_text", "kimi_linear", "granitemoehybrid"
each_rule = pytest.mark.parametrize("model_type", [QWEN, KIMI, GRANITE])
each_form = pytest.mark.parametrize("model_type", [QWEN, "qwen3_next", KIMI, GRANITE, "nemotron_h"])


def first_layer(model):
    return next(module for module in model.modules() if linear_attention.recognises(module))


@pytest.mark.parametrize("model_type", LINEAR_ATTENTION)
def test_a_family_is_patched_as_the_table_says(model_type, launches):
    stock, patched = twins(model_type)
    found, fused = (
        rows(patched, "linear_attention"),
        not isinstance(next(iter(LINEAR_ATTENTION[model_type].values())), Stock),
    )
    assert found and {(row.backend, row.reason is None) for row in found} == {
        ("cpu" if fused else None, fused)
    }
    ids, mask = padded(70).values()
    assert_same(*(train_step(model, ids, attention_mask=mask) for model in (patched, stock)))
    assert launches["linear_attention"] == launches["linear_attention_backward"] == fused * len(found)


@each_rule
def test_the_oracle_is_what_stock_computes(model_type):
    def scan(call, *_):
        given = {
            name: x.double() if getattr(x, "dtype", None) == torch.float32 else x
            for name, x in vars(call).items()
        }
        del given["returns_state"]
        return oracle(**{name: x for name, x in given.items() if x is not None})[0].float()

    stock, patched = map(first_layer, twins(model_type))
    x = torch.randn(2, 70, stock.hidden_size)
    assert_near(
        stock(x), linear_attention.run(patched, patched._hmc_patch, x, None, None, {}, scan=scan), 2e-5
    )


@each_rule
def test_every_backend_and_build(model_type, backend):
    stock, patched = twins(model_type, backend=backend)
    assert_same(*(train_step(model, tokens(1, 140)) for model in (patched, stock)))


@each_rule
def test_a_bfloat16_layer_is_no_further_from_float32_than_stocks(model_type):
    stock, patched = map(first_layer, twins(model_type, torch.bfloat16))
    x = torch.randn(2, 70, stock.hidden_size).bfloat16()
    want = copy.deepcopy(stock).float()(x.float()).double()
    assert patched(x).dtype == x.dtype
    assert relative_error(patched(x), want) < 1.1 * relative_error(stock(x), want)


@pytest.mark.parametrize("model_type", [QWEN, GRANITE])
def test_autocast(model_type):
    """Stock's experts ignore autocast, so ours would hide the rest."""
    stock, patched = twins(model_type, num_experts_per_tok=8)
    assert_rounds_as_stock(patch(patched, experts=False), stock)


@each_form
@pytest.mark.parametrize("form", ["seq_idx", "cu_seq_lens_q"])
def test_packed_examples_give_what_each_gives_alone(model_type, form):
    stock, patched = twins(model_type)
    examples = tokens(1, 48).split([2, 37, 1, 8], 1)
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in examples])[None]
    call = {"position_ids": positions, "use_cache": False, form: boundaries(positions)[form]}
    got = patched(torch.cat(examples, 1), **call).logits
    want = torch.cat([stock(ids, use_cache=False).logits for ids in examples], 1)
    results = []
    for logits, model in ((got, patched), (want, stock)):
        logits.square().mean().backward()
        results.append(
            {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        )
    assert_same(*results)


@each_form
def test_fine_tuning_finds_that_it_can_pack(model_type):
    assert packing_probe.probe(twins(model_type)[1], torch.device("cpu")) == packing_probe.Verdict(
        None, flat=True
    )


def test_boundaries_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"seq_idx has shape \[1, 5\], but must be \[B, T\] = \[2, 24\]"):
        twins(QWEN)[1](tokens(), seq_idx=torch.zeros(1, 5, dtype=torch.int32))


@each_rule
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}],
    ids=str,
)
def test_other_ways_to_generate(model_type, options):
    stock, patched = twins(model_type)
    ids = tokens(1, 4).repeat(1, 3)
    assert_same(*(generate(model, ids, 7, **options) for model in (patched, stock)))


@each_rule
@torch.no_grad()
def test_a_cache_passes_between_stock_and_the_launch(model_type, launches):
    stock, patched = (model.eval() for model in twins(model_type))
    ids, cache = tokens(2, 20), DynamicCache(config=stock.config)
    turns = zip(ids.split([2, 1, 1, 1, 1, 1, 5, 1, 7], 1), "ppsppppps", strict=True)
    got = [{"p": patched, "s": stock}[who](piece, past_key_values=cache).logits for piece, who in turns]
    assert_near(torch.cat(got, 1), stock(ids).logits, 2e-4)
    assert launches["step"] >= 5 and cache.get_seq_length() == 20


@each_rule
@torch.no_grad()
def test_a_step_that_fails_leaves_the_states(model_type, monkeypatch):
    from hmc_kernels._backends.cpu import library

    stock, patched = (model.eval() for model in twins(model_type))
    ids, launch = tokens(1, 8), library.launch
    patched(ids[:, :6], past_key_values=(cache := DynamicCache(config=stock.config)))
    patched(ids[:, 6:7], past_key_values=cache)

    def interrupted(*args):
        launch(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        context.setattr(library, "launch", interrupted)
        patched(ids[:, 7:], past_key_values=cache)
    assert_near(patched(ids[:, 7:], past_key_values=cache).logits, stock(ids).logits[:, 7:], 2e-4)


def test_mamba2s_time_step_is_limited_where_stock_limits_it():
    stock, patched = twins(GRANITE, time_step_limit=(0.5, 0.9))
    assert_same(train_step(patched), train_step(stock))
    assert_same(generate(patched, tokens(1, 9)), generate(stock, tokens(1, 9)))


@each_rule
def test_a_hooked_norm_is_called_with_stocks_shapes(model_type, launches):
    results, shapes = [], []
    for model in twins(model_type):
        norm = next(child for name, child in first_layer(model).named_children() if name.endswith("norm"))
        norm.register_forward_hook(lambda _, args, out: shapes.append([x.shape for x in args]) or 2 * out)
        results.append(train_step(model))
    assert_same(*results)
    assert shapes[0] == shapes[1] and launches["linear_attention"]


@each_rule
def test_lora_checkpointing_and_pickles(model_type, launches):
    import peft

    results = []
    for model in twins(model_type):
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        model.gradient_checkpointing_enable()
        children = first_layer(model).named_modules()
        targets = [name for name, child in children if isinstance(child, nn.Linear) and name != "out_proj"]
        torch.manual_seed(0)
        results.append(
            train_step(
                peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
            )
        )
    assert_same(*results)
    assert launches["linear_attention"] == 2 * launches["linear_attention_backward"] > 0


@each_rule
def test_a_layer_compiles_whole(model_type):
    layer = first_layer(twins(model_type)[1])
    x = torch.randn(2, 9, layer.hidden_size, requires_grad=True)
    torch.compiler.reset()
    outputs = [torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in outputs))


def test_the_option_turns_it_off(launches):
    model = patch(tiny_models.build(QWEN), linear_attention=False)
    assert {row.reason for row in rows(model, "linear_attention")} == {"linear_attention=False"}
    train_step(model)
    assert launches["moe"] and not launches["linear_attention"]


@pytest.mark.parametrize(
    ("model_type", "function"),
    [(QWEN, "l2norm"), (KIMI, "recurrent_kimi_delta_attention"), (GRANITE, "causal_conv1d_update")],
)
def test_a_layer_that_transformers_has_changed_stays_stock_without_a_warning(
    model_type, function, monkeypatch
):
    model = tiny_models.build(model_type)
    source = importlib.import_module(type(model).__module__)
    before = getattr(source, function)
    monkeypatch.setattr(source, function, lambda x, *args, **kwargs: before(x + 0.1, *args, **kwargs))
    with warnings.catch_warnings(action="error"):
        hmc_hf.patch_model(model, strict=True)
    assert all("computes something else" in row.reason for row in rows(model, "linear_attention"))


@each_rule
def test_the_kernels_of_another_package_stay(model_type, launches, monkeypatch):
    stock, patched = twins(model_type)
    package = "mamba_ssm" if model_type == GRANITE else "fla"
    for name in ("has_kernel_package", "_has_kernel_package"):
        monkeypatch.setattr(linear_attention, name, lambda asked, device: asked == package)
    assert_same(train_step(patched), train_step(stock))
    assert not launches["linear_attention"] and package in rows(patched, "linear_attention")[0].reason


@pytest.mark.parametrize("model_type", [QWEN, "qwen3_next"])
def test_the_rest_of_qwens_layers_is_fused(model_type, launches, monkeypatch):
    monkeypatch.setattr(sigmoid_gates, "_LEAST_VALUES", 1)
    stock, patched = twins(model_type)
    assert_same(*(train_step(model, tokens(1, 52)) for model in (patched, stock)))
    attentions, shared = rows(patched, "dense_attention"), rows(patched, "shared_expert")
    assert shared and all(row.backend == "cpu" and not row.reason for row in attentions + shared)
    assert launches["sigmoid_gate"] == 2 * len(attentions + shared) and launches["rotary"] == 2 * len(
        attentions
    )
    assert launches["rms_norm"] == 2 * len(attentions + shared) + 1


def test_a_sigmoid_with_another_use_is_left_alone():
    class Shifted(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(x) + torch.sigmoid(x).sum()

    class Plain(nn.Module):
        def forward(self, x):
            return torch.sigmoid(x) * torch.tanh(x)

    assert not sigmoid_gates.fused_gates(Shifted, "cpu") and sigmoid_gates.fused_gates(Plain, "cpu")
