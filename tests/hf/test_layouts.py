"""Checkpoints in the layouts of compressed-tensors, ModelOpt, GPTQ, AWQ and msmodelslim, whole and broken."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from hmc_hf import CheckpointError
from hmc_hf._quantized.files import Source
from tests import tiny_models
from tests import written_layouts as layouts
from tests.hf.test_from_pretrained import assert_expected, change, drop, settings
from tests.model_parity import TOLERANCE, rows
from tests.parity import assert_near
from tests.quantized_models import (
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

DESCRIPTION = "quant_model_description.json"
ATTENTION, EXPERTS = r".*self_attn\.\w_proj", r".*experts\.\d+\.\w+"
QUERY, EXPERT = "model.layers.1.self_attn.q_proj.", "model.layers.0.mlp.experts.3.up_proj."


def group(format, bits, kind="int", strategy="group", targets=("Linear",), **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True} | more
    return {"format": format, "targets": list(targets), "weights": weights}


def compressed(*groups):
    named = {f"group_{number}": one for number, one in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": named}


def packed(bits, **more):
    return group("pack-quantized", bits, **{"group_size": 32} | more)


def gptq(**more):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False} | more


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def write(folder, plain, config, *writers):
    """Replaces matrices of a plain checkpoint. The writers are for attention and experts, or one for both.

    Labels in place of a config are msmodelslim's. `plain` gets the values that the new tensors mean.
    """
    values, tensors, labels = tensors_in(plain), {}, {}
    for key, tensor in list(values.items()):
        own, module = {key: tensor}, key.removesuffix(".weight")
        kind = next((at for at, one in ((0, ATTENTION), (-1, EXPERTS)) if re.fullmatch(one, module)), None)
        if kind is not None and writers[kind]:
            own, meant = writers[kind](tuple(tensor.shape))
            own, values[key] = (
                {f"{module}.{name}": one.contiguous() for name, one in own.items()},
                meant.float(),
            )
        tensors |= own
        if isinstance(config, tuple):
            labels |= dict.fromkeys(own, "FLOAT" if kind is None else config[kind])
    fields = read_json(plain / "config.json")
    if isinstance(config, tuple):
        others = {"version": "1.0.0", "group_size": 32, "kv_cache_type": "C8", "optional": {"quarot": {}}}
        (folder / DESCRIPTION).write_text(
            json.dumps(labels | others | {"layers.0.self_attn.quant_type": "INT8"})
        )
    else:
        fields["quantization_config"] = config
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(tensors, folder / ("quant_model_weight.safetensors" if labels else "model.safetensors"))
    save_file({key: tensor.clone() for key, tensor in values.items()}, plain / "model.safetensors")


def plain_checkpoint(folder, model_type="qwen3_moe", **overrides):
    tiny_models.build(model_type, **overrides).save_pretrained(folder / "plain")
    return folder / "plain"


def assert_loads_and_saves(folder, precision):
    want, model = load(folder / "plain"), load(folder)
    assert {row.precision for row in rows(model, "experts")} == {precision}
    assert_near(logits(model), logits(want), TOLERANCE)
    model.save_pretrained(folder / "saved")
    for one in (model, load(folder / "saved")):
        torch.testing.assert_close(one.dequantize().state_dict(), want.state_dict(), rtol=5e-7, atol=0)


MIXED_LAYERS = {
    f"model.layers.{layer}.{name}": {"quant_algo": algorithm}
    for layer in range(2)
    for name, algorithm in (
        ("mlp.experts", "NVFP4"),
        ("self_attn.q_proj", "FP8"),
        ("self_attn.o_proj", "FP8"),
    )
}
CASES = {
    **{
        f"{bits} bits in words": (
            f"int{4 if bits < 5 else 8}",
            compressed(packed(bits, symmetric=bits % 2 == 0)),
            partial(layouts.pack_quantized, bits=bits, zero_points=bits % 2),
        )
        for bits in (2, 3, 5, 8)
    },
    "int4 by row": (
        "int4",
        compressed(packed(4, strategy="channel")),
        partial(layouts.pack_quantized, group=0),
    ),
    "int4 and int8 by pattern": (
        "int4",
        compressed(packed(8, targets=["re:.*self_attn"]), packed(4, symmetric=False, group_size=16)),
        partial(layouts.pack_quantized, bits=8),
        partial(layouts.pack_quantized, group=16, zero_points=True),
    ),
    "int8 by row and tensor": (
        "int8",
        compressed(*(group("int-quantized", 8, strategy=one) for one in ("channel", "tensor"))),
        layouts.int8,
        partial(layouts.int8, block=(0, 0)),
    ),
    "int8 by block": (
        "int8",
        compressed(group("int-quantized", 8, strategy="block", block_structure=[40, 32], symmetric=False)),
        partial(layouts.int8, block=(40, 32), zero_points=True),
    ),
    "fp8 by tensor and block": (
        "fp8",
        compressed(
            group("float-quantized", 8, "float", "tensor"),
            group("float-quantized", 8, "float", "block", block_structure=[64, 64]),
        ),
        partial(layouts.fp8, block=(0, 0), axes=1),
        partial(layouts.fp8, block=(64, 64)),
    ),
    "nvfp4 and mxfp4": (
        "mxfp4",
        compressed(
            group("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
            group("mxfp4-pack-quantized", 4, "float", group_size=32),
        ),
        partial(layouts.nvfp4, modelopt=False),
        partial(layouts.mx, bits=4, name="weight_packed"),
    ),
    "ModelOpt's FP8": ("fp8", {"quant_algo": "FP8"}, partial(layouts.fp8, block=(0, 0), axes=0)),
    "ModelOpt's FP8 by row": ("fp8", modelopt("FP8_PER_CHANNEL_PER_TOKEN"), partial(layouts.fp8, axes=1)),
    "ModelOpt's FP8 by block": ("fp8", modelopt("FP8_PB_WO"), partial(layouts.fp8, block=(128, 128), axes=4)),
    "ModelOpt mixed": (
        "nvfp4",
        modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS),
        partial(layouts.fp8, block=(0, 0), axes=0),
        layouts.nvfp4,
    ),
    **{
        f"GPTQ in {bits} bits": (
            f"int{4 if bits < 5 else 8}",
            gptq(bits=bits),
            partial(layouts.gptq, bits=bits),
        )
        for bits in (2, 3, 8)
    },
    "GPTQ by row": ("int4", gptq(group_size=-1, desc_act=True), partial(layouts.gptq, group=0)),
    "GPTQ with overrides": (
        "int4",
        gptq(
            group_size=64,
            format="gptq_v2",
            dynamic={"+:.*attn.*": {"bits": 8, "group_size": 32}, "-:.*gate$": {}},
        ),
        partial(layouts.gptq, bits=8, less=0),
        partial(layouts.gptq, group=64, less=0),
    ),
    "AutoRound": (
        "int4",
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4, "group_size": 32},
        layouts.awq,
    ),
    "W8A8": ("int8", ("W8A8",), layouts.w8a8, partial(layouts.w8a8, in_64_bits=True)),
    "W8A8_MIX and groups": (
        "int8",
        ("W8A8_MIX", "W8A8_DYNAMIC"),
        partial(layouts.w8a8, mix=True),
        partial(layouts.w8a8_dynamic, group=32),
    ),
    "WFP8 and W4A8": ("int4", ("WFP8AFP8_DYNAMIC", "W4A8_DYNAMIC"), layouts.wfp8, layouts.w4a8),
    "msmodelslim's MX": ("mxfp4", ("W8A8_MXFP8", "W4A8_MXFP"), layouts.mx, partial(layouts.mx, bits=4)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layout_gives_its_values_before_and_after_saving(name, tmp_path):
    precision, *how = CASES[name]
    write(tmp_path, plain_checkpoint(tmp_path, moe_intermediate_size=96), *how)
    assert_loads_and_saves(tmp_path, precision)


def test_nvidias_deepseek_v4(tmp_path):
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "moe_quant_algo": "NVFP4"}
    write(tmp_path, plain_checkpoint(tmp_path, "deepseek_v4"), config, None, layouts.nvfp4)
    key = next(key for key in tensors_in(tmp_path) if key.endswith("wq_b.weight"))
    tensors, values = layouts.fp8(tensors_in(tmp_path)[key].shape, (128, 128))
    dense = {key: tensors["weight"], key.replace("weight", "scale"): tensors["weight_scale"]}
    edit_tensors(tmp_path / "model.safetensors", lambda all: all.update(dense))
    edit_tensors(tmp_path / "plain/model.safetensors", lambda all: all.update({key: values.float()}))
    assert_loads_and_saves(tmp_path, "nvfp4")


def test_split_experts_of_a_family_that_saves_stacks_are_joined_whether_packed_or_not(tmp_path):
    stock = tiny_models.build("qwen3_vl_moe")
    plain = plain_checkpoint(tmp_path, "qwen3_vl_moe")
    stacks = {name: weight.data for name, weight in stock.named_parameters() if ".experts." in name}
    tensors, labels = {key: t for key, t in tensors_in(plain).items() if ".experts." not in key}, {}
    for name, stack in stacks.items():
        owner, _, last = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else ("down_proj",)
        for expert, matrices in enumerate(stack):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                own = {"weight": matrix.clone()}
                if ".layers.0." not in name:
                    own, values = layouts.w8a8_dynamic(tuple(matrix.shape))
                    matrix.copy_(values)
                    labels[f"{owner}.{expert}.{part}.weight"] = "W8A8_DYNAMIC"
                tensors |= {f"{owner}.{expert}.{part}.{end}": tensor for end, tensor in own.items()}
    save_file(tensors, tmp_path / "quant_model_weights.safetensors")
    (tmp_path / DESCRIPTION).write_text(json.dumps(labels))
    (tmp_path / "config.json").write_text((plain / "config.json").read_text())
    model = load(tmp_path)
    assert [row.precision for row in rows(model, "experts")][:2] == [None, "int8"]
    assert_near(logits(model), logits(stock), TOLERANCE)


def test_split_fp8_experts_that_are_held_transposed_are_saved_split(tmp_path):
    stock = tiny_models.build("llama4_text")
    tensors = {key: tensor for key, tensor in stock.state_dict().items() if ".experts." not in key}
    for name, stack in ((name, t) for name, t in stock.state_dict().items() if ".experts." in name):
        owner, _, last = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else ("down_proj",)
        for expert, matrices in enumerate(stack.mT):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                own, values = layouts.fp8(tuple(matrix.shape), (128, 128), name="weight_scale_inv")
                tensors |= {f"{owner}.{expert}.{part}.{end}": tensor for end, tensor in own.items()}
                matrix.copy_(values)
    stock.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    stock.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    load(tmp_path).save_pretrained(tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        assert_near(logits(load(folder)), logits(stock), TOLERANCE)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    folder = copy_of("int4_deepseek_v3", tmp_path)
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config", "AutoModelForCausalLM": "modeling.Model"}
    edit_json(folder / "config.json", lambda config: config.update(model_type="kimi_k2", auto_map=code))
    assert_expected(load(folder), "int4_deepseek_v3")


def test_a_draft_layer_is_carried_in_the_layout_of_the_rest(tmp_path):
    write(tmp_path, plain_checkpoint(tmp_path, "glm4_moe", num_hidden_layers=3), gptq(), layouts.gptq)
    edit_json(
        tmp_path / "config.json",
        lambda config: config.update(num_hidden_layers=2, num_nextn_predict_layers=1),
    )
    model = load(tmp_path)
    assert not any(".layers.2." in name for name in packed_names(model))
    model.save_pretrained(tmp_path / "saved")
    load(tmp_path / "saved").save_pretrained(tmp_path / "again")
    assert_same_tensors(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "saved"))
    edit_json(tmp_path / "again/config.json", lambda config: config.update(num_hidden_layers=3))
    assert_near(logits(load(tmp_path / "again")), logits(load(tmp_path / "plain")), TOLERANCE)


def test_scales_for_activations_and_the_cache_are_reported(tmp_path, caplog):
    load(copy_of("nvfp4_modelopt_qwen3_moe", tmp_path))
    assert re.search(r"input_scale and \d+ more tensors are not used, since they are for", caplog.text)


ZEROS, GPTQ, AWQ = "int4_zero_points_qwen3_moe", "gptq_qwen3_moe", "awq_qwen3_moe"
NVFP4, SLIM = "nvfp4_modelopt_qwen3_moe", "w4a8_modelslim_qwen3_moe"


@pytest.mark.parametrize("module", [QUERY, EXPERT], ids=["linear", "expert"])
@pytest.mark.parametrize(
    ("sample", "name"),
    [
        *((ZEROS, f"weight_{name}") for name in ("scale", "zero_point", "shape")),
        *((sample, name) for sample in (GPTQ, AWQ) for name in ("scales", "qzeros")),
        *((NVFP4, name) for name in ("weight_scale", "weight_scale_2")),
        *((SLIM, name) for name in ("weight_scale", "weight_offset")),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(sample, name, module, tmp_path):
    key = module + name
    for at, edit in enumerate((drop(key), change(key, lambda t: torch.stack((t, t, t), -1)))):
        folder = copy_of(sample, tmp_path / str(at))
        edit_tensors(next(folder.glob("*.safetensors")), edit)
        with pytest.raises(CheckpointError, match=rf"{key}\b"):
            load(folder)


def add(key, tensor):
    return lambda tensors: tensors.update({key: tensor})


@pytest.mark.parametrize(
    ("sample", "edit", "message"),
    [
        (GPTQ, change(EXPERT + "g_idx", lambda t: t + 1), f"{EXPERT}g_idx .* each run of 128 inputs"),
        (GPTQ, change(EXPERT + "g_idx", lambda t: t[:5]), rf"{EXPERT}g_idx .* has shape \[5\]"),
        (GPTQ, drop(EXPERT + "qweight"), "do not fit together into model.layers.0.mlp.experts.gate_up_proj"),
        (GPTQ, drop(QUERY + "qweight"), f"{QUERY}g_idx .* unused"),
        (AWQ, add(QUERY + "g_idx", torch.zeros(128).int()), f"{QUERY}g_idx .* unused"),
        (ZEROS, change(QUERY + "weight_shape", lambda t: t // 2), rf"the \[64, 64\] in {QUERY}weight_shape"),
        (NVFP4, add(EXPERT + "pre_quant_scale", torch.ones(64)), f"{EXPERT}pre_quant_scale .* unused"),
        (NVFP4, add(EXPERT + "weight_zero_point", torch.ones(64)), f"{EXPERT}weight_zero_point .* unused"),
        (SLIM, change(EXPERT + "weight_offset", lambda t: t + 1), f"{EXPERT}weight_offset .* is not zero"),
    ],
)
def test_tensors_that_would_change_the_meaning_are_named(sample, edit, message, tmp_path):
    folder = copy_of(sample, tmp_path)
    edit_tensors(next(folder.glob("*.safetensors")), edit)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def weights(**changes):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)


def test_zero_points_that_the_config_denies_are_unused(tmp_path):
    folder = copy_of(ZEROS, tmp_path)
    edit_json(folder / "config.json", weights(symmetric=True))
    with pytest.raises(CheckpointError, match=r"weight_zero_point .* unused"):
        load(folder)


def test_scales_that_restart_at_each_head_are_refused_with_that_cause(tmp_path):
    folder, key = copy_of("fp8_deepseek_v3", tmp_path), "model.layers.0.self_attn.o_proj.weight_scale_inv"
    edit_tensors(folder / "model.safetensors", change(key, lambda t: t.repeat(2, 1)))
    with pytest.raises(CheckpointError, match=f"{key} .* restart at each head, as MiMo"):
        load(folder)


@pytest.mark.parametrize(
    ("sample", "file", "edit", "message"),
    [
        (
            ZEROS,
            "config.json",
            settings(transform_config={"config_groups": {"R1": {}}}),
            "such as a rotation",
        ),
        (ZEROS, "config.json", settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (ZEROS, "config.json", settings(config_groups=[1]), "is malformed"),
        (ZEROS, "config.json", weights(actorder="group"), "actorder='group'.* order of their activations"),
        (ZEROS, "config.json", weights(group_size=24), "group_size=24.* multiple of 16"),
        (ZEROS, "config.json", weights(num_bits=16), "num_bits=16"),
        (GPTQ, "config.json", settings(desc_act=True), "desc_act=True"),
        (GPTQ, "config.json", settings(format="marlin"), "format='marlin'"),
        (GPTQ, "config.json", settings(dynamic={"(": {"bits": 8}}), "is malformed"),
        (AWQ, "config.json", settings(version="gemv"), "version='gemv'"),
        (NVFP4, "config.json", settings(quant_algo="NVFP4_SVD"), "NVFP4_SVD"),
        ("fp4_deepseek_v4", "config.json", settings(moe_quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        (
            SLIM,
            DESCRIPTION,
            lambda d: d.update({QUERY + "weight": "W4A4_FLATQUANT_DYNAMIC"}),
            "must run with",
        ),
        (SLIM, DESCRIPTION, lambda d: d.update({QUERY + "div.mul_scale": "FLOAT"}), "must run with"),
    ],
)
def test_what_cannot_run_exactly_is_refused_before_any_weight_is_fetched(
    sample, file, edit, message, tmp_path, monkeypatch
):
    folder = copy_of(sample, tmp_path)
    edit_json(folder / file, edit)
    monkeypatch.setattr(Source, "shards", lambda *_: pytest.fail("it asked for the weights"))
    with pytest.raises(CheckpointError, match=message):
        load(folder)
