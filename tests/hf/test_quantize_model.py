import copy
import io

import peft
import pytest
import torch
import transformers

import hmc_hf
from tests import tiny_models
from tests.model_parity import TOLERANCE, assert_same, generate, patch, rows, tokens, train_step
from tests.parity import assert_near
from tests.quantized_models import (
    SAMPLES,
    assert_same_tensors,
    edit_json,
    edit_tensors,
    in_stock,
    load,
    logits,
    packed_names,
    quietly,
    read_json,
    round_weights,
    tensors_in,
)


def twins(model_type="qwen3_moe", dtype=torch.float32, skip=(), **overrides):
    """A stock model with rounded weights, and the quantized model."""
    stock = tiny_models.build(model_type, dtype, **overrides)
    model = quietly(hmc_hf.quantize_model, copy.deepcopy(stock), skip=skip)
    for name in packed_names(model):
        stock.get_parameter(name).requires_grad_(False)
    return round_weights(stock, packed_names(model)), model


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "deepseek_v4", "deepseek_v32"])
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_gradients_pass_through_and_decoding_agrees(model_type, name, launches):
    stock, model = twins(model_type)
    launches.clear()
    patch(model, backend=name, strict=True)
    assert_same(train_step(model), train_step(stock))
    assert_same(generate(model, tokens(1, 9)), generate(stock, tokens(1, 9)))
    assert (launches["moe_backward"] > 0) == (name == "cpu")
    assert (launches["mla"] > 0) == (name == "cpu" and "deepseek" in model_type)


def test_what_keeps_its_precision_is_reported_with_the_reason():
    _, model = twins("deepseek_v4", skip=["layers.1.mlp", "q_b_proj"])
    report = {row.module: row for row in rows(patch(model), "linear", "experts")}
    assert all(bool(row.precision) != ("in high precision" in (row.reason or "")) for row in report.values())
    for name, reason in {
        "lm_head": "output head",
        "model.layers.1.self_attn.compressor.indexer.q_b_proj": "indexer",
        "model.layers.1.mlp.experts": "named to be skipped",
        "model.layers.0.self_attn.q_b_proj": "named to be skipped",
    }.items():
        assert reason in report[name].reason
    assert (
        report["model.layers.0.self_attn.o_a_proj"].precision
        == report["model.layers.0.mlp.experts"].precision
        == "mxfp8"
    )
    assert not any(part in name for name in packed_names(model) for part in ("mlp.gate.", "_hc", "embed"))


def test_a_model_that_shares_the_config_is_not_touched():
    config = tiny_models.tiny_config("qwen3_moe")
    model, other = (transformers.Qwen3MoeForCausalLM(config) for _ in range(2))
    hmc_hf.quantize_model(model)
    assert not hasattr(other.config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config is not config


def test_a_vision_tower_keeps_its_precision():
    names = packed_names(twins("qwen3_vl_moe")[1])
    assert names and all("language_model" in name for name in names)


def test_a_layer_with_a_ragged_block_is_left_with_a_warning():
    with pytest.warns(
        hmc_hf.FallbackWarning, match=r"layers.\*.mlp.experts: its 48 inputs are no multiple of 32"
    ):
        model = hmc_hf.quantize_model(tiny_models.build("qwen3_moe", moe_intermediate_size=48))
    assert all("self_attn" in name for name in packed_names(model))


def test_patching_quantizing_and_unpatching_in_any_order(launches):
    stock, _ = twins()
    model = hmc_hf.quantize_model(patch(tiny_models.build("qwen3_moe"), backend="reference", mxfp8=True))
    launches.clear()
    assert_near(logits(model), logits(stock), TOLERANCE)
    assert not launches and {row.precision for row in rows(model, "experts")} == {"mxfp8"}
    assert_near(logits(hmc_hf.unpatch_model(model)), logits(stock), TOLERANCE)
    assert launches["moe"] and not launches["route"]
    assert_near(logits(patch(model, mxfp8=True)), logits(stock), TOLERANCE)
    model.dequantize()
    assert_same_tensors(model.state_dict(), stock.state_dict())
    assert_near(logits(model), logits(stock), TOLERANCE)
    assert all(row.patched and not row.precision for row in rows(model, "experts", "linear"))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_a_copy_runs_and_saves(clone, tmp_path):
    model = load(SAMPLES / "modelopt_mixtral")
    other = clone(model)
    assert torch.equal(logits(other), logits(model))
    other.save_pretrained(tmp_path)
    assert_same_tensors(load(tmp_path).state_dict(), model.state_dict())


def test_a_cast_leaves_codes_and_scales_alone():
    model = load(SAMPLES / "fp8_deepseek_v3")
    want = logits(model)
    before = {
        key: tensor.clone()
        for key, tensor in model.state_dict().items()
        if key.removesuffix("_scale_inv") in packed_names(model)
    }
    model.to(torch.bfloat16)
    assert_same_tensors({key: model.get_parameter(key) for key in before}, before)
    assert logits(model).dtype == torch.bfloat16
    assert (logits(model).float() - want).norm() < 0.1 * want.norm()
    assert all(weight.is_meta for weight in model.to("meta").parameters())


def test_autocast_and_compile():
    stock, model = twins(num_hidden_layers=1)
    with torch.autocast("cpu"):
        assert_near(logits(patch(model)), logits(stock), 0.05)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(logits(compiled), logits(stock), TOLERANCE)


def with_lora(model, **targets):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **targets))
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        assert weight.dtype == torch.float32
        weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.mark.parametrize("sample", ["mxfp8_qwen3_moe", "fp8_deepseek_v3"])
