"""What a saved or exported model has beside its values. `scripts/vllm_check.py` has vLLM itself load them."""

import re

import pytest
import torch

import hmc_hf
from tests import tiny_models
from tests.adapters import run
from tests.finetuning import flags, save_chats, save_model
from tests.hf.test_quantized_families import UNFUSED
from tests.published import publish
from tests.quantized_models import (
    SAMPLES,
    assert_same_tensors,
    edit_tensors,
    in_stock,
    load,
    logits,
    quietly,
    read_json,
    tensors_in,
)
from tests.tiny_tokenizer import tiny_tokenizer

V4_SKIP = ["o_a_proj", "lm_head"]


def weight_keys(folder):
    keys = (key for key in tensors_in(folder) if not re.search(r"weight_(scale|zero|shape|global)", key))
    return {key.removesuffix("_packed") for key in keys}


@pytest.fixture
def v4(tmp_path):
    folder = publish(save_model(tmp_path / "v4", "deepseek_v4"))
    edit_tensors(
        folder / "model.safetensors", lambda own: own.update({"mtp.0.e_proj.weight": torch.ones(32, 32)})
    )
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def test_the_tests_names_are_the_published_ones(v4):
    def patterns(folder):
        return {re.sub(r"\d+\.", "N.", key) for key in tensors_in(folder) if not key.endswith(".scale")}

    assert patterns(v4) == patterns(SAMPLES / "fp4_deepseek_v4")


@pytest.mark.parametrize("format", ["mxfp8", "int4"])
def test_every_way_to_write_keeps_names_drafts_and_files(format, v4, tmp_path):
    model = quietly(hmc_hf.quantize_model, in_stock(v4), format=format, skip=V4_SKIP)
    hmc_hf.export_vllm(model, tmp_path / "export")
    model.save_pretrained(tmp_path / "saved")
    load(tmp_path / "export").save_pretrained(tmp_path / "again")
    assert run("quantize", v4, tmp_path / "command", "--format", format, "--layout", "vllm") == 0
    assert_same_tensors(tensors_in(tmp_path / "command"), tensors_in(tmp_path / "export"))
    for folder in (tmp_path / name for name in ("export", "saved", "again", "command")):
        assert weight_keys(folder) == weight_keys(v4), folder
        assert {path.name for path in folder.iterdir()} >= {path.name for path in v4.iterdir()}
        assert torch.equal(logits(load(folder)), logits(hmc_hf.patch_model(model)))


def test_the_published_format_is_saved_as_it_came(tmp_path):
    sample = SAMPLES / "fp4_deepseek_v4"
    hmc_hf.export_vllm(load(sample, dtype="auto"), tmp_path)
    assert tensors_in(tmp_path).keys() == load_keys(sample)


def load_keys(sample):
    return {key for key in tensors_in(sample) if key not in ("input_ids", "logits")}


def test_a_full_fine_tune_keeps_the_names(v4, tmp_path, fresh_accelerate, no_plot):
    out, data = tmp_path / "out", save_chats(tmp_path / "c.jsonl")
    assert run(*flags(model=v4, data=data, output_dir=out, max_steps=1, method="full")) == 0
    assert tensors_in(out).keys() == tensors_in(out / "checkpoint-1").keys() == tensors_in(v4).keys()
    assert (out / "preprocessor_config.json").exists()


def test_a_tokenizer_that_the_user_saved_stays(tmp_path):
    model = hmc_hf.quantize_model(in_stock(save_model(tmp_path / "base")))
    tiny_tokenizer(None).save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out/chat_template.jinja").exists()


@pytest.mark.sampled(
    "granitemoe", "mixtral", "deepseek_v4", "qwen3_vl", "ernie4_5_vl", "nemotron", "inkling2", "step3p7"
)
@pytest.mark.parametrize("model_type", sorted({*tiny_models.MODEL_TYPES} - UNFUSED - {"gpt_oss"}))
def test_an_export_has_its_experts_split(model_type, tmp_path):
    skip = V4_SKIP * (model_type == "deepseek_v4")
    model = quietly(hmc_hf.quantize_model, tiny_models.build(model_type), skip=skip)
    before = dict(model.config.quantization_config)
    try:
        hmc_hf.export_vllm(model, tmp_path)
    except ValueError as error:  # a tiny model has layers that are too narrow to quantize
        assert "vLLM fuses" in str(error)
        pytest.skip(str(error))
    assert not [key for key, one in tensors_in(tmp_path).items() if one.ndim > 2 and one.itemsize == 1]
    assert model.config.quantization_config == before and not model.hf_quantizer.is_compressed
    assert_same_tensors(*(dict(one.dequantize().named_parameters()) for one in (load(tmp_path), model)))


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("format", ["mxfp8", "int4"])
def test_skipped_experts_are_listed_under_the_names_that_vllm_asks_for(model_type, format, tmp_path):
    base, out = publish(save_model(tmp_path / "base", model_type)), tmp_path / "out"
    assert run("quantize", base, out, "--format", format, "--layout=vllm", "--skip", "layers.1.*experts") == 0
    ignored = read_json(out / "config.json")["quantization_config"]["ignore"]
    block = f"model.layers.1.{'mlp' if model_type == 'qwen3_moe' else 'block_sparse_moe'}.experts"
    assert {block, f"{block}.0.gate_proj", f"{block}.0.w1"} <= {*ignored}
    assert not [name for name in ignored if "layers.0." in name and "experts" in name]


def test_the_other_layout_says_what_vllm_would_refuse(v4, tmp_path, capsys):
    assert run("quantize", v4, tmp_path / "out", "--format=int4") == 0
    assert "vLLM cannot load" in capsys.readouterr().out


def test_vllm_gets_no_packed_embedding(tmp_path):
    base = save_model(tmp_path / "base", "granitemoe", tie_word_embeddings=True)
    with pytest.raises(ValueError, match="skip embed_tokens and lm_head"):
        hmc_hf.export_vllm(hmc_hf.quantize_model(in_stock(base), format="int4"), tmp_path / "out")
    assert run("quantize", base, tmp_path / "out", "--format=int4", "--layout=vllm") == 0
    assert "model.embed_tokens.weight" in tensors_in(tmp_path / "out")
    assert "lm_head" in read_json(tmp_path / "out/config.json")["quantization_config"]["ignore"]
