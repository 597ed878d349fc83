"""What a launch cannot do runs module by module, and whatever changes takes effect at the next token."""

import copy
import gc
import pickle
import threading
import weakref

import peft
import pytest
import torch
from accelerate import cpu_offload
from torch import nn
from transformers.models.gpt_oss import modeling_gpt_oss

import hmc_hf
from hmc_kernels._steps import stages
from tests import tiny_models
from tests.decoding.steps import Session, assert_in_step, assert_one_launch, reasons
from tests.model_parity import TOLERANCE, assert_same, generate, padded, patch, tokens, twins
from tests.parity import assert_near, relative_error


@pytest.fixture
def pair():
    """Both have decoded."""
    stock, patched = twins("granitemoe")
    got, want = Session(patched), Session(stock)
    assert_in_step(got, want)
    return got, want


def layer(model, index=1):
    return model.model.layers[index]


class Doubled(nn.Module):
    calls = 0

    def forward(self, x):
        Doubled.calls += 1
        return 2 * x


def transpose_a_weight(model):
    weight = layer(model).self_attn.q_proj.weight
    weight.data = weight.data.T


def add_adapter(model):
    torch.manual_seed(1)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)


def swap_layers(model):
    one, other = layer(model, 0), layer(model, 1)
    one.block_sparse_moe, other.block_sparse_moe = other.block_sparse_moe, one.block_sparse_moe


CHANGES = {
    "values": lambda model: layer(model).self_attn.v_proj.weight.data.mul_(3),
    "storage": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0)),
    "strides": transpose_a_weight,
    "parameter": lambda model: setattr(model.model.norm, "weight", nn.Parameter(-model.model.norm.weight)),
    "bias": lambda model: setattr(layer(model).self_attn.o_proj, "bias", nn.Parameter(torch.ones(64))),
    "buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 3),
    "multiplier": lambda model: setattr(layer(model), "residual_multiplier", 5.0),
    "container's multiplier": lambda model: setattr(model.model, "embedding_multiplier", 0.5),
    "config": lambda model: setattr(model.config, "logits_scaling", 0.5),
    "top_k": lambda model: setattr(layer(model).block_sparse_moe.router, "top_k", 1),
    "module": lambda model: setattr(layer(model), "block_sparse_moe", Doubled()),
    "class": lambda model: setattr(layer(model).block_sparse_moe, "__class__", Doubled),
    "forward": lambda model: setattr(layer(model).input_layernorm, "forward", lambda x: -x),
    "blocks": swap_layers,
    "head": lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head, Doubled())),
    "hook": lambda model: layer(model).self_attn.v_proj.register_forward_hook(lambda _, args, out: -out),
    "decoder's hook": lambda model: model.model.register_forward_hook(
        lambda _, args, out: out[0].neg_() is None or None
    ),
    "adapter": add_adapter,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_token(pair, name):
    got, want = pair
    unchanged = copy.deepcopy(want).step()
    CHANGES[name](got.model), CHANGES[name](want.model)
    logits = got.step()
    assert_near(logits, want.step(), TOLERANCE)
    assert relative_error(logits, unchanged) > 10 * TOLERANCE
    assert_in_step(got, want)


def test_a_class_whose_forward_is_replaced_is_followed(pair, monkeypatch):
    block = type(layer(pair[0].model).block_sparse_moe)
    monkeypatch.setattr(block, "forward", lambda self, x: x)
    assert_in_step(*pair)


def test_adapters_are_switched_scaled_and_merged_between_tokens(launches):
    def tuned(model):
        torch.manual_seed(1)
        options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "lora_dropout": 0.1}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
        model.add_adapter("other", peft.LoraConfig(**options))
        return Session(model)

    want, got = map(tuned, twins("granitemoe"))
    for change in (
        lambda model: None,
        lambda model: model.set_adapter("other"),
        lambda model: layer(model.get_base_model()).self_attn.v_proj.set_scale("other", 4),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        lambda model: model.merge_adapter(),
    ):
        change(got.model), change(want.model)
        assert_in_step(got, want, 1)
        assert_near(assert_one_launch(got, launches), want.step(), TOLERANCE)


def test_quantizing_and_casting_between_generations(pair, launches):
    model = pair[0].model
    for change in (
        lambda: model.to(torch.bfloat16),
        lambda: hmc_hf.quantize_model(model, format="int8"),
        model.dequantize,
    ):
        change()
        launches.clear()
        got = generate(model, tokens(1, 5))
        assert launches["step"] == 4 and torch.equal(
            got["logits"], generate(copy.deepcopy(model), tokens(1, 5))["logits"]
        )


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v4", "glm_moe_dsa"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_hooked_layer_is_called_between_two_launches(model_type, index, launches):
    stock, patched = twins(model_type)
    seen = {stock: [], patched: []}
    for model in seen:
        hook = layer(model, index).mlp.register_forward_pre_hook(
            lambda _, args, own=seen[model]: own.append(args[0])
        )
    assert_same(generate(patched, **padded(9), steps=8), generate(stock, **padded(9), steps=8))
    assert launches["step"] == 2 * 7
    for got, want in zip(seen[patched][1:], seen[stock][1:], strict=True):  # nothing has overwritten them
        assert_near(got, want, TOLERANCE)
    assert reasons(patched) == {f"model.layers.{index}": "mlp has a hook"}
    hook.remove()
    launches.clear()
    generate(patched, **padded(9))
    assert launches["step"] == 4 and not reasons(patched)


