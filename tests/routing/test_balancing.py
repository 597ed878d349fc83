"""Balancing without a loss."""

import json

import peft
import pytest
import torch
import transformers

import hmc_hf
from hmc_hf._cli import main
from hmc_hf._finetune.trainer import FineTuner
from hmc_hf._routing.biases import biases_of
from hmc_patches.routing.blocks import find_blocks
from tests import finetuning, tiny_models
from tests.model_parity import padded, patch, tokens, twins
from tests.routing.test_replay import recorded

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "no_plot")
RATE = 1 / 64
#: A bias in each place: on the gate, on its parent, in a child of the gate, and beside hash layers.
PLACES = ["deepseek_v3", "minimax_m2", "afmoe", "lfm2_moe", "ernie4_5_moe", "longcat_flash", "deepseek_v4"]


def values(model):
    return [bias.detach().clone().flatten() for bias in biases_of(model).values()]


def train(model, folder, rows, steps=1, resume=None, **options):
    options = {"per_device_train_batch_size": 2, "learning_rate": 0.0, "save_strategy": "no"} | options
    args = transformers.TrainingArguments(folder, max_steps=steps, use_cpu=True, disable_tqdm=True, **options)
    callback = hmc_hf.RouterBiasCallback(model, RATE)
    trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[callback])
    trainer.train(resume)
    return trainer


def as_rows(ids, attention_mask):
    return [
        {"input_ids": i, "labels": i, "attention_mask": m} for i, m in zip(ids, attention_mask, strict=True)
    ]


@pytest.mark.parametrize("model_type", PLACES)
def test_a_step_moves_each_bias_against_the_load_of_its_real_tokens(model_type, tmp_path):
    stock, model = twins(model_type)
    ids, mask = padded(12, (0, 9, 3, 10)).values()
    chosen = torch.cat(recorded(stock, ids, attention_mask=mask).experts).unbind(1)
    chosen = [x for x, block in zip(chosen, find_blocks(stock), strict=True) if not block.row.hash_table]
    options = {"gradient_accumulation_steps": 2, "activation_checkpointing": True, "eval_on_start": True}
    train(model, tmp_path, as_rows(ids, mask), **options)
    assert chosen and len(chosen) == len(values(model))
    for got, before, experts in zip(values(model), values(stock), chosen, strict=True):
        load = experts.flatten().bincount(minlength=len(got)).float()
        torch.testing.assert_close(got, before + RATE * (load.mean() - load).sign())


def test_a_skewed_load_evens_out(tmp_path):
    model, ids = twins("glm4_moe")[1], tokens(4, 64)
    for bias in biases_of(model).values():
        bias[:2] += 0.5

    def busiest():
        loads = [
            x.flatten().bincount().max() / x.numel() * 8
            for x in torch.cat(recorded(model, ids).experts).unbind(1)
        ]
        return max(loads)

    before = busiest()
    train(model, tmp_path, as_rows(ids, torch.ones_like(ids)), 25, per_device_train_batch_size=4)
    assert before > 3 and busiest() < 1.5


@pytest.mark.parametrize("model_type", PLACES[:5])
def test_an_adapter_carries_the_biases_everywhere(model_type, tmp_path):
    dtype = torch.bfloat16 if model_type == "afmoe" else torch.float32
    base, adapter = finetuning.save_model(tmp_path / "base", model_type, dtype), tmp_path / "adapter"
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = peft.get_peft_model(patch(load(base)), peft.LoraConfig(target_modules=["q_proj", "q_b_proj"]))
    before = values(model)
    train(model, tmp_path, as_rows(*padded(12).values())).save_model(adapter)
    want = values(model)
    assert not any(map(torch.equal, want, before))
    (ours := hmc_hf.from_pretrained(adapter)).save_pretrained(tmp_path / "again")
    assert main(["merge", str(tmp_path / "again"), str(tmp_path / "merged")]) == 0
    for loaded in (
        ours,
        peft.PeftModel.from_pretrained(load(base, dtype=torch.float32), adapter),
        load(tmp_path / "merged", dtype=torch.float32),
        load(adapter, dtype=torch.float32),
    ):
        torch.testing.assert_close(values(loaded), want, rtol=0, atol=0)


