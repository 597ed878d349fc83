"""Quantizing to integers and FP4, saving as compressed-tensors, and 8-bit activations."""

import copy
import io
import os
import subprocess
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import hmc_hf
from hmc_hf._cli import main
from hmc_kernels._compat import is_before
from tests import tiny_models
from tests.model_parity import TOLERANCE, assert_same, patch, rows, tokens, train_step
from tests.parity import assert_near, relative_error
from tests.quantized_models import (
    assert_same_tensors,
    edit_tensors,
    load,
    logits,
    packed_names,
    quietly,
    read_json,
    tensors_in,
)

#: The error of a normal matrix in each.
ERRORS = {"int4": 0.09, "int8": 0.006, "nvfp4": 0.095, "mxfp4": 0.125}
formats = pytest.mark.parametrize("format", ERRORS)
LORA = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def quantized(model_type="granitemoe", format="int4", dtype=torch.float32, skip=(), **overrides):
    stock = tiny_models.build(model_type, dtype, **{"tie_word_embeddings": True} | overrides)
    return quietly(hmc_hf.quantize_model, stock, format=format, skip=skip)


def twin_of(model):
    return copy.deepcopy(model).dequantize()


def assert_saved_alike(stock, format, folder):
    """In memory and by the command."""
    stock.save_pretrained(folder / "source")
    model = quietly(hmc_hf.quantize_model, copy.deepcopy(stock), format=format)
    twin = twin_of(model)
    for name in packed_names(model):
        assert (
            relative_error(twin.get_parameter(name), stock.get_parameter(name).double()) < ERRORS[format]
        ), name
    assert_near(logits(model), logits(twin), TOLERANCE)

    model.save_pretrained(folder / "saved")
    loaded = load(folder / "saved")
    assert_same_tensors(dict(loaded.named_parameters()), dict(model.named_parameters()))
    assert_near(logits(loaded), logits(twin), TOLERANCE)
    assert (
        quietly(main, ["quantize", str(folder / "source"), str(folder / "converted"), "--format", format])
        == 0
    )
    assert_same_tensors(tensors_in(folder / "converted"), tensors_in(folder / "saved"))
    assert read_json(folder / "saved/config.json") == read_json(folder / "converted/config.json")
    return loaded


@pytest.mark.parametrize("model_type", tiny_models.MODEL_TYPES)
@pytest.mark.sampled(
    "qwen3",
    "deepseek",
    "gpt_oss",
    "granitemoe",
    "llama4",
    "ernie",
    "step3",
    "inkling",
    "nemotron_h",
    "mixtral",
    "dbrx",
    "aria",
)
def test_every_family_in_int4(model_type, tmp_path):
    model = assert_saved_alike(tiny_models.build(model_type), "int4", tmp_path)
    assert all(tensor.ndim == 2 for key, tensor in tensors_in(tmp_path / "saved").items() if "packed" in key)
    assert {row.precision for row in rows(model, "experts")} <= {"int4", None}


@formats
@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "llama"])
def test_each_format_with_a_tied_embedding(model_type, format, tmp_path):
    model = assert_saved_alike(tiny_models.build(model_type, tie_word_embeddings=True), format, tmp_path)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    assert head.weight is embedding.weight and head.weight_scale_inv is embedding.weight_scale_inv
    assert not any(key.startswith("lm_head") for key in tensors_in(tmp_path / "saved"))
    precisions = {row.module.rpartition(".")[2]: row.precision for row in rows(model, "linear", "experts")}
    assert precisions["lm_head"] == "int8"
    assert precisions["q_proj"] == (format if model_type == "llama" else "int8")
    assert precisions["down_proj" if model_type == "llama" else "experts"] == format
    model.dequantize()
    assert head.weight is embedding.weight and head.weight.dtype == torch.float32


