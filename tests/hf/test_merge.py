"""`hmc-hf merge`. The oracle is PEFT's own merge, on stock transformers in float32."""

import re
import signal

import peft
import pytest
import torch
import transformers

import hmc_hf
from hmc_hf._loading import auto_class, named_class, read_config
from hmc_hf._quantized import writing
from tests import ranks, tiny_models
from tests.adapters import assert_rounded_alike, run, save_adapter
from tests.finetuning import contents, die_in, fail_in, run_command, save_model
from tests.hf.test_unloaded import with_extras
from tests.published import publish
from tests.quantized_models import (
    SAMPLES,
    assert_same_tensors,
    copy_of,
    edit_json,
    edit_tensors,
    in_stock,
    load,
    quietly,
    read_json,
    tensors_in,
)
from tests.tiny_tokenizer import tiny_tokenizer


def stock(folder):
    config = read_config(str(folder))
    loader = named_class(config) or auto_class(config)
    model, info = in_stock(folder, loader, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"]
    return model


def dequantized(folder):
    return hmc_hf.unpatch_model(load(folder)).dequantize()


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "base", tmp_path / "adapter", tmp_path / "out"


@pytest.mark.sampled(
    "granitemoe", "mixtral", "deepseek_v4", "qwen3_vl", "ernie4_5_vl", "nemotron", "inkling2", "step3p7"
)
@pytest.mark.parametrize("model_type", tiny_models.MODEL_TYPES)
def test_every_family(model_type, paths):
    base, adapter, out = paths
    save_model(base, model_type)
    want = save_adapter(stock(base), base, adapter).merge_and_unload()
    assert run("merge", adapter, out, "--max-shard-size", "300KB") == 0
    assert tensors_in(out).keys() == tensors_in(base).keys()
    assert_rounded_alike(stock(out).state_dict(), want.state_dict())


@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v4", "gpt_oss", "qwen3_vl_moe"])
@pytest.mark.parametrize("format", [None, "int4", "mxfp8"])
def test_the_keys_are_the_published_ones(model_type, format, paths, tmp_path):
    base, adapter, out = paths
    original = publish(save_model(tmp_path / "original", model_type))
    assert run("quantize", original, base, "--format", format) == 0 if format else original.rename(base)
    want = save_adapter(dequantized(base) if format else stock(base), base, adapter).merge_and_unload()
    assert run("merge", adapter, out) == 0
    assert tensors_in(out).keys() == tensors_in(original if format else base).keys()
    config = read_json(out / "config.json")
    assert config["dtype"] == "bfloat16" and "quantization_config" not in config
    assert tensors_in(out)[max(tensors_in(out), key=lambda key: "embed" in key)].dtype == torch.bfloat16
    assert_rounded_alike(stock(out).state_dict(), want.state_dict())


@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.iterdir()))
def test_every_quantized_layout(sample, paths, tmp_path):
    (_, adapter, out), base = paths, copy_of(sample, tmp_path)
    want = save_adapter(dequantized(base), base, adapter).merge_and_unload()
    assert run("merge", adapter, out) == 0
    assert not {"hf_quant_config.json", "quant_model_description.json"} & {
        path.name for path in out.iterdir()
    }
    assert_rounded_alike(stock(out).state_dict(), want.state_dict())
    if "v4" in sample:
        assert [key for key in tensors_in(out) if "mtp" in key] == ["mtp.0.e_proj.weight"]
        assert tensors_in(out)["mtp.0.e_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 9}},
        {"use_dora": True, "target_parameters": None},
        {"bias": "all"},
        {"lora_bias": True, "target_parameters": None},
        {"modules_to_save": ["norm", "lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 7]},
        {"target_parameters": ["gate.weight", "experts.down_proj"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_loras_options(options, paths):
    base, adapter, out = paths
    save_model(base, attention_bias=True)
    want = save_adapter(stock(base), base, adapter, **options).merge_and_unload()
    assert run("merge", adapter, out) == 0
    assert_rounded_alike(stock(out).state_dict(), want.state_dict())


@pytest.mark.parametrize("end", ["lm_head", "embed_tokens"])
def test_an_adapted_end_is_untied(end, paths, capsys):
    base, adapter, out = paths
    save_model(base, tie_word_embeddings=True)
    tuned, ids = (
        save_adapter(stock(base), base, adapter, 0.3, target_modules=[end]),
        torch.arange(3, 20)[None],
    )
    assert run("merge", adapter, out) == 0 and "no longer tied" in capsys.readouterr().out
    got, before = stock(out), stock(base).lm_head.weight.bfloat16().float()
    other = got.model.embed_tokens if end == "lm_head" else got.lm_head
    assert torch.equal(other.weight, before)
    assert (got(ids).logits - tuned(ids).logits).norm() < 0.2 * (
        stock(base)(ids).logits - tuned(ids).logits
    ).norm()


def test_it_keeps_draft_layers_and_files_and_takes_the_adapters_own(paths):
    base, adapter, out = paths
    model, added = with_extras(base)
    tiny_tokenizer().save_pretrained(base)
    for name in ("preprocessor_config.json", "special_tokens_map.json"):
        (base / name).write_text("{}")
    save_adapter(model, base, adapter)
    tiny_tokenizer("{{ messages }}").save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=[2, 4]).save_pretrained(adapter)
    before = contents(base), contents(adapter)
    assert run("merge", adapter, out) == 0 and (contents(base), contents(adapter)) == before
    got = tensors_in(out)
    assert_same_tensors(
        {key: got[key].to(added[key].dtype) for key in added},
        {key: t.to(got[key].dtype).to(t.dtype) for key, t in added.items()},
    )
    assert (out / "preprocessor_config.json").exists() and not (out / "special_tokens_map.json").exists()
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert read_json(out / "generation_config.json")["eos_token_id"] == [2, 4]
    assert not (out / "adapter_config.json").exists()


@pytest.mark.parametrize("format", ["int4", "mxfp8", "nvfp4"])
def test_an_adapter_that_was_trained_on_rounded_weights(format, paths, tmp_path):
    base, adapter, out = paths
    save_model(base, "granitemoe")
    rounded = hmc_hf.quantize_model(stock(base), format=format).dequantize()
    want = save_adapter(rounded, base, adapter, trained_on={"quantize": True, "format": format})
    assert run("merge", adapter, out) == 0
    assert_rounded_alike(stock(out).state_dict(), want.merge_and_unload().state_dict())
    assert run("merge", adapter, tmp_path / "original", "--base", base) == 0
    want = peft.PeftModel.from_pretrained(stock(base), adapter).merge_and_unload()
    assert_rounded_alike(stock(tmp_path / "original").state_dict(), want.state_dict())


def printed_share(capsys):
    out, err = capsys.readouterr()
    return float(re.search(r"([-\d.]+)% of the update survives", out)[1]) / 100, err


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("command", "format"), [("merge", "int4"), ("merge", "mxfp4"), ("quantize", "mxfp8")]
)
def test_a_quantized_result_and_the_share_that_survives(model_type, command, format, paths, capsys):
    base, adapter, out = paths
    save_model(base, model_type)
    after, before = save_adapter(stock(base), base, adapter).merge_and_unload(), stock(base)
    deltas = {name: weight - before.get_parameter(name) for name, weight in after.named_parameters()}
    after, before = (
        quietly(hmc_hf.quantize_model, one, format=format).dequantize() for one in (after, before)
    )
    kept = sum(((after.get_parameter(n) - before.get_parameter(n)) * d).sum() for n, d in deltas.items())
    assert run(command, adapter, out, "--format", format) == 0
    assert printed_share(capsys)[0] == pytest.approx(
        kept.item() / sum(d.square().sum().item() for d in deltas.values()), abs=2e-3
    )
    for name, weight in dequantized(out).named_parameters():
        assert ((weight - after.get_parameter(name)).abs() > 1e-6).float().mean() < 1e-3, name


def test_four_bits_from_a_four_bit_base_are_refused(paths, tmp_path, capsys):
    (base, adapter, out), original = paths, save_model(tmp_path / "original")
    assert run("quantize", original, base, "--format", "int4") == 0
    save_adapter(load(base), base, adapter, 0.005, target_modules=[])
    assert run("merge", adapter, out, "--format", "int4") == 1
    share, message = printed_share(capsys)
    assert share < 0.5 and not list(tmp_path.glob("*out*"))
    assert all(way in message for way in ("--base", "bfloat16", "int8", "attached"))
    assert run("merge", adapter, out, "--format", "int4", "--base", original) == 0
    assert printed_share(capsys)[0] > 0.9


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"alora_invocation_tokens": [5]}, "keep it attached"),
        ({"base_model_name_or_path": "/gone"}, "--base"),
        ({"r": 1}, "does not load"),
    ],
)
def test_an_adapter_that_cannot_be_merged(change, words, paths, capsys):
    base, adapter, out = paths
    save_adapter(stock(save_model(base)), base, adapter)
    edit_json(adapter / "adapter_config.json", lambda config: config.update(change))
    assert run("merge", adapter, out) == 1 and words in capsys.readouterr().err and not out.exists()