def test_a_trainer_step_with_lora_on_the_first_layer(sample, tmp_path):
    targets = {"target_modules": r".*layers\.0\.self_attn\.o_proj"}
    plain = hmc_hf.unpatch_model(load(SAMPLES / sample)).dequantize()
    model, plain = with_lora(load(SAMPLES / sample), **targets), with_lora(plain, **targets)
    ids = tokens() % 64
    assert_same(train_step(model, ids), train_step(plain, ids))
    before = {name: weight.clone() for name, weight in model.named_parameters() if weight.requires_grad}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0.1, use_cpu=True, report_to=[]
    )
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]
    ).train()
    assert not any(torch.equal(model.get_parameter(name), weight) for name, weight in before.items())


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_lora_on_packed_experts_applies_to_their_values(model_type):
    targets = {
        "target_modules": ["q_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    stock, model = (with_lora(one, **targets) for one in twins(model_type))
    assert_same(train_step(patch(model)), train_step(stock))
    with pytest.raises(ValueError, match=r"packed weights.*model\.dequantize\(\) first"):
        model.merge_and_unload()
    model.dequantize()
    assert_near(logits(model.merge_and_unload()), logits(stock), TOLERANCE)


def test_a_saved_adapter_loads_onto_a_quantized_model(tmp_path):
    sample = SAMPLES / "mxfp8_qwen3_moe"
    trained = with_lora(load(sample), target_modules=["q_proj"])
    trained.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load(sample), tmp_path)), logits(trained))
    model = load(sample)
    model.load_adapter(tmp_path)
    assert torch.equal(logits(model), logits(trained))


@pytest.mark.parametrize("sample", ["fp4_deepseek_v4", "mxfp4_gpt_oss", "fp8_deepseek_v3"])
def test_lora_on_loaded_experts_is_the_adapter_of_their_dequantized_copy(sample, launches):
    def adapt(model):
        torch.manual_seed(0)
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain = adapt(hmc_hf.unpatch_model(load(SAMPLES / sample)).dequantize())
    want, model = train_step(plain, tokens() % 64), adapt(load(SAMPLES / sample))
    launches.clear()
    assert_same(train_step(model, tokens() % 64), want)
    assert launches["moe_backward"] and not launches["dequantize"]


def test_experts_that_were_loaded_stacked_are_still_saved_split(tmp_path):
    stock, model = twins("mixtral", torch.bfloat16)
    model.save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.7.w3.weight_scale_inv" in tensors_in(tmp_path)
    settings = read_json(tmp_path / "config.json")["quantization_config"]
    assert (settings["quant_method"], settings["hmc_hf_format_version"]) == ("mxfp8", 1)
    assert {"lm_head", "model.embed_tokens", "model.layers.0.mlp.gate"} <= set(
        settings["modules_to_not_convert"]
    )
    assert_same_tensors(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict()
    )


