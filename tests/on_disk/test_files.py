"""Files that change under a model, and what `max_resident` refuses."""

import fcntl
import gc
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest
import torch

import hmc_hf
from hmc_cli.options import parse_size
from hmc_hf import CheckpointError, _machine
from hmc_hf._quantized import open_file
from tests.model_parity import generate, tokens, train_step
from tests.on_disk.models import assert_equal, cache_of, saved, with_lora, with_slots
from tests.quantized_models import SAMPLES, load, logits

WEIGHTS = "model.safetensors"


@pytest.fixture(params=["plain", "packed"])
def folder(request, tmp_path):
    source = saved() if request.param == "plain" else SAMPLES / "mxfp8_qwen3_moe"
    return Path(shutil.copytree(source, tmp_path / "model"))


def rewrite(file, keep_times=False):
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(before.st_size // 2)
        opened.write(bytes(64))
    if keep_times:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "truncated": lambda file: os.truncate(file, 0),
    "rewritten": rewrite,
    "rewritten since": lambda file: rewrite(file, keep_times=True),
}
IDS = tokens() % 64


@pytest.mark.parametrize("word", DAMAGE)
def test_a_file_that_changes_is_named(word, folder, tmp_path):
    model, file = with_lora(with_slots(folder, 1)), max(folder.glob("*.safetensors"))
    loss = model(IDS, labels=IDS).loss
    generate(model, IDS[:1], steps=3)
    for one in folder.glob("*.safetensors"):
        DAMAGE[word](one)
    saving = lambda: model.unload().save_pretrained(tmp_path / "out")  # noqa: E731
    for use in (loss.backward, lambda: logits(model, IDS), lambda: generate(model, IDS[:1]), saving):
        with pytest.raises(CheckpointError, match=rf"{file.parent}/model.*safetensors has been {word}"):
            use()
    assert not [one for one in psutil.Process().memory_maps() if str(folder) in one.path]


def test_a_file_that_is_truncated_between_two_launches():
    folder = Path(shutil.copytree(saved(), saved().with_name("truncated")))
    model = with_slots(folder, 1)

    def truncate(ids, scores):
        if ids.shape[1] == 8:
            os.truncate(folder / WEIGHTS, 0)
        return scores

    with pytest.raises(CheckpointError, match="truncated"):
        generate(model, tokens(1, 4), steps=8, logits_processor=[truncate])


def replace(file):
    file.with_suffix(".new").write_bytes(b"other")
    file.with_suffix(".new").replace(file)


@pytest.mark.parametrize(
    "change",
    [
        Path.unlink,
        replace,
        lambda f: f.chmod(0o400),
        lambda f: f.rename(f"{f}.old"),
        lambda f: os.link(f, f"{f}.2"),
    ],
)
def test_deleting_or_moving_a_file_is_harmless(change, folder):
    model, want = with_slots(folder, 1), logits(load(folder), IDS)
    for file in list(folder.glob("*.safetensors")):
        change(file)
    assert_equal(logits(model, IDS), want)


def test_the_checkpoint_is_never_written_to_and_is_closed_with_the_model(folder):
    before = {file: file.read_bytes() for file in folder.glob("*.*")}
    model = with_lora(with_slots(folder, 2))
    want = train_step(model, IDS)
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(ValueError, match="cannot be merged"):
            merge()
    with pytest.raises(ValueError, match="another folder"):
        model.get_base_model().save_pretrained(folder)
    assert_equal(train_step(model, IDS), want)
    assert before == {file: file.read_bytes() for file in folder.glob("*.*")}
    cache_of(model)._readers.shutdown()
    del model, merge
    gc.collect()
    assert not [one for one in psutil.Process().open_files() if str(folder) in one.path]


