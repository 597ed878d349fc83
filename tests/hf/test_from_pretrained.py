"""Checkpoints in every format that we read, whole and broken."""

import re

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import hmc_hf
from hmc_hf import CheckpointError
from tests import tiny_models
from tests.model_parity import TOLERANCE, rows
from tests.parity import assert_near
from tests.quantized_models import (
    SAMPLES,
    assert_same_tensors,
    copy_of,
    edit_json,
    edit_tensors,
    load,
    logits,
    packed_names,
    read_json,
    tensors_in,
)
from tests.quantized_oracle import decode, draw_quantized, values_of

samples = pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.iterdir() if path.is_dir()))
QUERY, EXPERT = "model.layers.1.self_attn.q_proj.weight", "model.layers.0.mlp.experts.3.up_proj.weight"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def assert_expected(model, sample):
    expected = load_file(SAMPLES / sample / "check/expected.safetensors")
    torch.testing.assert_close(logits(model, expected["input_ids"]), expected["logits"], atol=1e-4, rtol=0)


def packed_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor.itemsize == 1 or tensor.dtype == torch.int32)


@samples
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_a_sample_loads_packed_and_gives_its_logits(sample, name, launches):
    model = load(SAMPLES / sample, backend=name, strict=True)
    assert_expected(model, sample)
    assert (launches["moe"] > 0) == (name == "cpu")
    assert all(row.precision and row.backend == name for row in rows(model, "experts"))
    on_disk = [t for key, t in tensors_in(SAMPLES / sample).items() if not re.search("^mtp|zero|g_idx", key)]
    held = [tensor for key, tensor in model.named_parameters() if "zero" not in key]
    assert packed_bytes(held) == packed_bytes(on_disk)
    assert not any(
        model.get_parameter(key + end).requires_grad
        for key in packed_names(model)
        for end in ("", "_scale_inv")
    )


@pytest.mark.slow
@samples
@pytest.mark.filterwarnings("error::hmc_hf.FallbackWarning")
def test_a_sample_generates_in_bfloat16_and_saves_what_it_loaded(sample, tmp_path, monkeypatch):
    model = hmc_hf.from_pretrained(SAMPLES / sample)
    assert model.dtype == torch.bfloat16
    assert model.generate(torch.tensor([[3, 4, 5]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 6)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again = load(tmp_path, dtype=torch.bfloat16)
    want = model.state_dict()
    if sample == "nvfp4_modelopt_qwen3_moe":  # compressed-tensors divides where ModelOpt multiplies
        want |= {key: 1 / tensor for key, tensor in want.items() if key.endswith("global_scale")}
    assert_same_tensors(again.state_dict(), want)
    folders = (tmp_path, SAMPLES / sample)
    assert_same_tensors(*({k: t for k, t in tensors_in(one).items() if "mtp" in k} for one in folders))
    assert_expected(load(tmp_path), sample)
    method = read_json(tmp_path / "config.json")["quantization_config"]["quant_method"]
    own = {"fp4_deepseek_v4": "fp8", "fp8_deepseek_v3": "fp8", "mxfp4_gpt_oss": "mxfp4"}
    is_mxfp8 = {row.precision for row in rows(model, "experts")} == {"mxfp8"}
    assert method == own.get(sample, "mxfp8" if is_mxfp8 else "compressed-tensors")
    # Stock misreads the first, refuses the second, and needs another library for the third.
    if sample != "fp8_deepseek_v3" and "hmc_hf" not in sample and method != "compressed-tensors":
        # Where it finds Triton, stock fetches a kernel for MXFP4 from the hub instead of dequantizing.
        monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: False)
        assert_expected(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), sample
        )


