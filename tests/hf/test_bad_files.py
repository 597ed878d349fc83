"""Files that are damaged, that point out of their folder or that expand, in every way to read a model."""

import io
import itertools
import json
import shutil
import zipfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import hmc_hf
from hmc_hf import CheckpointError, _loading
from hmc_hf._cli import main
from hmc_hf._generate import prompts
from hmc_hf._generate.prompts import MAX_PROMPT
from hmc_hf._quantized import files
from tests import tiny_models
from tests.quantized_models import (
    assert_same_tensors,
    copy_of,
    edit_json,
    edit_tensors,
    load,
    read_json,
    tensors_in,
)
from tests.tiny_tokenizer import tiny_tokenizer

INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"
ALL = ("python", "generate", "quantize", "profile", "bench")
TEXT, ADAPTER = ALL[1:], ALL[:2]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    model = tiny_models.build("qwen3_moe", num_hidden_layers=1, num_experts=2)
    model.save_pretrained(root / "model", max_shard_size="200KB")
    tiny_tokenizer().save_pretrained(root / "model")
    shutil.copytree(root / "model", root / "pickled", ignore=shutil.ignore_patterns("model*"))
    torch.save(tensors_in(root / "model"), root / "pickled/pytorch_model.bin")
    model.name_or_path = str(root / "model")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(model, lora).save_pretrained(root / "adapter")
    model.generation_config.save_pretrained(root / "adapter")
    return root


@pytest.fixture
def root(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "root"))


@pytest.fixture
def refused(tmp_path, capsys):
    """Asserts that each of these ways to read a folder gives one line, with these words in it."""

    def check(folder, ways, *words):
        out = tmp_path / "out"
        flags = {"quantize": [out], "profile": ["--output-dir", out], "generate": ["--max-new-tokens", 2]}
        for way in ways:
            capsys.readouterr()
            if way == "python":
                with pytest.raises(CheckpointError) as raised:
                    hmc_hf.from_pretrained(folder)
                message = str(raised.value)
            else:
                assert main([way, str(folder), *map(str, flags.get(way, ()))]) == 1
                message = capsys.readouterr().err.strip()
            assert "\n" not in message and all(word in message for word in words), (way, message)
            assert not out.exists()

    return check


@pytest.mark.parametrize(
    ("file", "ways"),
    [
        ("model/config.json", (*ALL, "inspect")),
        ("model/generation_config.json", ALL),
        (f"model/{INDEX}", ALL),
        (f"model/{SHARD}", ALL),
        ("pickled/pytorch_model.bin", ALL),
        ("model/tokenizer.json", TEXT[:3]),
        ("model/tokenizer_config.json", TEXT[:3]),
        ("adapter/adapter_config.json", ADAPTER),
        ("adapter/adapter_model.safetensors", ADAPTER),
        ("adapter/generation_config.json", ADAPTER),
    ],
)
def test_a_damaged_file_is_named(file, ways, root, refused):
    path = root / file
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    refused(path.parent, ways, path.name)
    nested = b'{"a":' * 400 + b"1" + b"}" * 400
    for content, way in zip((b"", b"\xff" * 99, b"[1]", b"[" * 99_999, nested), itertools.cycle(ways)):
        path.write_bytes(content)
        refused(path.parent, [way], path.name)
    path.unlink()
    path.symlink_to("nowhere")
    refused(path.parent, ways[:1], path.name)


