"""The fine-tuning command in one process: what it learns, what it leaves, and its flags."""

import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import hmc_hf
from hmc_hf._cli import main
from hmc_hf._finetune import packing_probe
from hmc_hf._finetune.batches import Collator
from hmc_hf._finetune.data import load_examples
from tests import tiny_models
from tests.finetuning import assert_same_run, flags, history, save_chats, save_model, weights
from tests.model_parity import TOLERANCE, patch
from tests.parity import assert_near
from tests.quantized_models import logits
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

REENTRANT = {"activation_checkpointing": True, "activation_checkpointing_kwargs": '{"use_reentrant": true}'}


@pytest.fixture
def run(tmp_path, request):
    if "plot" not in request.node.name:
        request.getfixturevalue("no_plot")

    def finetune(name="out", model_type="qwen3_moe", **settings):
        if "model" not in settings:
            settings["model"] = tmp_path / model_type
            save_model(settings["model"], model_type)
        usual = {"data": save_chats(tmp_path / "chats.jsonl"), "output_dir": tmp_path / name, "max_steps": 3}
        assert main(flags(**usual | settings)) == 0
        return tmp_path / name

    return finetune


def examples(path):
    return list(load_examples([str(path)], tiny_tokenizer(), max_length=1024).dataset)


def batch_of(rows):
    batch = Collator(0)(rows)
    del batch["real_tokens"]
    return batch


@pytest.mark.parametrize("method", ["lora", "full"])
def test_it_takes_the_steps_of_a_plain_loop_on_stock(run, tmp_path, method):
    settings = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {
        "per_device_train_batch_size": 9,
        "router_aux_loss_coef": 0.3,
        "eval_data": tmp_path / "chats.jsonl",
    }
    out = run(model=save_model(tmp_path / "qwen3_moe", num_hidden_layers=4), method=method, **settings)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "qwen3_moe", router_aux_loss_coef=0.3
    )
    if method == "lora":
        config = peft.LoraConfig.from_pretrained(out)
        config.inference_mode = False
        torch.manual_seed(42)
        stock = peft.get_peft_model(stock, config)
    optimizer, batch, losses = (
        torch.optim.SGD(stock.parameters(), 0.5),
        batch_of(examples(tmp_path / "chats.jsonl")),
        [],
    )
    for _ in range(3):
        losses.append(stock(**batch, output_router_logits=True).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_near(history(out, "loss"), torch.stack(losses), 1e-4)
    assert_near(history(out, "eval_loss")[-1], stock(**batch).loss, 1e-4)
    assert losses[-1] < losses[0] - 0.05
    for load in (transformers.AutoModelForCausalLM.from_pretrained, hmc_hf.from_pretrained):
        assert_near(logits(load(out)), logits(stock), 5 * TOLERANCE)


@pytest.mark.parametrize("model_type", ["laguna", "mistral_large4", "deepseek_ocr2"])
def test_an_adapter_loads_whole_where_peft_would_rename_its_weights_away(run, tmp_path, model_type):
    out, stock = run(model_type=model_type, max_steps=1), type(tiny_models.build(model_type))
    for model in (hmc_hf.from_pretrained(out), stock.from_pretrained(out)):
        factors = [weight for name, weight in model.named_parameters() if "lora_B" in name]
        assert len(factors) == len(weights(out)) // 2 and all(factor.any() for factor in factors)
    save_file(dict(list(weights(out).items())[1:]), out / "adapter_model.safetensors")
    with pytest.raises(hmc_hf.CheckpointError, match="would leave weights of the adapter"):
        hmc_hf.from_pretrained(out)


def test_it_logs_speed_memory_and_load_and_leaves_a_plot(run, tmp_path, launches, capsys):
    out = run(max_steps=5, eval_fraction=0, activation_checkpointing=True, disable_tqdm=False)
    assert launches["cross_entropy"] == 5 and launches["moe_backward"] == 10
    assert "5/5" in capsys.readouterr().err
    assert all(len(history(out, key)) == 5 for key in ("tokens_per_second", "peak_memory_gib", "aux_loss"))
    assert history(out, "expert_load").min() > 1
    tokens = sum(len(row["input_ids"]) for row in examples(tmp_path / "chats.jsonl"))
    load = torch.tensor(json.loads((out / "expert_load.json").read_text()))
    assert load.sum(1).tolist() == [2 * tokens] * 2  # neither padding nor a second forward pass counts
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v4"])
def test_packing_changes_nothing_that_a_step_learns(run, model_type, capsys):
    settings = {"model_type": model_type, "per_device_train_batch_size": 9, "router_aux_loss_coef": 0}
    settings |= {"optim": "sgd", "max_length": 200}
    padded, packed = run("padded", **settings), run("packed", packing=True, **settings)
    assert re.search("9 examples are packed into [2-6] rows", capsys.readouterr().err)
    assert_same_run(packed, padded, 1e-3)


def test_examples_that_would_see_each_other_are_padded(run, capsys):
    assert_same_run(run("packed", "jamba", packing=True), run("padded", "jamba"))
    assert "padded and not packed: in this model, packed examples would see" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_tells_leaks_from_rounding(dtype):
    def probe(model):
        return packing_probe.probe(model, torch.device("cpu"))

    assert probe(patch(tiny_models.build("granitemoe", dtype))) == (None, False)
    assert probe(patch(tiny_models.build("deepseek_v4", dtype))) == (None, True)
    assert probe(tiny_models.build("deepseek_v4", dtype)).unsupported_reason  # its compressor joins them
    assert probe(patch(tiny_models.build("lfm2_moe", dtype))).unsupported_reason  # and so does a convolution


@pytest.mark.parametrize("setting", ["quantize", "mxfp8"])
def test_eight_bits_follow_the_loss_of_full_precision(run, setting, capsys):
    plain, narrow = history(run("plain"), "loss"), history(run("narrow", **{setting: True}), "loss")
    assert "cpu, mxfp8" in capsys.readouterr().err
    assert 0 < (narrow - plain).abs().max() < 0.1 and narrow[-1] < narrow[0]


def test_four_bits_learn_and_answer_with_8_bit_activations(run, capsys):
    out = run(quantize=True, format="int4", activations="int8")
    losses = history(out, "loss")
    assert "cpu, int4, int8 activations" in capsys.readouterr().err and losses[-1] < losses[0]
    flags = "--max-new-tokens 3 --quantize --format int4 --activations int8"
    assert main(["generate", str(out), *flags.split()]) == 0


@pytest.mark.parametrize("method", ["indexer", "lora"])
def test_indexers_train(run, tmp_path, method):
    out = run(model_type="deepseek_v4", method=method, train_indexer="dense", per_device_train_batch_size=9)
    losses = history(out, "indexer_loss")
    assert losses[-1] < losses[0]
    before = hmc_hf.from_pretrained(tmp_path / "deepseek_v4").state_dict()
    after = hmc_hf.from_pretrained(out)
    after = (after.merge_and_unload() if method == "lora" else after).state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("indexer" in name for name in changed)
    assert all("indexer" in name for name in changed) == (method == "indexer")


def test_indexers_train_beside_adapters_on_a_quantized_base(run):
    settings = {"quantize": True, "train_indexer": "sparse", "per_device_train_batch_size": 9, "max_steps": 2}
    out = run(model_type="deepseek_v4", **settings)
    assert history(out, "indexer_loss").diff() < 0 and history(out, "loss").diff() < 0
    assert any(".indexer." in name for name in weights(out))


def test_mixed_precision_and_the_best_checkpoint(run):
    settings = {"eval_fraction": 0.3, "eval_steps": 1, "save_steps": 1, "save_total_limit": 1, "bf16": True}
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "eval_loss"}
    out = run(method="full", learning_rate=1e-3, **settings, **best)
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    torch.testing.assert_close(weights(out), weights(out / "checkpoint-1"), rtol=0, atol=0)
    assert json.loads((out / "config.json").read_text())["use_cache"] is True


