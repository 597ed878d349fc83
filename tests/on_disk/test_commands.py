"""`--max-resident`, the commands' own choice of it, `inspect`, and other trainers."""

import re
import shlex

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import hmc_hf
from hmc_hf import _machine
from hmc_hf._cli import main
from hmc_hf._estimates import census, storage
from hmc_hf._loading import meta_model
from tests import finetuning, tiny_models
from tests.on_disk.models import STACKS, assert_equal
from tests.quantized_models import load, quietly, tensors_in
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    return {
        "model": finetuning.save_model(root / "model"),
        "data": finetuning.save_chats(root / "chats.jsonl"),
    }


@pytest.fixture
def little_memory(files, monkeypatch):
    size = (files["model"] / "model.safetensors").stat().st_size
    monkeypatch.setattr(_machine, "available_bytes", lambda: size)


def answer(capsys, *words):
    assert main(["generate", *map(str, words), "--max-new-tokens", "6"]) == 0
    return capsys.readouterr()


def test_generate(files, capsys, request):
    want = answer(capsys, files["model"])
    assert (
        "disk" not in want.err and answer(capsys, files["model"], "--max-resident", "150KB").out == want.out
    )
    request.getfixturevalue("little_memory")
    got = answer(capsys, files["model"])
    assert got.out == want.out and "so the experts stay on disk" in got.err


@pytest.mark.parametrize("processes", [1, 2])
def test_finetune_learns_the_same_and_resumes_under_another_budget(processes, files, tmp_path):
    options = files | {"max_steps": 3, "save_steps": 2, "activation_checkpointing": True}
    finetuning.finetune(processes, output_dir=tmp_path / "want", **options)
    output = finetuning.finetune(processes, output_dir=tmp_path / "got", max_resident="150KB", **options)
    assert "from disk" in output
    assert_equal(tensors_in(tmp_path / "got"), tensors_in(tmp_path / "want"))
    if processes == 1:
        start = {"resume_from_checkpoint": tmp_path / "want/checkpoint-2", "max_resident": "1GB"}
        finetuning.finetune(output_dir=tmp_path / "resumed", **start, **options)
        assert_equal(tensors_in(tmp_path / "resumed"), tensors_in(tmp_path / "want"))


def test_finetune_and_profile_choose_it(files, little_memory, tmp_path, capsys, fresh_accelerate, no_plot):
    assert main(finetuning.flags(output_dir=tmp_path / "tuned", max_steps=1, **files)) == 0
    assert "so the experts stay on disk" in capsys.readouterr().err
    words = ["--output-dir", str(tmp_path / "profile"), "--tokens", "16", "--workload", "prefill"]
    assert main(["profile", str(files["model"]), *words, "--dtype", "float32"]) == 0
    printed = capsys.readouterr()
    assert "so the experts stay on disk" in printed.err and re.search(r" read +\d", printed.out)


def test_flags_that_do_not_go_with_it(files, tmp_path, capsys, fresh_accelerate):
    model, budget = str(files["model"]), "--max-resident=1GB"
    for words, cause in (
        (["generate", model, budget, "--quantize"], "hmc-hf quantize"),
        (["profile", "v4-mini", budget, f"--output-dir={tmp_path}"], "needs a checkpoint"),
        ([*finetuning.flags(output_dir=tmp_path, method="full", **files), budget], "--method lora"),
        (finetuning.flags(output_dir=tmp_path, max_resident="much", **files), "such as"),
    ):
        assert main(words) == 1 and cause in capsys.readouterr().err


def test_trl(files, tmp_path, fresh_accelerate):
    import datasets
    import peft
    import trl

    def losses(**options):
        transformers.set_seed(0)
        settings = {"max_steps": 2, "logging_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no"}
        trainer = trl.SFTTrainer(
            load(files["model"], **options),
            trl.SFTConfig(tmp_path, learning_rate=0.01, report_to=[], **settings),
            train_dataset=datasets.Dataset.from_dict({"text": ["one two six", "six six one two"]}),
            processing_class=tiny_tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=STACKS),
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:2]]

    got = losses(max_resident="150KB")
    assert got == losses() and got[1] < got[0]


def inspected(capsys, *words):
    assert main(["inspect", *map(str, words)]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_inspect_gives_commands_that_run(files, capsys, tmp_path, monkeypatch, fresh_accelerate, no_plot):
    monkeypatch.chdir(tmp_path)
    out = inspected(capsys, files["model"], "--tokens", 64)
    rows = [line.split() for line in out if re.match(r"(float32|int[48]|(mx|nv)fp[48]) ", line)]
    assert len(rows) == 6 and all(float(row[cell].replace(",", "")) > 0 for row in rows for cell in (4, 6))
    assert "Our kernels cover 100% of the arithmetic of 64 tokens." in out
    generating, tuning = (shlex.split(line.replace("DATA", str(files["data"])))[1:] for line in out[-2:])
    assert main([*generating, "--max-new-tokens=2"]) == main([*tuning, "--max-steps=1"]) == 0


@pytest.mark.parametrize(
    ("gigabytes", "advice"),
    [
        (200, r"generate \S+$"),
        (24, r"generate \S+ --max-resident 10\.\dGB$"),
        (4, "format int8"),
        (1, "does not fit"),
    ],
)
def test_inspect_answers_for_a_model_of_61_gigabytes(gigabytes, advice, tmp_path, capsys, monkeypatch):
    sizes = {"num_hidden_layers": 48, "head_dim": 128, "dtype": "bfloat16"}
    transformers.Qwen3MoeConfig(**sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(_machine, "available_bytes", lambda: gigabytes * 10**9)
    monkeypatch.setattr("hmc_hf._estimates.rates.reading", lambda *_: 1e10)
    monkeypatch.setattr("hmc_hf._estimates.rates.multiplying", lambda *_: (1e11, 1e11))
    out = inspected(capsys, tmp_path)
    assert any(line.startswith("bfloat16 61.1 -") for line in out)
    assert any(re.search(advice, line) for line in out[-3:]), out[-3:]


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp8", "nvfp4", "mxfp4"])
def test_the_bytes_of_each_format_are_those_that_quantizing_leaves(format):
    model = quietly(hmc_hf.quantize_model, tiny_models.build("qwen3_moe", torch.bfloat16), format=format)
    experts, whole = model.model.layers[0].mlp.experts, meta_model(tiny_models.tiny_config("qwen3_moe"))
    (coding,) = (one.experts for one in storage.as_quantized(torch.bfloat16) if one.format == format)
    stacks = (coding.weight(tuple(x.shape), "meta") for x in whole.model.layers[0].mlp.experts.parameters())
    assert sum(x.nbytes for one in stacks for x in one.parts.values()) == sum(
        x.nbytes for x in experts.parameters()
    )


@pytest.mark.parametrize(
    ("model_type", "stock"),
    [("granitemoe", None), ("llama4_text", "Experts"), ("qwen3_5_moe_text", "DeltaNet")],
)
def test_the_count_of_arithmetic(model_type, stock):
    model = quietly(hmc_hf.patch_model, meta_model(tiny_models.tiny_config(model_type)))
    counts = census.take(model, hmc_hf.patch_report(model), 32)
    assert any(stock in kind for kind in counts.stock) if stock else not counts.stock
    if not stock:
        real = tiny_models.build(model_type)
        real.set_experts_implementation("eager")
        with FlopCounterMode(display=False) as counter:
            real(torch.arange(32)[None])
        assert 32 * (counts.flop(32) - counts.attention_flop(32)) == pytest.approx(
            counter.get_total_flops(), rel=0.02
        )
