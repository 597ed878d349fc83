"""Router replay. The oracle is stock transformers, with its gates' `topk` made to give the recorded ids."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

import hmc_hf
from hmc_hf import RoutingRecord, record_routing, replay_routing
from hmc_patches.families.moe import FAMILIES
from hmc_patches.families.specs import Stock
from hmc_patches.routing.blocks import find_blocks
from tests import tiny_models
from tests.model_parity import assert_same, generate, padded, patch, tokens, train_step, twins
from tests.parity import assert_near
from tests.tiny_tokenizer import tiny_tokenizer

PATCHED = [
    f.model_type for f in FAMILIES if f.gates and not any(isinstance(g, Stock) for g in f.gates.values())
]
REPLAYED = [name for name in PATCHED if name != "ernie4_5_vl_moe"]


@contextlib.contextmanager
def chosen_by(model):
    """What each call of a gate returns as its ids."""
    seen = []
    with contextlib.ExitStack() as hooks:
        for block in find_blocks(model):
            hooks.enter_context(
                block.gates[0].register_forward_hook(lambda _, args, out: seen.append(out[2]))
            )
        yield seen


def recorded(model, ids, **kwargs):
    with record_routing(model) as record, torch.no_grad():
        model(input_ids=ids, use_cache=False, **kwargs)
    return record


def shuffled(record, experts=8):
    """Random experts, distinct for each token."""
    drawn = (torch.rand(*x.shape[:2], experts).topk(x.shape[2]).indices for x in record.experts)
    return RoutingRecord(record.input_ids, list(drawn))


class Forced(TorchFunctionMode):
    def __init__(self, record):
        super().__init__()
        self.layers = list(torch.cat(record.experts).unbind(1))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if (
            function in (torch.topk, torch.Tensor.topk)
            and result[1].shape == self.layers[0].shape
            and args[0].shape[1] == 8
        ):
            ids = self.layers.pop(0)
            self.layers.append(ids)
            return type(result)((args[0].gather(1, ids), ids))
        return result


@pytest.mark.parametrize("model_type", REPLAYED)
def test_each_family_records_its_gates_choices_and_follows_a_record(model_type):
    model, ids = twins(model_type)[1].eval(), tokens(2, 9)
    with chosen_by(model) as seen:
        record = recorded(model, ids)
    assert torch.equal(torch.stack(record.input_ids), ids)
    assert torch.equal(torch.cat(record.experts), torch.stack(seen, 1))
    with chosen_by(model) as seen, replay_routing(model, other := shuffled(record)):
        model(input_ids=ids, use_cache=False)
    assert torch.equal(torch.cat(other.experts), torch.stack(seen, 1))


@pytest.mark.accelerators
@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "deepseek_v3"])
def test_weights_and_gradients_come_from_the_current_gate(model_type, backend):
    stock, patched = twins(model_type, backend=backend, num_hidden_layers=2)
    ids = tokens(2, 6)
    record, free = shuffled(recorded(stock, ids)), train_step(stock, ids)
    with Forced(record):
        want = train_step(stock, ids)
    with replay_routing(patched, record):
        assert_same(train_step(patched, ids), want)
    assert not torch.allclose(want["logits"], free["logits"], atol=1e-3)
    assert_same(train_step(patched, ids), free)


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_5_moe_text", "deepseek_v4"])
def test_generate_is_recorded_inside_the_launch(model_type, launches):
    stock, patched = twins(model_type)
    call = padded(9)
    with record_routing(patched) as record:
        sequences = generate(patched, **call, steps=6)["tokens"]
    assert launches["step"] >= 5 and [row.patched for row in hmc_hf.patch_report(patched).decoding] == [True]
    for row, padding, ids, experts in zip(sequences, (0, 3), record.input_ids, record.experts, strict=True):
        assert torch.equal(ids, row[padding:-1])
        assert torch.equal(
            experts.sort(2).values, recorded(stock.eval(), ids[None]).experts[0].sort(2).values
        )


def test_assisted_generation_keeps_the_accepted_tokens():
    model, prompt = twins("qwen3_moe")[1], tokens(1, 4).repeat(1, 3)
    with record_routing(model) as record:
        (row,) = generate(model, prompt, 9, prompt_lookup_num_tokens=3)["tokens"]
    assert torch.equal(record.input_ids[0][: len(row) - 1], row[:-1])
    assert torch.equal(record.experts[0][: len(row) - 1], recorded(model, row[None, :-1]).experts[0])


@torch.no_grad()
def test_replay_runs_inside_the_launch(launches):
    model, ids = twins("qwen3_moe")[1].eval(), tokens(2, 12)
    record, cache = shuffled(recorded(model, ids[:, :-1])), DynamicCache(config=model.config)
    with replay_routing(model, record):
        want = model(ids).logits
        got = [model(piece, past_key_values=cache).logits for piece in ids.split([6, *[1] * 6], 1)]
    assert_near(torch.cat(got, 1), want, 2e-4)
    assert launches["step"] == 6
    assert not torch.allclose(model(ids).logits, want, atol=1e-3)


def test_a_batch_may_be_reordered_cut_padded_and_packed():
    model, ids = twins("qwen3_moe")[1], tokens(3, 10)
    record = shuffled(recorded(model, ids))
    with replay_routing(model, record):
        want = model(ids).logits
        batch = torch.full((2, 13), 5)
        mask = torch.zeros_like(batch)
        batch[0, 3:], batch[1, 1:8], mask[0, 3:], mask[1, 1:8] = ids[2], ids[0, :7], 1, 1
        got = model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        positions = torch.cat((torch.arange(4), torch.arange(10)))[None]
        packed = model(torch.cat((ids[1, :4], ids[0]))[None], position_ids=positions, use_cache=False).logits
    assert_near(got[mask.bool()], torch.cat((want[2], want[0, :7])), 2e-4)
    assert_near(packed[0], torch.cat((want[1, :4], want[0])), 2e-4)


def test_equal_rows_keep_their_own_experts():
    model, ids = twins("qwen3_moe")[1], tokens(1, 6).repeat(2, 1)
    with replay_routing(model, record := shuffled(recorded(model, ids))):
        assert torch.equal(torch.stack(recorded(model, ids).experts), torch.stack(record.experts))


@pytest.mark.parametrize("how", ["reentrant", "plain", "wrapper"])
def test_recomputation_replays_its_own_batch_even_after_the_context(how):
    results, ids = [], tokens(2, 8)
    for recomputes in (False, True):
        model = twins("qwen3_moe")[1]
        torch.manual_seed(0)
        record = shuffled(recorded(model, ids))
        if recomputes and how == "wrapper":
            model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
        elif recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        with replay_routing(model, record):
            loss = sum(model(row, labels=row, use_cache=False).loss for row in ids.split(1))
            recorded(model, ids[:1])
        loss.backward()
        results.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*results)


def test_recomputation_is_not_recorded_and_peft_is_seen_through():
    import peft

    model, ids = twins("qwen3_moe")[1], tokens(2, 8)
    want = recorded(model, ids)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=["experts.down_proj", "gate.weight"]
    )
    model = peft.get_peft_model(model, config)
    with record_routing(model) as record:
        train_step(model, ids)
    torch.testing.assert_close(record.experts, want.experts)
    with replay_routing(model, other := shuffled(record)):
        assert torch.equal(torch.stack(recorded(model, ids).experts), torch.stack(other.experts))


def with_a_layer_twice(model):
    model.model.layers[1] = model.model.layers[0]
    model(tokens(), use_cache=False)


def changed(record, change):
    return RoutingRecord(record.input_ids, [change(x) for x in record.experts])


@pytest.mark.parametrize(
    ("change", "ids", "message"),
    [
        (lambda r: r, tokens(2, 8, seed=1), "row 0 of the batch does not fit .* differs after 0"),
        (lambda r: r, tokens(2, 8).repeat(1, 2), "it has 16 tokens .* has only 8"),
        (lambda r: changed(r, lambda x: x[:, 1:]), None, r"shape \[8, 3, 2\], but must be .* = \[8, 4, 2\]"),
        (
            lambda r: changed(r, lambda x: x + 8),
            None,
            "at token 0, but the Qwen3MoeTopKRouter .* has 8 experts",
        ),
        (lambda r: changed(r, torch.Tensor.float), None, r"experts\[0\] must be a tensor of integers"),
        (lambda r: RoutingRecord(), None, "fills it as its context ends"),
        (lambda r: r.experts, None, "must be a hmc_hf.RoutingRecord"),
    ],
)
def test_a_record_that_does_not_fit_is_named_and_leaves_the_model_alone(change, ids, message):
    stock, model = twins("qwen3_moe")
    record = recorded(model, tokens(2, 8))
    with pytest.raises((ValueError, TypeError), match=message), replay_routing(model, change(record)):
        model(ids)
    assert_same(train_step(model), train_step(stock))


@pytest.mark.parametrize(
    ("model_type", "work", "message"),
    [
        ("qwen3_moe", lambda m: generate(m, tokens(), num_beams=2), "as beam search does"),
        ("qwen3_moe", lambda m: generate(m, **padded(9), cache_implementation="static"), "the default cache"),
        ("qwen3_moe", lambda m: m(inputs_embeds=torch.zeros(1, 3, 64)), "with input_ids"),
        (
            "qwen3_moe",
            lambda m: m(tokens(), past_key_values=copy.deepcopy(m(tokens()).past_key_values)),
            "not seen",
        ),
        ("qwen3_moe", with_a_layer_twice, "each token of a call once"),
        ("ernie4_5_vl_moe", lambda m: m(tokens()), "no expert ids were seen from .*vision_moe"),
        ("doge", None, "has no gate that passes expert ids"),
    ],
)
def test_what_cannot_be_recorded_is_named(model_type, work, message):
    model = twins(model_type)[1]
    with pytest.raises(ValueError, match=message), record_routing(model), torch.no_grad():
        work(model)


def test_a_gate_that_would_ignore_the_record_is_refused():
    stock, patched = twins("qwen3_moe")
    record = recorded(stock, tokens())
    with pytest.raises(ValueError, match="call patch_model"), replay_routing(stock, record):
        pass
    with pytest.raises(ValueError, match="sparsemixer"), replay_routing(twins("phimoe")[1], record):
        pass
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.warns(hmc_hf.FallbackWarning),
        pytest.raises(RuntimeError, match="cannot be replayed: there is a hook on all modules"),
        replay_routing(patched, record),
    ):
        patched(tokens())


@pytest.mark.parametrize("adapts", [False, True])
def test_the_grpo_recipe_trains_on_the_experts_that_sampling_chose(tmp_path, fresh_accelerate, adapts):
    import datasets
    import peft
    import trl

    page = (Path(__file__).parents[2] / "docs/routing.md").read_text()
    exec(re.search(r"```python\n(import hmc_hf\nfrom trl.*?)```", page, re.S)[1], names := {})
    model, counts = patch(tiny_models.build("qwen3_moe", num_hidden_layers=2)), []

    class Checked(names["ReplayingGRPOTrainer"]):
        def compute_loss(self, model, inputs, *args, **kwargs):
            with record_routing(self.model) as used:
                loss = super().compute_loss(model, inputs, *args, **kwargs)
            sampled = self.records[self.model.training]
            for ids, experts in zip(used.input_ids, used.experts, strict=True):
                n = len(ids) - 1
                same = [
                    x
                    for i, x in zip(sampled.input_ids, sampled.experts, strict=True)
                    if torch.equal(i[:n], ids[:n])
                ]
                assert any(torch.equal(x[:n], experts[:n]) for x in same)
                counts.append(int((recorded(self.model, ids[None]).experts[0][:n] != experts[:n]).sum()))
            return loss

    sizes = {
        "per_device_train_batch_size": 2,
        "num_generations": 2,
        "steps_per_generation": 2,
        "num_iterations": 2,
    }
    every = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2, "max_steps": 5}
    prompts = datasets.Dataset.from_dict({"prompt": ["one", "two six one", "six two", "one one"]})
    Checked(
        model,
        lambda completions, **_: torch.rand(len(completions)).tolist(),
        trl.GRPOConfig(
            tmp_path, **sizes, **every, max_completion_length=6, learning_rate=0.03, use_cpu=True, bf16=False
        ),
        prompts,
        prompts.select([0]),
        processing_class=tiny_tokenizer(),
        peft_config=peft.LoraConfig(target_modules=["v_proj", "o_proj"]) if adapts else None,
    ).train()
    assert sum(counts) > 0  # by itself, the trained model would have chosen others