def test_a_hook_that_changes_a_later_layer_is_followed_in_the_same_step(pair):
    def flip(model):
        weight = layer(model, 2).self_attn.o_proj.weight
        weight.data = weight.data.flip(0)

    for session in pair:
        layer(session.model).register_forward_hook(
            lambda *_, session=session: flip(session.model) if session.seed == 5 else None
        )
    assert_in_step(*pair, 5)


def test_a_users_own_module_runs_at_every_step(pair):
    layer(pair[0].model).input_layernorm, Doubled.calls = Doubled(), 0
    for _ in range(3):
        pair[0].step()
    assert Doubled.calls == 3 and "runs code that is not" in reasons(pair[0].model)["model.layers.1"]


def test_an_offloaded_layer_is_called(pair):
    cpu_offload(layer(pair[0].model), "cpu")
    assert_in_step(*pair, 3)
    assert list(reasons(pair[0].model)) == ["model.layers.1"]


def test_a_rotary_embedding_that_reads_the_positions_is_called():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, patched = twins("qwen3_moe", rope_parameters=rope, max_position_embeddings=12)
    assert_in_step(Session(patched), Session(stock), 5)
    assert list(reasons(patched)) == ["model.rotary_emb"]


def test_capture_hooks_count_only_while_they_collect(pair, launches):
    got, want = pair
    with torch.no_grad():
        found = [s.model(tokens(1, 1), cache=s.cache, output_hidden_states=True).hidden_states for s in pair]
    assert_near(torch.cat(found[0]), torch.cat(found[1]), TOLERANCE)
    assert reasons(got.model) == {"": "output_hidden_states is set"}
    assert_in_step(got, want, 1)
    assert_near(assert_one_launch(got, launches), want.step(), TOLERANCE)
    assert not reasons(got.model)


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (lambda: torch.autocast("cpu", torch.bfloat16), "autocast is on"),
        (torch.profiler.profile, "a profiler, a tracer or a dispatch mode is on"),
        (
            lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
            "there is a hook on all modules",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
def test_what_sees_every_operator_keeps_the_step_out_of_the_launch(pair, launches, context, reason):
    launches.clear()
    with context():
        pair[0].step()
    assert not launches["step"] and reasons(pair[0].model) == {"": reason}


def test_a_step_with_gradients_or_labels_is_no_launch(pair, launches):
    model, cache = pair[0].model, pair[0].cache
    launches.clear()
    assert model(tokens(1, 2), cache=cache).logits.requires_grad
    with torch.no_grad():
        assert model(tokens(1, 2), cache=cache, labels=tokens(1, 2)).loss > 0
    assert not launches["step"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"decoding": False}, "it was not patched with decoding=True"),
        ({"backend": "reference"}, "backend='reference'"),
        ({"dense": False}, "in each layer, self_attn is not patched: dense=False"),
    ],
)
def test_options_that_turn_it_off(options, reason, launches):
    model = patch(tiny_models.build("granitemoe"), **options)
    assert reasons(model) == {"": reason} and "module by module" in repr(hmc_hf.patch_report(model))
    generate(model, tokens(1, 5))
    assert not launches["step"]


def test_a_model_that_changes_at_every_token_is_not_recorded_at_every_token(pair, launches):
    launches.clear()
    for step in range(12):
        for session in pair:
            layer(session.model).residual_multiplier = step / 10
        assert_in_step(*pair, 1)
    assert launches["step"] <= 3 and "between every two steps" in reasons(pair[0].model)[""]


def test_the_probe_refuses_a_list_that_gives_something_else(monkeypatch):
    links = stages._links

    def shifted(launch, word, where):
        wrong = launch.entry == "hmc_attention_forward" and where.offset
        return links(launch, word, where._replace(offset=0) if wrong else where)

    monkeypatch.setattr(stages, "_links", shifted)
    stock, patched = twins("granitemoe")
    assert_in_step(Session(patched), Session(stock), 3)
    assert reasons(patched) == {"": "the launch does not give what the model's own forward gave"}


def test_the_probe_refuses_an_attention_function_that_computes_something_else(monkeypatch):
    eager = modeling_gpt_oss.eager_attention_forward

    def capped(module, q, *args, **kwargs):
        return eager(module, 20 * (q / 20).tanh(), *args, **kwargs)

    monkeypatch.setattr(modeling_gpt_oss, "eager_attention_forward", capped)
    session = Session(twins("gpt_oss")[1])
    session.step()
    assert "computes something else" in reasons(session.model)[""]


def test_threads_share_a_model(pair):
    model, found = pair[0].model, {}

    def work(seed):
        found[seed] = generate(model, tokens(1, 5, seed), steps=12)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for seed in range(3):
        assert_same(found[seed], generate(pair[1].model, tokens(1, 5, seed), steps=12))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_reads_its_own_weights(pair, duplicate, launches):
    got, want = pair
    original, got.model = got.model, duplicate(got.model)
    for weight in original.parameters():
        weight.data.zero_()
    assert_in_step(got, want, 1)
    assert_near(assert_one_launch(got, launches), want.step(), TOLERANCE)


@pytest.mark.parametrize("how", ["delete", "cast"])
def test_the_weights_are_freed_without_the_garbage_collector(how):
    session = Session(twins("granitemoe")[1])
    weights = [weakref.ref(weight.untyped_storage()) for weight in session.model.parameters()]
    gc.collect()
    gc.disable()
    try:
        session.step(), session.step()
        if how == "cast":
            session.model.half()
        else:
            session.model = None
        assert not any(weight() for weight in weights)
    finally:
        gc.enable()