DECODE = """
import json, sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
from compressed_tensors import QuantizationConfig
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.utils.match import match_name

for folder in map(Path, sys.argv[1:]):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(settings)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for module in {key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")}:
        assert module not in config.ignore
        schemes = list(config.config_groups.values())
        named = [one for one in schemes if any(match_name(module, target) for target in one.targets)]
        (scheme,) = named or [one for one in schemes if "Linear" in one.targets]
        own = {key[len(module) + 1 :]: t for key, t in tensors.items() if key.startswith(module + ".")}
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        values[module + ".weight"] = compressor.decompress(own, scheme)["weight"]
    save_file({key: t.contiguous() for key, t in values.items()}, folder / "decoded.st")
"""


def test_the_compressed_tensors_library_decodes_our_files_to_the_same_values(tmp_path):
    peers = Path(sys.prefix) / "peers"
    if is_before("2.10") or not (peers / "compressed_tensors").is_dir():
        pytest.skip("compressed-tensors needs torch 2.10, and scripts/setup installs it")
    models = {
        format: quantized("qwen3_moe", format, torch.bfloat16, moe_intermediate_size=96) for format in ERRORS
    }
    samples = ("awq_qwen3_moe", "fp8_by_row_glm4_moe", "w4a8_modelslim_qwen3_moe")
    models |= {name: load(Path(__file__).parents[1] / "checkpoints" / name) for name in samples}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    folders = [tmp_path / name for name in models]
    subprocess.run(
        [sys.executable, "-c", DECODE, *folders], env=os.environ | {"PYTHONPATH": str(peers)}, check=True
    )
    for name, model in models.items():
        count = len(packed_names(model))
        model.dequantize().save_pretrained(tmp_path / name / "values")
        got, want = load_file(tmp_path / name / "decoded.st"), tensors_in(tmp_path / name / "values")
        assert len(got) > count
        for key, tensor in got.items():
            assert torch.equal(tensor, want[key].to(tensor.dtype)), (name, key)


def test_granites_experts_have_the_names_that_vllm_reads(tmp_path):
    quantized(format="nvfp4").save_pretrained(tmp_path)
    tensors, experts = tensors_in(tmp_path), "model.layers.1.block_sparse_moe.experts.2."
    gate, up, _ = (tensors[f"{experts}{name}_proj.weight_global_scale"] for name in ("gate", "up", "down"))
    assert gate == up and not any("input_linear" in key for key in tensors)
    settings = read_json(tmp_path / "config.json")["quantization_config"]
    assert {"lm_head", "model.embed_tokens"} < {*settings["config_groups"]["group_1"]["targets"]}