def test_an_unreadable_file_is_named(root, refused, monkeypatch):
    """Permissions do not bind root, so the refusal is simulated."""

    def guarded(path, *args, opened=Path.open, **kwargs):
        if path.name == locked:
            raise PermissionError(13, "Permission denied", str(path))
        return opened(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", guarded)
    for locked in ("config.json", SHARD):
        refused(root / "model", ALL[:3], locked, "permissions")


@pytest.mark.parametrize(
    ("file", "fields", "ways", "word"),
    [
        ("model/config.json", {"num_hidden_layers": 10**9}, (*ALL, "inspect"), "limit is 1,024"),
        ("model/config.json", {"num_labels": 10**9}, ["inspect"], "num_labels"),
        ("model/config.json", {"text_config": {"num_experts": 10**9}}, ["inspect"], "num_experts"),
        ("model/config.json", {"vocab_size": 10**9}, ["python", "profile"], "embed_tokens"),
        ("model/config.json", {"hidden_act": "none"}, ["python", "inspect", "bench"], "none"),
        ("model/config.json", {"dtype": "pi"}, ["python"], "dtype"),
        ("model/config.json", {"transformers_weights": 5}, ["quantize"], "must name a file"),
        ("model/config.json", {"transformers_weights": "gone.safetensors"}, ["quantize"], "has no gone"),
        ("model/config.json", {"configuration_files": ["../config.1.json"]}, ["inspect"], "outside"),
        ("model/generation_config.json", {"eos_token_id": "</s>"}, ["python"], "eos_token_id"),
        (f"model/{INDEX}", {"weight_map": {"a": [1]}}, ["python"], "must name a file"),
        (f"model/{INDEX}", {"weight_map": {}}, ["python"], "no index"),
        ("model/tokenizer.json", {"model": {"vocab": {"a": 4 * 10**9}}}, TEXT[:2], "token id"),
        ("model/tokenizer.json", {"normalizer": 5}, ["generate"], "no usable tokenizer"),
        ("model/tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.1.json"]}, TEXT[:2], "outs"),
        ("model/tokenizer_config.json", {"vocab": "../pickled/tokenizer.json"}, TEXT[:2], "outside"),
        ("adapter/adapter_config.json", {"r": 10**9}, ADAPTER, "limit"),
        ("adapter/adapter_config.json", {"rank_pattern": {"q_proj": 60_000}}, ADAPTER, "rank of 60,000"),
        ("adapter/adapter_config.json", {"layer_replication": [[0, 10**9]]}, ADAPTER, "limit"),
        ("adapter/adapter_config.json", {"r": 4}, ["python"], "size mismatch"),
        ("adapter/adapter_config.json", {"base_model_name_or_path": [1]}, ADAPTER, "no base model"),
        ("adapter/adapter_config.json", {"base_model_name_or_path": "./gone"}, ADAPTER, "not there"),
    ],
)
def test_a_bad_field_is_named(file, fields, ways, word, root, refused):
    edit_json(root / file, lambda content: content.update(fields))
    refused((root / file).parent, ways, Path(file).name, word)


def test_a_stale_path_in_a_tokenizers_config_does_no_harm(root):
    edit_json(root / "model/tokenizer_config.json", lambda c: c.update(tokenizer_file="/gone/tokenizer.json"))
    assert len(_loading.read_tokenizer(str(root / "model"))) == len(tiny_tokenizer())


def test_weights_outside_the_folder_are_refused(root, refused):
    folder, outside = root / "model", root / "x.safetensors"
    save_file(tensors_in(folder), outside)
    names = ("../x.safetensors", str(outside), "inner/../../x.safetensors")
    for name in names:
        edit_json(folder / INDEX, lambda index, name=name: index.update(weight_map={"a": name}))
        refused(folder, ALL, INDEX, "outside")
    shutil.copy(folder / INDEX, folder / "model.safetensors.index.fp16.json")
    with pytest.raises(CheckpointError, match=r"index\.fp16\.json .* outside"):
        load(folder, variant="fp16")
    for name in names:
        edit_json(folder / "config.json", lambda config, name=name: config.update(transformers_weights=name))
        refused(folder, ALL, "transformers_weights", "outside")


def test_linked_shards_of_one_name_stay_apart(root, tmp_path, capsys):
    folder, want = root / "model", load(root / "model").state_dict()
    index = read_json(folder / INDEX)
    for part, shard in zip("ab", sorted(folder.glob("*.safetensors")), strict=True):
        (folder / part).mkdir()
        (folder / part / "w.safetensors").symlink_to(shard.rename(tmp_path / part))
        own = [key for key, name in index["weight_map"].items() if name == shard.name]
        index["weight_map"] |= dict.fromkeys(own, f"{part}/w.safetensors")
    (folder / INDEX).write_text(json.dumps(index))
    (folder / "original").mkdir()
    assert_same_tensors(load(folder).state_dict(), want)
    for source in ("model", "pickled"):
        assert main(["quantize", str(root / source), str(tmp_path / source)]) == 0
    assert_same_tensors(tensors_in(tmp_path / "model"), tensors_in(tmp_path / "pickled"))
    assert "other weights: original." in capsys.readouterr().out


