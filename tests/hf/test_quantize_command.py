"""`hmc-hf quantize` and `hmc-hf generate`."""

import io
import re
import signal

import pytest
import tokenizers
import torch
import transformers

import hmc_hf
from hmc_hf._cli import main
from hmc_hf._quantized import writing
from tests import tiny_models
from tests.quantized_models import (
    assert_same_tensors,
    edit_tensors,
    load,
    logits,
    quietly,
    read_json,
    tensors_in,
)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    tiny_models.build("qwen3_moe", torch.bfloat16).save_pretrained(folder, max_shard_size="300KB")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(256)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w9 {{ messages[0].content }} w8"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        folder
    )
    return folder


def run(*arguments):
    return quietly(main, list(map(str, arguments)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_shards_are_bounded_and_the_rest_is_copied(source, tmp_path, capsys):
    before, out = contents(source), tmp_path / "new/out"
    assert run("quantize", source, out, "--max-shard-size", "200KB", "--skip", "o_proj") == 0
    printed = capsys.readouterr()
    assert "100%" in printed.err and "with 16 modules in MXFP8" in printed.out
    sizes = [path.stat().st_size for path in out.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 210_000
    assert read_json(out / "model.safetensors.index.json")["weight_map"].keys() == tensors_in(out).keys()
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert contents(source) == before and list(out.parent.iterdir()) == [out]
    want = hmc_hf.quantize_model(load(source, dtype=torch.bfloat16), skip=["o_proj"])
    assert torch.equal(logits(load(out, dtype=torch.bfloat16)), logits(want))


def test_the_vllm_layout_is_the_exports(tmp_path):
    model = tiny_models.build("qwen3_moe", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "source")
    (tmp_path / "command").mkdir()
    assert run("quantize", tmp_path / "source", tmp_path / "command", "--layout", "vllm") == 0
    hmc_hf.export_vllm(hmc_hf.quantize_model(model), tmp_path / "export")
    assert_same_tensors(tensors_in(tmp_path / "command"), tensors_in(tmp_path / "export"))
    for file in ("config.json", "hf_quant_config.json"):
        assert read_json(tmp_path / "command" / file) == read_json(tmp_path / "export" / file)
    assert "lm_head" in read_json(tmp_path / "command/config.json")["quantization_config"]["ignore"]
    assert_same_tensors(load(tmp_path / "command").state_dict(), model.state_dict())


def test_nothing_is_overwritten(source, tmp_path, capsys):
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for destination, message in (
        (source, "DST is SRC"),
        (tmp_path / "link", "DST is SRC"),
        (tmp_path, "already exists"),
        (source / "config.json", "already exists"),
    ):
        assert run("quantize", source, destination) == 1
        assert message in capsys.readouterr().err
    assert contents(source) == before


@pytest.mark.parametrize("fault", ["full disk", "interrupt", "terminate"])
def test_a_stopped_run_leaves_nothing(fault, source, tmp_path, monkeypatch):
    save, written = writing.save_file, []

    def failing(tensors, path, metadata):
        written.append(path)
        assert not (tmp_path / "out").exists() and not (path.parent / "config.json").exists()
        if len(written) == 3:
            if fault == "full disk":
                raise OSError("No space left on device")
            signal.raise_signal(signal.SIGINT if fault == "interrupt" else signal.SIGTERM)
        save(tensors, path, metadata)

    monkeypatch.setattr(writing, "save_file", failing)
    monkeypatch.setattr("sys.exit", lambda status: signal.default_int_handler(status, None))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert run("quantize", source, tmp_path / "out", "--max-shard-size", "200KB") != 0
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(written) == 3 and list(tmp_path.iterdir()) == [source]


def test_a_bad_source_is_named(source, tmp_path, capsys):
    def fails(folder, message):
        assert run("quantize", folder, tmp_path / "out") == 1
        assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out").exists()

    assert run("quantize", source, tmp_path / "once") == 0
    fails(tmp_path / "once", "already quantized")
    key = "model.layers.2.self_attn.k_proj.weight"
    shard = source / read_json(source / "model.safetensors.index.json")["weight_map"][key]
    edit_tensors(shard, lambda tensors: tensors[key].fill_(torch.nan))
    fails(source, f"{key} holds NaN")
    edit_tensors(shard, lambda tensors: tensors.pop(key))
    fails(source, f"no weights for {key}")
    shard.write_bytes(shard.read_bytes()[:-1])
    fails(source, f"{shard.name} is missing, truncated")


def test_generate_streams_the_models_answer_and_its_speed(source, tmp_path, capsys, monkeypatch):
    assert run("quantize", source, tmp_path / "out") == 0
    model = load(tmp_path / "out", dtype=torch.bfloat16)
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 w6"))
    for arguments, prompt in (
        ((tmp_path / "out", "--prompt", "w5 w6"), [9, 5, 6, 8]),
        ((source, "--quantize", "--raw", "--prompt", "-"), [5, 6]),
    ):
        want = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
        capsys.readouterr()
        assert run("generate", *arguments, "--max-new-tokens", 6) == 0
        printed = capsys.readouterr()
        assert printed.out.split() == [f"w{token}" for token in want]
        assert re.search(rf"{len(want)} tokens at [\d.]+ tokens per second", printed.err)


def test_generate_needs_a_prompt_and_a_tokenizer(source, capsys):
    assert run("generate", source, "--prompt", " ") == 1
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert run("generate", source) == 1
    assert re.search("prompt is empty.*no usable tokenizer", capsys.readouterr().err, re.DOTALL)