def test_bad_arguments_change_nothing(paths, tmp_path, capsys):
    base, adapter, out = paths
    save_adapter(stock(save_model(base)), base, adapter)
    other, broken = save_model(tmp_path / "other", "granitemoe"), tmp_path / "broken"
    save_adapter(stock(base), base, broken)
    edit_tensors(broken / "adapter_model.safetensors", lambda own: own[max(own)].fill_(torch.nan))
    before = contents(tmp_path)
    for words, message in (
        ((base, out), "is no adapter"),
        ((adapter, base), "never overwritten"),
        ((adapter, adapter), "never overwritten"),
        ((adapter, other), "not an empty folder"),
        ((adapter, out, "--skip", "q_proj"), "needs a --format"),
        ((adapter, out, "--base", other), "adapter_model.safetensors"),
        ((adapter, out, "--base", broken), "is an adapter itself"),
        ((broken, out), "with the adapter, holds NaN"),
    ):
        assert run("merge", *words) == 1 and message in capsys.readouterr().err, words
    assert contents(tmp_path) == before


def test_a_merge_that_fails_or_is_killed_leaves_no_model(paths, tmp_path, monkeypatch):
    base, adapter, out = paths
    save_adapter(stock(save_model(base)), base, adapter)
    before, words = contents(tmp_path), ["merge", str(adapter), str(out), "--max-shard-size=100KB"]
    with monkeypatch.context() as context:
        fail_in(context, writing, "save_file", 2)
        assert run(*words) == 130 and contents(tmp_path) == before
    codes, output = ranks.start(1, run_command, words, (die_in, writing.__name__, "write_json", 2))
    assert codes == [-signal.SIGKILL] and not out.exists(), output
    assert run(*words) == 0 and sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base", "out"]