def test_a_model_with_a_packed_embedding_keeps_its_dtype_and_its_checks():
    model = quantized(dtype=torch.bfloat16).to(torch.float32)
    assert model.dtype == model.model.dtype == logits(model).dtype == torch.float32
    for wrong in (-1, tiny_models.VOCAB_SIZE):
        with pytest.raises(IndexError):
            model(torch.tensor([[wrong]]))
    with pytest.raises(ValueError, match="cannot be resized"):
        model.resize_token_embeddings(300)
    with pytest.raises(ValueError, match="leave out save_original_format"):
        model.save_pretrained("unwritten", save_original_format=False)
    with pytest.raises(ValueError, match=r"an adapter on an embedding .* `skip`"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"]))
    torch.save(patch(model, activations="int8"), file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert (
        torch.equal(logits(again), logits(model)) and again.lm_head.weight is again.model.embed_tokens.weight
    )


@pytest.mark.parametrize("skip", ["lm_head", "embed_tokens"])
def test_skipping_either_of_a_tied_pair_leaves_both(skip):
    model = patch(quantized(skip=[skip]))
    assert (
        model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.is_floating_point()
    )
    assert "named to be skipped" in rows(model, "linear")[-1].reason


def test_an_embedding_that_scales_its_rows_is_packed_unless_its_model_reads_it():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    stock = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(vocab_size=256, **sizes))
    model = hmc_hf.quantize_model(stock, format="int8")
    assert "model.embed_tokens.weight" in packed_names(model)
    assert_near(logits(model), logits(twin_of(model)), TOLERANCE)
    assert (
        "reads model.embed_tokens.weight directly"
        in rows(patch(quantized("gemma4_text")), "linear")[-1].reason
    )


@pytest.mark.parametrize("kept", [("lm_head",), ("lm_head", "model.embed_tokens")], ids=["head", "both"])
def test_a_source_may_hold_a_tied_weight_under_either_name(kept, tmp_path):
    tiny_models.build("granitemoe", tie_word_embeddings=True).save_pretrained(tmp_path / "source")

    def rename(tensors):
        weight = tensors.pop("model.embed_tokens.weight")
        tensors.update({f"{name}.weight": weight.clone() for name in kept})

    edit_tensors(tmp_path / "source/model.safetensors", rename)
    assert main(["quantize", str(tmp_path / "source"), str(tmp_path / "out"), "--format", "int4"]) == 0
    model = load(tmp_path / "out", disable_mmap=True)
    assert model.lm_head.weight_scale_inv is model.model.embed_tokens.weight_scale_inv
    assert_near(logits(model), logits(quantized()), TOLERANCE)


def test_it_compiles_whole():
    model = patch(quantized(num_hidden_layers=1), activations="int8")
    assert_near(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits(model), TOLERANCE)


def test_a_tied_pair_can_be_offloaded(tmp_path):
    (model := quantized()).save_pretrained(tmp_path)
    places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    loaded = load(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    assert loaded.lm_head.weight.is_meta
    assert_near(logits(loaded), logits(model), TOLERANCE)


def median_error(got, want):
    """Of the tokens, since one may change experts."""
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).median()


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **LORA))


@formats
def test_lora_and_the_fused_loss_train_on_packed_weights(format, launches):
    model = quantized(format=format)
    want = train_step(with_lora(twin_of(model)))
    del want["logits"]
    assert_same(train_step(with_lora(patch(model, fused_loss=True))), want)
    assert launches["cross_entropy"] and launches["moe_backward"]


@pytest.mark.parametrize(
    ("model_type", "format"), [("granitemoe", "int4"), ("gpt_oss", "nvfp4"), ("deepseek_v4", "int8")]
)
def test_8_bit_activations_are_opt_in_reported_and_near(model_type, format):
    model, ids = quantized(model_type, format, tie_word_embeddings=False), tokens(1, 3)
    exact = logits(patch(model), ids)
    assert not any(row.activations for row in hmc_hf.patch_report(model).rows)
    with warnings.catch_warnings(action="error"):
        got = logits(hmc_hf.patch_model(model, activations="int8", dense=False), ids)
    packed = [row for row in rows(model, "linear", "experts") if row.precision]
    assert {row.activations for row in packed} == {"int8"}
    assert f"cpu, {format}, int8 activations" in str(hmc_hf.patch_report(model))
    assert 1e-4 < median_error(got, exact) < 0.06
    assert torch.equal(logits(model, ids), got)  # now through bound launches
    assert median_error(logits(patch(model, activations="int8", backend="reference"), ids), got) < 1e-2
    assert torch.equal(logits(patch(model), ids), exact)


def test_8_bit_activations_say_where_they_cannot_apply():
    model = quantized(format="mxfp8")
    with pytest.warns(hmc_hf.FallbackWarning, match="no effect until the model is quantized to integers"):
        hmc_hf.patch_model(model, activations="int8")
    assert "mxfp8 has no integer product" in rows(model, "experts")[0].reason
    with pytest.raises(ValueError, match="activations must be None or one of"):
        hmc_hf.patch_model(model, activations="int4")
    with pytest.raises(ValueError, match="format must be one of mxfp8, int4"):
        hmc_hf.quantize_model(tiny_models.build("mixtral"), format="int3")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate any --format int4", "--format needs --quantize"),
        ("bench v4-mini --activations int8", "--activations needs integer or FP4 weights"),
        ("finetune --model m --data d --output-dir o --quantize --activations int8", "--activations needs"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(words, message, capsys):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err