@pytest.mark.slow
@samples
def test_disk_offload(sample, tmp_path):
    size = sum(tensor.nbytes for tensor in load(SAMPLES / sample).parameters())
    model = load(
        SAMPLES / sample,
        device_map="auto",
        max_memory={"cpu": size * 2 // 3},
        offload_folder=tmp_path / "disk",
    )
    assert any(model.get_parameter(name).is_meta for name in packed_names(model))
    assert_expected(model, sample)
    model.save_pretrained(tmp_path / "saved")
    assert_expected(load(tmp_path / "saved"), sample)


def test_a_memory_budget_counts_packed_bytes():
    size = sum(tensor.nbytes for tensor in load(SAMPLES / "mxfp8_qwen3_moe").parameters())
    model = load(SAMPLES / "mxfp8_qwen3_moe", device_map="auto", max_memory={"cpu": size * 3 // 2})
    assert not any(tensor.is_meta for tensor in model.parameters())


def test_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--mixtral"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    copy_of("modelopt_mixtral", repository / "snapshots").rename(repository / "snapshots" / ("a" * 40))
    assert_expected(load("someone/mixtral", cache_dir=tmp_path, local_files_only=True), "modelopt_mixtral")


@samples
def test_a_config_without_a_dtype(sample, tmp_path):
    folder = copy_of(sample, tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("dtype"))
    model = load(folder, dtype="auto")
    assert model.dtype == torch.bfloat16 and logits(model, torch.tensor([[3]])).isfinite().all()


def test_modelopts_older_config_alone(tmp_path):
    folder = copy_of("modelopt_mixtral", tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    assert_expected(load(folder), "modelopt_mixtral")


def test_a_plain_checkpoint_is_patched_and_takes_every_kind_of_option(tmp_path):
    stock = tiny_models.build("qwen3_moe")
    stock.save_pretrained(tmp_path / "inner")
    options = {
        "subfolder": "inner",
        "gates": False,
        "attn_implementation": "eager",
        "router_aux_loss_coef": 0.5,
    }
    model, info = load(tmp_path, output_loading_info=True, **options)
    assert (model.config._attn_implementation, model.config.router_aux_loss_coef) == ("eager", 0.5)
    assert [row.patched for row in rows(model, "gate", "experts")[:2]] == [True, False] and not info[
        "missing_keys"
    ]
    assert_near(logits(model), logits(stock), TOLERANCE)


def test_a_model_comes_back_as_the_class_that_saved_it(tmp_path):
    model = transformers.Qwen3MoeForSequenceClassification(tiny_models.tiny_config("qwen3_moe"))
    hmc_hf.quantize_model(model).save_pretrained(tmp_path)
    assert type(load(tmp_path)) is type(model) and "score.weight" not in packed_names(model)
    assert_near(logits(load(tmp_path)), logits(model), TOLERANCE)


def block_scaled(model_type, folder, chosen, turn=(), **overrides):
    """Writes a block-scaled FP8 checkpoint of a family, and a plain one with the same values."""
    tiny_models.build(model_type, **overrides).save_pretrained(folder / "plain")
    plain, packed = {key: tensor.clone() for key, tensor in tensors_in(folder / "plain").items()}, {}
    for key, tensor in plain.items():
        if tensor.ndim > 1 and any(part in key for part in chosen) and "bias" not in key:
            weight = draw_quantized(
                "fp8", *(tensor.mT if any(part in key for part in turn) else tensor).shape
            )
            packed |= {key: weight.qdata, key + "_scale_inv": weight.scale}
            plain[key] = values_of(weight).float()
    save_file(plain, folder / "plain/model.safetensors")
    config = read_json(folder / "plain/config.json")
    (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", lambda new: new.update(config, quantization_config=FP8))
    save_file(plain | packed, folder / "model.safetensors")
    return load(folder / "plain", gates=False, experts=False, attention=False, dense=False)


@pytest.mark.parametrize(
    ("model_type", "chosen", "overrides"),
    [
        pytest.param("qwen3_moe", ["experts"], {"moe_intermediate_size": 144}, id="ragged experts"),
        pytest.param(
            "qwen3_vl_moe", ["experts"], {"hidden_size": 160, "turn": ["experts"]}, id="transposed files"
        ),
        pytest.param("gpt_oss", ["experts"], {}, id="transposed experts"),
        pytest.param("deepseek_v32", ["indexer.wq_b", "indexer.wk", "kv_b_proj"], {}, id="absorbed"),
        pytest.param("deepseek_v4", ["wo_a", "o_a_proj"], {}, id="groups inside a block"),
        pytest.param("llama4_text", ["experts", "router"], {}, id="experts that no kernel expresses"),
        pytest.param("jetmoe", ["input_linear", "output_linear"], {}, id="one projection to a module"),
        pytest.param("llama", ["_proj"], {}, id="a family that we do not list"),
        pytest.param("dbrx", ["experts"], {}, id="flat experts"),
        pytest.param("jamba", ["dt_proj"], {}, id="a weight that its parent reads"),
        pytest.param("mixtral", ["moe.gate", "lm_head", "embed_tokens"], {}, id="gate, head and embedding"),
        pytest.param("hunyuan_v1_moe", ["gate.wg"], {}, id="a gate's child"),
    ],
)
def test_block_scaled_fp8_in_any_module(model_type, chosen, overrides, tmp_path):
    want = logits(block_scaled(model_type, tmp_path, chosen, **overrides))
    model = load(tmp_path, backend="cpu")
    assert_near(logits(model), want, TOLERANCE)
    model.save_pretrained(tmp_path / "saved")
    if packed_names(model):
        assert_near(logits(load(tmp_path / "saved", dtype="auto")), want, TOLERANCE)
    assert_near(logits(model.dequantize()), want, TOLERANCE)


def test_blocks_that_a_family_cuts_through_are_refused(tmp_path):
    block_scaled("param2moe", tmp_path, ["query_key_value"])
    with pytest.raises(CheckpointError, match=r"cannot carry the scales of .*query_key_value"):
        load(tmp_path)


def test_scales_far_from_one_give_exactly_the_checkpoints_values(tmp_path):
    folder, key = copy_of("fp8_deepseek_v3", tmp_path), "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    edit_tensors(
        folder / "model.safetensors",
        lambda t: t[key + "_scale_inv"].copy_(torch.tensor([[1e-9, 3.3], [7e4, 1]])),
    )
    tensors = tensors_in(folder)
    want = decode(tensors[key], tensors[key + "_scale_inv"], (128, 128)).float()
    assert torch.equal(load(folder).dequantize().get_parameter(key), want)


def change(key, function):
    return lambda tensors: tensors.update({key: function(tensors[key]).contiguous()})


def drop(*keys):
    return lambda tensors: [tensors.pop(key) for key in keys]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (drop(QUERY + "_scale_inv"), f"no shard holds its scale, {QUERY}_scale_inv"),
        (drop(EXPERT + "_scale_inv"), f"no shard holds its scale, {EXPERT}_scale_inv"),
        (drop(QUERY), f"{QUERY}_scale_inv in model.safetensors would go unused"),
        (drop(QUERY, QUERY + "_scale_inv"), f"no weights for {QUERY}"),
        (
            drop(EXPERT, EXPERT + "_scale_inv"),
            "do not fit together into model.layers.0.mlp.experts.gate_up_proj",
        ),
        (drop("model.norm.weight"), "no weights for model.norm.weight"),
        (
            change(QUERY + "_scale_inv", torch.t),
            rf"{QUERY}_scale_inv in model.safetensors has shape \[2, 64\]",
        ),
        (change(EXPERT + "_scale_inv", lambda t: t[:, :1]), rf"{EXPERT}_scale_inv .* need \[96, 2\]"),
        (change(QUERY + "_scale_inv", torch.Tensor.float), f"{QUERY}_scale_inv in model.safetensors is F32"),
        (change(QUERY, lambda t: t[:32]), rf"{QUERY} .* the model needs \[64, 64\]"),
        (change(QUERY, torch.Tensor.bfloat16), f"{QUERY}_scale_inv in model.safetensors would go unused"),
        (change(QUERY, lambda t: t.view(torch.uint8)), f"{QUERY} in model.safetensors"),
        (change(EXPERT, torch.Tensor.bfloat16), f"{EXPERT} in model.safetensors is BF16"),
        (lambda t: t.update({QUERY + "_scale_2": torch.ones(())}), f"{QUERY}_scale_2 .* unused"),
        (
            lambda t: t.update({QUERY + "_scale": t[QUERY + "_scale_inv"].clone()}),
            f"{QUERY}_scale in .* unused",
        ),
        (
            lambda t: t.update({EXPERT.replace("weight", "input_scale"): torch.ones(())}),
            "input_scale .* unused",
        ),
        (lambda t: t.update({EXPERT + "_global_scale": torch.ones(())}), "global_scale .* unused"),
    ],
)
def test_broken_tensors(edit, message, tmp_path):
    folder = copy_of("mxfp8_qwen3_moe", tmp_path)
    edit_tensors(folder / "model.safetensors", edit)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        ("fp4_deepseek_v4", "layers.1.ffn.experts.2.w2.scale"),
        ("mxfp4_gpt_oss", "model.layers.1.mlp.experts.down_proj_scales"),
    ],
)
def test_a_missing_fp4_scale(sample, key, tmp_path):
    folder = copy_of(sample, tmp_path)
    edit_tensors(folder / "model.safetensors", drop(key))
    with pytest.raises(CheckpointError, match=f"no shard holds its scale, .*{key}"):
        load(folder)


