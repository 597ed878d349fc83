"""What `import hmc_hf` does to transformers' own ways to load, and what it leaves alone."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import hmc_hf
from hmc_hf import _transformers_loader
from tests import tiny_models
from tests.adapters import run, save_adapter
from tests.finetuning import save_model
from tests.model_parity import assert_same, tokens, train_step
from tests.on_disk.models import with_lora
from tests.parity import assert_near
from tests.quantized_models import SAMPLES, edit_json, in_stock, load, logits, packed_names


@pytest.fixture
def int4(tmp_path):
    assert (
        run("quantize", save_model(tmp_path / "base", "granitemoe"), tmp_path / "int4", "--format=int4") == 0
    )
    return tmp_path / "int4"


@pytest.mark.parametrize("words", [[], ["--layout=vllm"], ["--format=int4"], ["--format=nvfp4"]], ids=str)
def test_it_opens_what_we_write(words, tmp_path):
    folder = tmp_path / "out"
    assert run("quantize", save_model(tmp_path / "base", "granitemoe"), folder, *words) == 0
    want, pipeline = logits(load(folder)), transformers.pipeline("text-generation", folder.as_posix())
    direct = transformers.GraniteMoeForCausalLM.from_pretrained(pretrained_model_name_or_path=folder)
    for model in (AutoModelForCausalLM.from_pretrained(folder), direct, pipeline.model):
        assert packed_names(model)
        assert_near(logits(model), want, 1e-4)
    assert pipeline("one", max_new_tokens=2)[0]["generated_text"].startswith("one")


def test_a_released_checkpoint_opens():
    sample = SAMPLES / "hmc_hf_v1_granitemoe"
    model, info = AutoModelForCausalLM.from_pretrained(sample, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"]
    assert_near(logits(model, tokens() % 64), logits(load(sample), tokens() % 64), 1e-4)


def test_an_adapter_on_it_opens(int4, tmp_path):
    want = logits(save_adapter(load(int4), int4, tmp_path / "adapter"))
    for loader in (AutoModelForCausalLM, transformers.GraniteMoeForCausalLM):
        assert_near(logits(loader.from_pretrained(tmp_path / "adapter")), want, 1e-4)


def test_other_classes_open_it(tmp_path):
    folder = tmp_path / "int4"
    assert run("quantize", save_model(tmp_path / "base"), folder, "--format=int4") == 0
    want = load(folder).model(tokens()).last_hidden_state
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    for model in (transformers.AutoModel.from_pretrained(folder), scorer.model):
        assert_near(model(tokens()).last_hidden_state, want, 1e-4)
    assert scorer.score.weight.shape == (3, 64) and scorer.score.weight.isfinite().all()


def test_other_loads_are_transformers_own(int4, tmp_path, monkeypatch):
    edit_json(int4 / "config.json", lambda config: config["quantization_config"].pop("hmc_hf_format_version"))
    assert run("quantize", save_model(tmp_path / "qwen"), tmp_path / "mxfp8") == 0
    monkeypatch.setattr(_transformers_loader, "load_base", None)
    for loader in (AutoModelForCausalLM, transformers.Qwen3MoeForCausalLM):
        for folder in (tmp_path / "qwen", tmp_path / "mxfp8", SAMPLES / "mxfp8_qwen3_moe"):
            model = loader.from_pretrained(folder)
            assert not packed_names(model) and not any(row.patched for row in hmc_hf.patch_report(model).rows)
    for folder in (int4, tmp_path / "absent"):
        with pytest.raises((ImportError, OSError)) as want:
            in_stock(folder, transformers.GraniteMoeForCausalLM)
        with pytest.raises(want.type) as got:
            transformers.GraniteMoeForCausalLM.from_pretrained(folder)
        assert str(got.value) == str(want.value)


def test_a_later_format_is_refused(int4):
    edit_json(
        int4 / "config.json", lambda config: config["quantization_config"].update(hmc_hf_format_version=9)
    )
    with pytest.raises(hmc_hf.CheckpointError, match="upgrade"):
        AutoModelForCausalLM.from_pretrained(int4)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "deepseek_v4"])
def test_our_experts_by_name(model_type, tmp_path, launches):
    stock, later = in_stock(save_model(tmp_path, model_type)), in_stock(tmp_path)
    later.set_experts_implementation("hmc_hf")
    later.gradient_checkpointing_enable()
    want = train_step(stock.train(), tokens())
    for model in (later, AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="hmc_hf")):
        launches.clear()
        assert_same(train_step(model.train(), tokens()), want)
        assert launches["moe_backward"] and not launches["route"]
        assert {row.kind for row in hmc_hf.patch_report(model).rows if row.patched} == {"experts"}
        launches.clear()
        model.set_experts_implementation("eager")
        logits(model)
        assert not launches and not any(row.patched for row in hmc_hf.patch_report(model).rows)


def test_experts_by_name_take_lora_and_step_down(tmp_path, launches):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path), experts_implementation="hmc_hf")
    assert_same(train_step(with_lora(model), tokens()), train_step(with_lora(in_stock(tmp_path)), tokens()))
    assert launches["moe_backward"]
    model = tiny_models.build("qwen3_moe", hidden_act="tanh")
    want = logits(model)
    model.set_experts_implementation("hmc_hf")
    with pytest.warns(hmc_hf.FallbackWarning, match="(?i)tanh"):
        assert_near(logits(model), want, 1e-5)
