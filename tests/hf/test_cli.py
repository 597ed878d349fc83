import json

import pytest
import torch
import transformers

from hmc_hf._bench import boundary, compare, present
from hmc_hf._cli import main
from hmc_kernels._backends.cpu import library
from tests import tiny_models
from tests.parity import assert_near


@pytest.fixture
def config_folder(tmp_path):
    tiny_models.tiny_config("granitemoe").save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def lines(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_doctor_names_the_build_in_use(cpu_build, capsys):
    assert main(["doctor"]) == 0
    assert {"cpu available", f"{library.active().name} in use"} <= set(lines(capsys))


def test_doctor_says_why_there_are_no_kernels(tmp_path, monkeypatch, capsys):
    (tmp_path / "not_built.txt").write_text("no compiler")
    monkeypatch.setenv("HMC_CPU_LIBRARY_DIR", str(tmp_path))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    assert main(["doctor"]) == 0
    assert any(line.startswith("cpu unavailable") and "no compiler" in line for line in lines(capsys))


def test_doctor_names_a_bad_cap(monkeypatch, capsys):
    monkeypatch.setenv(library.CAP_VARIABLE, "sse")
    assert main(["doctor"]) == 1
    assert "HMC_CPU_ISA=sse" in capsys.readouterr().err


def test_inspect_needs_only_the_config_of_a_model_too_large_to_load(tmp_path, capsys):
    transformers.DeepseekV3Config(quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    assert main(["inspect", str(tmp_path / "config.json")]) == 0
    out = lines(capsys)
    assert out[0].startswith("DeepseekV3ForCausalLM, 671,")
    assert "model.layers.*.mlp.gate 58 gate cpu" in out and any("is quantized" in line for line in out)


@pytest.mark.parametrize(
    ("model_type", "text"), [("dbrx", "three flat matrices"), ("qwen3_vl_moe", "mlp.gate 4 gate cpu")]
)
def test_inspect_other_kinds_of_model(model_type, text, tmp_path, capsys):
    tiny_models.tiny_config(model_type).save_pretrained(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    assert any(text in line for line in lines(capsys))


@pytest.mark.parametrize("command", ["inspect", "bench"])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "config.json"),
        ("{", "JSON"),
        ("[]", "model_type"),
        ('{"model_type": "unheard_of"}', "unheard_of"),
        ('{"model_type": "mixtral", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_a_bad_model_folder_is_named(command, config, cause, tmp_path, capsys):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert main([command, str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--json", "missing/out.json"], "cannot write missing/out.json"),
        (["--plot", "out.txt"], "must end in"),
        (["--device", "abacus"], "--device abacus"),
    ],
)
def test_bench_refuses_before_it_measures(arguments, cause, config_folder, capsys):
    assert main(["bench", config_folder, *arguments]) == 1
    assert cause in capsys.readouterr().err


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(compare, "_in_a_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr(compare, "limits", lambda setup: {"gflop_s": 100.0, "gb_s": 10.0})
    monkeypatch.setattr("hmc_hf._bench.measure._LEAST_SECONDS", 0)


def test_bench_reports_every_workload(config_folder, tmp_path, in_this_process, capsys):
    workloads = ["train", "prefill", "decode", "experts-train", "experts-decode"]
    outputs = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    options = ["--random-weights", "--tokens", "16", "64", "--steps", "2", "--dtype", "float32"]
    assert main(["bench", config_folder, "--workloads", *workloads, *options, *outputs]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    records = {(record["workload"], record["tokens"]): record for record in report["results"]}
    assert len(records) == 8
    for record in records.values():
        seconds = {side: result["seconds"] for side, result in record["sides"].items()}
        assert record["speedup"] == min(seconds["eager"], seconds["grouped_mm"]) / seconds["hmc_hf"]
    ours = records["experts-train", 64]["sides"]["hmc_hf"]
    assert ours["gflop_s"] * ours["seconds"] == pytest.approx(6 * 64 * 2 * 3 * 64 * 96 / 1e9)
    # The projected rows, the input, the weights and the int64 indices.
    assert ours["saved_mb"] == pytest.approx(4 * 64 * (2 * 192 + 64 + 2 + 4) / 1e6)
    assert capsys.readouterr().out.strip() == present.table(report)
    assert present.table(report).count("x the speed of") == 8
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bench_counts_packed_bytes(config_folder, tmp_path, in_this_process, capsys):
    arguments = ["bench", config_folder, "--random-weights", "--quantize", "--steps", "1", "--stock", "eager"]
    assert main([*arguments, "--workloads", "experts-decode", "--json", str(tmp_path / "out.json")]) == 0
    sides = json.loads((tmp_path / "out.json").read_text())["results"][0]["sides"]
    stock, ours = (side["gb_s"] * side["seconds"] for side in sides.values())
    assert ours / stock == pytest.approx(33 / 64)
    assert main([*arguments, "--workloads", "train"]) == 1
    assert "--quantize freezes the weights" in capsys.readouterr().err


@pytest.mark.sweep
def test_bench_gives_each_sides_error(config_folder, capsys):
    """The folder has no weights."""
    assert main(["bench", config_folder, "--workloads", "prefill", "--stock", "eager"]) == 1
    failures = [line for line in lines(capsys) if "failed" in line]
    assert len(failures) == 2 and all("model.safetensors" in line for line in failures)


def test_the_benchmarks_boundary_is_the_same_on_both_sides():
    module = boundary.Boundary()
    gradients = [
        (torch.manual_seed(0), boundary.work(module, run, 3, torch.float32).step())[1]
        for run in (module.fused("cpu"), module)
    ]
    for got, want in zip(*gradients, strict=True):
        assert_near(got, want, 1e-3)


def test_bench_knows_v4_mini_and_the_boundary(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr(boundary, "STOCK_SIDES", ["eager"])
    assert main(["bench", "v4-mini", "--workloads", "boundary", "--tokens", "4", "--steps", "1"]) == 0
    out = lines(capsys)
    assert out[0] == "v4-mini, bfloat16, random weights"
    assert sum("of this machine's" in line for line in out) == 2
