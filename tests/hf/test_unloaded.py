"""Tensors that the model class never loads reach whatever is written from it."""

import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import hmc_hf
from hmc_hf import CheckpointError, _unloaded
from hmc_hf._cli import main
from hmc_hf._loading import read_config
from tests import tiny_models
from tests.quantized_models import (
    SAMPLES,
    assert_same_tensors,
    copy_of,
    edit_tensors,
    load,
    quietly,
    read_json,
    tensors_in,
)

STALE = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    "model.rotary_emb.inv_freq": torch.ones(8),
}


def extras(layers):
    return {
        "mtp.fc.weight": torch.randn(64, 128).bfloat16(),
        "mtp.layers.0.mlp.experts.gate_up_proj": torch.randn(2, 64, 64),
        f"model.layers.{layers}.mlp.experts.0.up_proj.weight": torch.randn(96, 64).half(),
        f"model.layers.{layers}.hc_attn_scale": torch.randn(3),
        "model.visual.steps": torch.tensor(7),
    }


def with_extras(folder, model_type="qwen3_moe", more=None, **overrides):
    model = tiny_models.build(model_type, num_hidden_layers=1, **overrides)
    model.save_pretrained(folder)
    added = extras(1)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(added | (more or {})))
    return model, added


def indexed_tensors(folder):
    tensors, index = tensors_in(folder), read_json(folder / "model.safetensors.index.json")
    assert index["weight_map"].keys() == tensors.keys() and not (folder / "model.safetensors").exists()
    assert set(index["weight_map"].values()) == {path.name for path in folder.glob("*.safetensors")}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


@pytest.mark.parametrize(("pickled", "shard_size"), [(False, "1GB"), (True, "200KB")])
def test_carrying_over_to_a_saved_model(pickled, shard_size, tmp_path, monkeypatch):
    base, out = tmp_path / "base", tmp_path / "out"
    tied = {"lm_head.weight": torch.zeros(256, 64)}
    model, added = with_extras(base, more=STALE | tied, tie_word_embeddings=True)
    if pickled:
        added["mtp.transposed"] = added["mtp.fc.weight"].T
        torch.save(tensors_in(base) | added, base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    found = pickle.loads(pickle.dumps(_unloaded.find(str(base), read_config(str(base)))))
    assert sorted(found.keys) == sorted(added)
    assert (
        str(found) == f"{len(added)} tensors that the model does not load (model.layers.1, model.visual, mtp)"
    )
    model.save_pretrained(out, max_shard_size=shard_size)
    own, shards = tensors_in(out), len(list(out.glob("*.safetensors")))
    monkeypatch.setattr(_unloaded, "_SHARD_BYTES", 20_000)
    for _ in range(2):
        found.carry_over(out)
        assert_same_tensors(indexed_tensors(out), own | added)
    assert len(list(out.glob("*.safetensors"))) >= shards + 3
    again, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert_same_tensors(again.state_dict(), model.state_dict())
    assert "mtp.fc.weight" in info["unexpected_keys"]


def test_a_base_that_has_changed_is_named(tmp_path):
    model, _ = with_extras(tmp_path / "base")
    found = _unloaded.find(str(tmp_path / "base"), model.config)
    model.save_pretrained(tmp_path / "out")
    save_file({"mtp.fc.weight": torch.ones(1)}, tmp_path / "base/model.safetensors")
    with pytest.raises(CheckpointError, match=r"base/model\.safetensors has changed"):
        found.carry_over(tmp_path / "out")


@pytest.mark.parametrize("sample", ["fp4_deepseek_v4", "mxfp4_gpt_oss", "modelslim_qwen3_moe"])
def test_scales_go_with_their_weights(sample):
    found = _unloaded.find(str(SAMPLES / sample), read_config(str(SAMPLES / sample)))
    assert found.keys == (["mtp.0.e_proj.scale", "mtp.0.e_proj.weight"] if "v4" in sample else [])


def exclusions(folder):
    settings = read_json(folder / "config.json")["quantization_config"]
    return settings.get("ignore") or settings["modules_to_not_convert"]


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("mixtral", "transformers"), ("mixtral", "vllm"), ("deepseek_v4", "transformers")],
)
def test_every_way_to_quantize_carries_them(model_type, layout, tmp_path, capsys, caplog):
    """Both families rename keys on saving, with patterns that fit the draft layers' too."""
    base, command = tmp_path / "base", tmp_path / "command"
    _, added = with_extras(base / "inner", model_type)
    assert quietly(main, ["quantize", str(base / "inner"), str(command), "--layout", layout]) == 0
    assert "Carried over unchanged: 5 tensors" in capsys.readouterr().out
    want = tensors_in(command)
    assert_same_tensors({key: want[key] for key in added}, added)
    assert {"mtp.fc", "mtp.layers.0.mlp.experts"} <= set(exclusions(command))
    models = [quietly(hmc_hf.quantize_model, load(base, subfolder="inner")), load(command)]
    shutil.rmtree(base)
    for number, model in enumerate(models):
        out = tmp_path / str(number)
        hmc_hf.export_vllm(model, out) if layout == "vllm" else model.save_pretrained(out)
        assert_same_tensors(tensors_in(out), want)
        assert exclusions(out) == exclusions(command)
    assert caplog.text.count("also gets, unchanged, 5 tensors") == 2


def test_layers_that_the_user_cut_stay_out(tmp_path):
    tiny_models.build("qwen3_moe", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    edit_tensors(tmp_path / "base/model.safetensors", lambda tensors: tensors.update(extras(2)))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", num_hidden_layers=1)
    hmc_hf.quantize_model(model).save_pretrained(tmp_path / "out", save_original_format=False)
    assert tensors_in(tmp_path / "out").keys() == {*model.state_dict(), *extras(2)}


def test_a_quantized_draft_gets_the_scale_names_of_each_layout(tmp_path):
    folder, key = copy_of("compressed_tensors_qwen3_moe", tmp_path), "model.layers.9.eh_proj.weight"
    codes, scales = torch.randn(8, 64).to(torch.float8_e4m3fn), torch.randint(255, (8, 2), dtype=torch.uint8)
    edit_tensors(folder / "model.safetensors", lambda t: t.update({key: codes, f"{key}_scale": scales}))
    model = load(folder)
    model.save_pretrained(tmp_path / "_scale_inv", max_shard_size="100KB")
    hmc_hf.export_vllm(model, tmp_path / "_scale")
    for ending in ("_scale_inv", "_scale"):
        drafts = {name: one for name, one in tensors_in(tmp_path / ending).items() if "eh_proj" in name}
        assert_same_tensors(drafts, {key: codes, key + ending: scales})
        assert "model.layers.9.eh_proj" not in exclusions(tmp_path / ending)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(key))
    with pytest.raises(CheckpointError, match=f"{key}_scale in model.safetensors would go unused"):
        load(folder)