def test_stock_refuses_experts_that_were_saved_under_their_names_in_memory(tmp_path):
    _, model = twins()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_tensors(load(tmp_path).state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="open this checkpoint with hmc_hf"):
        in_stock(tmp_path)
    model.save_pretrained(tmp_path)
    assert read_json(tmp_path / "config.json")["quantization_config"]["scale_fmt"] == "ue8m0"


def test_the_export_has_modelopts_layout(tmp_path):
    model = load(SAMPLES / "modelopt_mixtral", dtype=torch.bfloat16)
    hmc_hf.export_vllm(model, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(SAMPLES / "modelopt_mixtral"))
    got, want = (
        read_json(folder / "hf_quant_config.json")
        for folder in (tmp_path / "out", SAMPLES / "modelopt_mixtral")
    )
    assert got["quantization"] == want["quantization"]
    settings = read_json(tmp_path / "out/config.json")["quantization_config"]
    assert (settings["quant_method"], settings["ignore"]) == (
        "modelopt",
        want["quantization"]["exclude_modules"],
    )
    with pytest.raises(FileExistsError, match="not an empty folder"):
        hmc_hf.export_vllm(model, tmp_path / "out")
    model.save_pretrained(tmp_path / "ours")
    assert any(key.endswith("_scale_inv") for key in tensors_in(tmp_path / "ours"))


def test_an_earlier_releases_export_of_stacked_experts_loads(tmp_path):
    _, model = twins("granitemoe")
    model.save_pretrained(tmp_path)
    edit_tensors(
        tmp_path / "model.safetensors",
        lambda own: own.update({key.removesuffix("_inv"): own.pop(key) for key in list(own)}),
    )
    settings = {"quant_method": "modelopt", "quant_algo": "MXFP8", "hmc_hf_format_version": 1}
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    assert "model.layers.0.block_sparse_moe.input_linear.weight_scale" in tensors_in(tmp_path)
    assert_same_tensors(load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny_models.build("mixtral"), "is not quantized"),
        (lambda: twins("deepseek_v4")[1], "wo_a.* skip lm_head and o_a_proj"),
        (lambda: twins("deepseek_v4", skip=["o_a_proj", "q_a_proj"])[1], "vLLM fuses .*wq_a with"),
        (lambda: twins("deepseek_v4", skip=["o_a_proj", "up_proj"])[1], "vLLM fuses .*w3 with"),
        (lambda: twins("qwen3_5_moe_text", skip=["in_proj_z"])[1], "vLLM fuses .*in_proj_z with"),
        (lambda: twins("qwen3_5_moe_text", skip=["in_proj_a"])[1], "vLLM fuses .*in_proj_a with"),
        (lambda: twins(skip=["k_proj"])[1], "vLLM fuses .*k_proj with"),
        (lambda: twins("gpt_oss")[1], "only in their published MXFP4"),
    ],
)
def test_what_vllm_would_misread_is_not_exported(build, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hmc_hf.export_vllm(build(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_bad_input_leaves_the_model_as_it_was():
    model = tiny_models.build("qwen3_moe")
    with pytest.raises(ValueError, match="no module matches 'oproj'"):
        hmc_hf.quantize_model(model, skip=["oproj"])
    with pytest.raises(TypeError, match="skip must be a list"):
        hmc_hf.quantize_model(model, skip=[3])
    with pytest.raises(TypeError, match="PreTrainedModel, not Linear"):
        hmc_hf.quantize_model(model.lm_head)
    with pytest.raises(ValueError, match="offloaded, on disk or not loaded"):
        hmc_hf.quantize_model(copy.deepcopy(model).to("meta"))
    with pytest.raises(ValueError, match="already quantized"):
        hmc_hf.quantize_model(twins()[1])
    model.model.layers[3].self_attn.v_proj.weight.data[5, 5] = torch.inf
    with pytest.raises(ValueError, match=r"layers.3.self_attn.v_proj.weight holds NaN or Inf"):
        hmc_hf.quantize_model(model)
    assert not packed_names(model) and not hasattr(model, "hf_quantizer")