def test_what_needs_all_the_experts_is_refused_and_changes_nothing(tmp_path):
    model = with_slots(saved(), 2)
    want = logits(model)
    for action, words in (
        (model.bfloat16, "give the dtype to from_pretrained"),
        (lambda: hmc_hf.quantize_model(model), "hmc-hf quantize"),
        (lambda: pickle.dumps(model.state_dict()), "save_pretrained"),
        (lambda: pickle.dumps(model), "save_pretrained"),
        (lambda: model.save_pretrained(tmp_path, push_to_hub=True), "push_to_hub"),
        (lambda: logits(with_lora(with_slots(saved(), 2, experts=False))), "experts=True"),
        (with_slots(SAMPLES / "mxfp8_qwen3_moe", 2).dequantize, "max_resident"),
    ):
        with pytest.raises(ValueError, match=words):
            action()
    assert_equal(logits(model.float().cpu().to("cpu", torch.float32)), want)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(
            ({"max_resident": value}, "such as")
            for value in ("lots", "-1GB", 0, True, "4 gigs", [4], float("nan"))
        ),
        ({"max_resident": 100}, "one expert takes"),
        ({"max_resident": "1GB", "device_map": {"": "disk"}}, "takes the place"),
        ({"max_resident": "1GB", "max_memory": {"cpu": "1GB"}}, "takes the place"),
        ({"max_resident": "1GB", "distributed_config": object()}, "whole experts"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        load(saved(), **options)


def test_sizes():
    sizes = {
        "4GB": 4 * 10**9,
        "1.5 GiB": 3 << 29,
        "300mb": 3 * 10**8,
        "2G": 2 * 10**9,
        "512": 512,
        4e9: 4 * 10**9,
    }
    assert {text: parse_size(text) for text in sizes} == sizes


def test_auto_takes_what_is_spare_and_says_so(monkeypatch, caplog):
    whole = cache_of(load(saved(), max_resident="auto", device_map="auto"))
    assert (
        whole.slots == sum(len(block[0].layout) for block in whole.blocks) and "max_resident" in caplog.text
    )
    rest = sum(weight.nbytes for weight in load(saved()).parameters()) - whole.slots * whole.slot_bytes
    monkeypatch.setattr(_machine, "available_bytes", lambda: rest + 6 * whole.slot_bytes)
    assert cache_of(load(saved(), max_resident="auto")).slots == 3
    monkeypatch.setattr(_machine, "available_bytes", lambda: rest)
    with pytest.raises(MemoryError, match="even without its experts"):
        load(saved(), max_resident="auto")


def test_experts_that_no_kernel_reads_count_against_the_budget():
    folder = saved("llama4_text")
    with pytest.raises(ValueError, match="cannot stay on disk"):
        load(folder, max_resident="1KB")
    with pytest.warns(hmc_hf.FallbackWarning) as warned:
        model = hmc_hf.from_pretrained(folder, max_resident="1GB")
    assert any("loaded whole" in str(one.message) for one in warned)
    assert_equal(logits(model), logits(load(folder)))


@pytest.fixture
def direct_reads(monkeypatch):
    """A machine without room for the files, and their small experts read in several pieces."""
    sizes, preadv = [], os.preadv

    def noting(descriptor, buffers, start):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            sizes.append(len(buffers[0]))
        return preadv(descriptor, buffers, start)

    monkeypatch.setattr(_machine, "available_bytes", lambda: 0)
    monkeypatch.setattr(open_file, "_LEAST_DIRECT", 1)
    monkeypatch.setattr(open_file, "_MOST_DIRECT", 4096)
    monkeypatch.setattr(os, "preadv", noting)
    return sizes


def test_what_the_page_cache_has_no_room_for_is_read_past_it(folder, direct_reads, caplog):
    model = with_slots(folder, 2)
    if "through the page cache" in caplog.text:
        pytest.skip(caplog.text)
    direct_reads.clear()
    cache_of(model).page_cache_bytes = 1 << 30
    model(IDS[:1, :1])
    assert not direct_reads
    assert_equal(logits(model, IDS), logits(load(folder), IDS))
    assert direct_reads
    for file in folder.glob("*.safetensors"):
        os.truncate(file, 5000)
    with pytest.raises(CheckpointError, match="truncated"):
        logits(model, IDS)


def test_a_system_without_direct_reads_is_named(folder, direct_reads, caplog, monkeypatch):
    monkeypatch.setattr(os, "O_DIRECT", os.O_DIRECTORY)
    assert_equal(logits(with_slots(folder, 2), IDS), logits(load(folder), IDS))
    assert "through the page cache" in caplog.text


def test_tools_that_count_memory_by_storage_tell_the_stacks_apart():
    model, kept = with_lora(with_slots(saved(), 2)), []
    weights = list(model.parameters())
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == len(weights)

    def note(tensor):
        kept.append(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(IDS, labels=IDS).loss.backward()
    assert kept