def test_weights_of_another_shape_are_named(root, refused):
    key, shard = min(read_json(root / "model" / INDEX)["weight_map"].items())
    edit_tensors(root / "model" / shard, lambda tensors: tensors.update({key: torch.ones(3)}))
    refused(root / "model", ALL, key, shard)


def test_weights_that_expand(root, refused):
    path = root / "pickled/pytorch_model.bin"
    torch.save({"a": torch.ones(1).expand(10**5, 10**5)}, path)
    refused(path.parent, ALL[:1], path.name, "larger than the file")
    torch.save({"a": torch.zeros(10**5)}, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    refused(path.parent, ALL[:1], path.name, "compressed")
    save_file({"scale" * 200: torch.ones(1)}, root / "model" / SHARD)
    refused(root / "model", ALL[:1], SHARD, "512 characters")
    with (root / "model" / INDEX).open("wb") as file:
        file.truncate(files.MAX_TABLE_BYTES + 1)
    refused(root / "model", ALL[:1], INDEX, "128 MiB")


def test_blocks_that_expand(tmp_path, refused):
    folder = copy_of("fp8_deepseek_v3", tmp_path)
    edit_json(
        folder / "config.json", lambda c: c["quantization_config"].update(weight_block_size=[2**30] * 2)
    )
    refused(folder, ALL[:1], "config.json", "weight_block_size")


def test_a_model_of_too_many_modules_or_random_weights(root, refused, monkeypatch, capsys):
    edit_json(root / "model/config.json", lambda config: config.update(vocab_size=10**12))
    assert main(["bench", str(root / "model"), "--random-weights", "--device", "cpu"]) == 1
    assert "GB of memory" in capsys.readouterr().err
    monkeypatch.setattr(_loading, "MAX_TENSORS", 5)
    refused(root / "pickled", ["inspect"], "config.json", "limit of 5 tensors")


@pytest.mark.parametrize(
    ("template", "word"),
    [
        ("", "0 characters"),
        ("{% for", "does not work"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
        ("{{ messages[0].content * 10 ** 7 }}", "memory"),
    ],
)
def test_a_bad_chat_template(template, word, root, refused, monkeypatch):
    monkeypatch.setattr(prompts, "_TEMPLATE_SECONDS", 0.05 if word == "seconds" else 60)
    (root / "model/chat_template.jinja").write_text(template)
    refused(root / "model", ["generate"], "chat_template", word)


def test_a_prompt_past_the_limits(root, monkeypatch, capsys):
    edit_json(root / "model/config.json", lambda config: config.update(max_position_embeddings=64))
    prompts = {b"a" * 2 * MAX_PROMPT: "characters", b"a" * 64: "model takes 64", b"\xff": "UTF-8"}
    for prompt, word in prompts.items():
        stream = io.BytesIO(prompt)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(stream, "utf-8", "surrogateescape"))
        assert main(["generate", str(root / "model"), "--prompt", "-"]) == 1
        assert word in capsys.readouterr().err and stream.tell() < 1.1 * MAX_PROMPT


def test_an_adapter_brings_its_generation_config(root, capsys):
    def answer():
        assert main(["generate", str(root / "adapter"), "--max-new-tokens", "4"]) == 0
        return int(capsys.readouterr().err.splitlines()[-1].split()[0])

    stops = transformers.GenerationConfig(eos_token_id=list(range(256)), num_beams=10**9)
    (root / "adapter/generation_config.json").unlink()
    assert answer() == 4
    stops.save_pretrained(root / "adapter")
    assert answer() == 1
    assert load(root / "adapter").generation_config.eos_token_id == stops.eos_token_id
    own = transformers.GenerationConfig(eos_token_id=7)
    assert load(root / "adapter", generation_config=own).generation_config.eos_token_id == 7