@pytest.mark.parametrize("fault", ["truncated", "empty", "missing"])
def test_a_broken_shard_is_named(fault, tmp_path):
    shard = copy_of("modelopt_mixtral", tmp_path) / "model-00002-of-00002.safetensors"
    shard.unlink() if fault == "missing" else shard.write_bytes(
        shard.read_bytes()[: -100 if fault == "truncated" else 0]
    )
    with pytest.raises(CheckpointError, match=shard.name):
        load(shard.parent)


def settings(**changes):
    return lambda config: config["quantization_config"].update(changes)


@pytest.mark.parametrize(
    ("sample", "file", "edit", "message"),
    [
        ("mxfp8_qwen3_moe", "config.json", settings(quant_method="hqq"), "quant_method='hqq'"),
        ("mxfp8_qwen3_moe", "config.json", settings(hmc_hf_format_version=2), "reads up to 1: upgrade"),
        (
            "mxfp8_qwen3_moe",
            "config.json",
            settings(weight_block_size=[1, 16]),
            r"weight_block_size=\[1, 16\]",
        ),
        (
            "mxfp8_qwen3_moe",
            "config.json",
            lambda config: config.pop("quantization_config"),
            "has no quantization_config",
        ),
        (
            "mxfp4_gpt_oss",
            "config.json",
            lambda config: config.pop("quantization_config"),
            "has no quantization_config",
        ),
        ("fp8_deepseek_v3", "config.json", settings(weight_block_size=None), "weight_block_size=None"),
        (
            "fp8_deepseek_v3",
            "config.json",
            settings(activation_scheme="static"),
            "activation_scheme='static'",
        ),
        ("modelopt_mixtral", "config.json", settings(quant_algo="NVFP4_AWQ"), "quant_algo='NVFP4_AWQ'"),
        (
            "modelopt_mixtral",
            "model.safetensors.index.json",
            lambda index: index.clear(),
            "is no index of shards",
        ),
        (
            "compressed_tensors_qwen3_moe",
            "config.json",
            lambda config: config["quantization_config"]["config_groups"]["group_0"].update(
                format="marlin-24"
            ),
            "format='marlin-24'",
        ),
        (
            "modelslim_qwen3_moe",
            "quant_model_description.json",
            lambda d: d.update({QUERY: "W4A8"}),
            f"{QUERY}='W4A8'",
        ),
        (
            "modelslim_qwen3_moe",
            "quant_model_description.json",
            lambda d: d["metadata"].update(quarot={}),
            "quarot",
        ),
    ],
)
def test_an_unknown_format_is_named(sample, file, edit, message, tmp_path):
    folder = copy_of(sample, tmp_path)
    edit_json(folder / file, edit)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_other_loads_in_the_process_stay_stock():
    load(SAMPLES / "mxfp8_qwen3_moe")
    assert not packed_names(transformers.AutoModelForCausalLM.from_pretrained(SAMPLES / "mxfp8_qwen3_moe"))