@pytest.mark.parametrize("adapts", [False, True])
def test_the_trainer_resumes_exactly_from_16_bit_biases(tmp_path, adapts):
    def model():
        made = twins("glm4_moe")[1].bfloat16()
        return peft.get_peft_model(made, peft.LoraConfig(target_modules=["q_proj"])) if adapts else made

    rows, saves = as_rows(*padded(12, (0, 1, 2, 3)).values()), {"save_strategy": "steps", "save_steps": 2}
    want = values(train(model(), tmp_path, rows, 3, **saves).model)
    got = values(train(model(), tmp_path, rows, 3, tmp_path / "checkpoint-2").model)
    assert got[0].dtype == torch.float32
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def command(tmp_path, model_type="glm4_moe", dtype=torch.float32):
    model = finetuning.save_model(tmp_path / "base", model_type, dtype, num_hidden_layers=2)
    data = finetuning.save_chats(tmp_path / "chats.jsonl")
    return {"model": model, "data": data, "router_bias_update_rate": 0.001, "max_steps": 4}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_command_resumes_exactly(tmp_path, method, monkeypatch):
    options = command(tmp_path, "hy_v3", torch.bfloat16) | {
        "method": method,
        "save_steps": 2,
        "packing": True,
    }
    options |= {"max_length": 64}
    assert main(finetuning.flags(**options, output_dir=tmp_path / "whole")) == 0
    with monkeypatch.context() as context:
        finetuning.fail_in(context, FineTuner, "training_step", 4)
        assert main(finetuning.flags(**options, output_dir=tmp_path / "cut")) != 0
    assert main(finetuning.flags(**options, output_dir=tmp_path / "cut")) == 0
    finetuning.assert_same_run(tmp_path / "cut", tmp_path / "whole")
    tuned, base = (values(hmc_hf.from_pretrained(tmp_path / name)) for name in ("whole", "base"))
    assert not any(map(torch.equal, tuned, base))


@pytest.mark.parametrize(
    ("model_type", "method", "environment", "group"),
    [("glm4_moe", "lora", None, 1), ("afmoe", "full", finetuning.FSDP, 1), ("glm4_moe", "full", None, 2)],
    ids=["ddp", "fsdp", "expert_parallel"],
)
def test_two_processes_give_the_biases_of_one(tmp_path, model_type, method, environment, group):
    options = command(tmp_path, model_type) | {"method": method, "save_steps": 3, "learning_rate": 1e-5}
    assert main(finetuning.flags(**options, output_dir=tmp_path / "one", per_device_train_batch_size=4)) == 0
    finetuning.finetune(2, environment, **options, expert_parallel=group, output_dir=tmp_path / "two")
    one, two = (values(hmc_hf.from_pretrained(tmp_path / name)) for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=0)
    assert json.loads((tmp_path / "two/run.json").read_text())["processes"] == 2


def test_a_model_without_biases_is_refused_by_name(tmp_path, capsys):
    with pytest.raises(
        ValueError, match=r"the GraniteMoeTopKRouter of model\.layers\.0\..* has no selection bias"
    ):
        hmc_hf.RouterBiasCallback(tiny_models.build("granitemoe"))
    with pytest.raises(ValueError, match="Lfm2MoeTopKRouter"):
        hmc_hf.RouterBiasCallback(tiny_models.build("lfm2_moe", use_expert_bias=False))
    assert main(finetuning.flags(**command(tmp_path, "qwen3_moe"), output_dir=tmp_path / "out")) == 1
    assert "Qwen3MoeTopKRouter" in capsys.readouterr().err


@pytest.mark.parametrize("rate", [0, -1.0, float("nan"), True, "0.1"])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match="update_rate must be"):
        hmc_hf.RouterBiasCallback(twins("glm4_moe")[0], rate)
