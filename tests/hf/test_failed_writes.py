"""The commands that write files, when they are killed or run out of room."""

import contextlib
import itertools
import os
import resource
from unittest import mock

import pytest
import torch

import hmc_hf
from hmc_hf import _publish
from hmc_hf._bench import compare
from hmc_hf._bench import files as bench_files
from hmc_hf._cli import inspect, main
from hmc_hf._profiling import files as profile_files
from hmc_hf._quantized.convert import Conversion
from hmc_hf._quantized.rounding import Rounding
from hmc_hf._quantized.unquantized import Files
from tests import tiny_models
from tests.hf.test_publish import dies_at, read


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_models.build("qwen3_moe", num_hidden_layers=1, num_experts=2).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    monkeypatch.setattr(_publish, "_sync", lambda path: None)


@contextlib.contextmanager
def room_for(size):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a truncated .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_quantize_runs_again_after_a_kill(source, tmp_path):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    conversion = Conversion(Rounding(Files(source), "mxfp8"))
    conversion.write(tmp_path / "want", 1 << 30, print)
    for step in itertools.count():
        (out := tmp_path / str(step)).mkdir()
        died = dies_at(step, lambda out=out: conversion.write(out, 1 << 30, int))
        was_whole = (out / "config.json").exists()
        assert main(["quantize", source, str(out)]) == was_whole
        assert contents(out) == contents(tmp_path / "want")
        if not died:
            break
    assert step > 5


def write_profile(folder, text):
    profile_files.write(profile_files.claim(folder), [], {}, f"{profile_files.MARK}: {text}", {})


def write_benchmark(folder, text):
    bench_files.publish(folder / "speed.json", lambda path: path.write_text(bench_files.MARK + text))


@pytest.mark.parametrize(("write", "name"), [(write_profile, "profile.txt"), (write_benchmark, "speed.json")])
def test_earlier_results_outlive_a_kill_and_a_full_disk(write, name, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    write(tmp_path, "old")
    before = read(tmp_path)
    with room_for(1000), pytest.raises(OSError, match=f"could not write .*{name}"):
        write(tmp_path, "new" * 1000)
    assert read(tmp_path) == before
    for step in itertools.count():
        died = dies_at(step, lambda: write(tmp_path, "new"))
        assert read(tmp_path)[name] in (before[name], before[name].replace("old", "new"))
        write(tmp_path, "old")
        assert read(tmp_path) == before
        if not died:
            break


def test_a_full_disk_or_a_folder_that_cannot_be_made(source, tmp_path, capsys):
    model = hmc_hf.quantize_model(hmc_hf.from_pretrained(source))
    with room_for(10_000):
        assert main(["quantize", source, str(tmp_path / "out")]) == 1
        with pytest.raises(OSError, match=r"could not write .*export"):
            hmc_hf.export_vllm(model, tmp_path / "export")
    assert f"could not write {tmp_path / 'out/model.safetensors'}" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert main(["quantize", source, f"{source}/config.json/out"]) == 1
    assert "config.json (it is a file)" in capsys.readouterr().err


def test_bench_replaces_only_its_own_files(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compare, "_in_a_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr("hmc_hf._bench.measure._LEAST_SECONDS", 0)
    command = ["bench", source, "--random-weights", "--workloads", "prefill", "--tokens", "4", "--steps", "1"]
    outputs = ["--stock", "eager", "--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.svg")]
    (tmp_path / "a.json").write_text("mine")
    assert [main(command + outputs) for _ in range(2)] == [0, 0]
    found = read(tmp_path)
    assert found.keys() == {"a.json", "a.svg", "previous/a.json"} and found["previous/a.json"] == "mine"
    assert capsys.readouterr().err.count("is now") == 1
    os.mkfifo(tmp_path / "pipe")
    assert main([*command, "--json", str(tmp_path / "pipe")]) == 1 and (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("buffering", [1, -1])
def test_a_closed_pipe(buffering, source, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering) as pipe, contextlib.redirect_stdout(pipe):  # closing it flushes
        assert main(["inspect", source]) == 1
    assert capsys.readouterr().err.endswith("could not write to standard output (Broken pipe)\n")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_memory_that_runs_out(allocate, monkeypatch, capsys):
    monkeypatch.setattr(inspect, "run", lambda args: allocate(1 << 58))
    assert main(["inspect", "model"]) == 1
    assert capsys.readouterr().err.startswith("hmc-hf inspect: error: out of memory")