def test_an_adapter_generates_from_the_command_line(run, capsys):
    assert (
        main(["generate", str(run(lora_target_modules="none")), "--max-new-tokens", "3", "--quantize"]) == 0
    )
    assert "3 tokens at" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"config": "typo.yaml"}, "lerning_rate is no setting: did you mean learning_rate?"),
        ({"model": ""}, "give --model"),
        ({"lora_r": 0}, "--lora-r must be at least 1"),
        ({"method": "full", "quantize": True}, "--quantize needs --method lora"),
        ({"eval_strategy": "epoch"}, "nothing to evaluate on"),
        ({"eval_split": "test"}, "--data has no separate split 'test'"),
        ({"eval_fraction": 0.99}, "would hold out all 9 examples"),
        ({"expert_parallel": 2}, "must divide the number of processes, which is 1"),
        ({"use_liger_kernel": True}, "does not take --use-liger-kernel"),
        ({"train_sampling_strategy": "group_by_length"}, "would not resume exactly"),
        ({"indexer_loss_coef": 2}, "--indexer-loss-coef needs --train-indexer"),
        ({"optim": "adamw_anyprecision", "optim_args": "nonsense"}, "--optim-args nonsense cannot be used"),
        ({"optim_args": "momentum=0.9"}, "takes no momentum in --optim-args"),
        ({"optim": "adamw_8bit"}, "--optim adamw_8bit cannot be used (ImportError"),
        ({"lr_scheduler_kwargs": '{"a": 1}'}, '--lr-scheduler-kwargs {"a": 1} cannot be used'),
        ({"lr_scheduler_kwargs": "[1]"}, "it takes a JSON object"),
        ({"accelerator_config": '{"split_batches": true}'}, "it splits the batches itself"),
        ({"activation_checkpointing_kwargs": '{"every_n_layers": 0}'}, "positive integer for every_n_layers"),
        (REENTRANT, "the balancing loss has no gradient"),
        ({"enable_jit_checkpoint": True, "dataloader_num_workers": 1}, "remove --dataloader-num-workers"),
        ({"learning_rate": "nan"}, "--learning-rate must be at least 0 and finite"),
        ({"max_steps": 0}, "--max-steps 0 would train nothing"),
        ({"output_dir": "chats.jsonl/out"}, "could not make chats.jsonl/out"),
        ({"data": "bad.jsonl"}, "bad.jsonl, line 2"),
        ({"output_dir": "model", "overwrite_output_dir": True}, "training would replace --model"),
        ({"resume_from_checkpoint": "model"}, "model is not a checkpoint"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(tmp_path, monkeypatch, capsys, settings, message):
    monkeypatch.chdir(tmp_path)
    tiny_models.tiny_config("qwen3_moe").save_pretrained("model")  # it has no weights to load
    tiny_tokenizer().save_pretrained("model")
    (tmp_path / "typo.yaml").write_text("lerning_rate: 1")
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": }\n')
    usual = {"model": "model", "data": save_chats(tmp_path / "chats.jsonl"), "output_dir": "out"}
    assert main(flags(**usual | settings)) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_mistyped_target_is_refused_with_the_usual_ones(tmp_path, capsys):
    usual = {"model": save_model(tmp_path / "model"), "data": save_chats(tmp_path / "chats.jsonl")}
    assert main(flags(**usual, output_dir=tmp_path / "out", lora_target_modules="query")) == 1
    assert "no query to adapt. The usual targets are self_attn.k_proj" in capsys.readouterr().err
