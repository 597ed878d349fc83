"""`scripts/gpu-check`, and the benchmark's parts for accelerators and peers, at a tiny size on the CPU."""

import functools
import importlib.util
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from hmc_hf._bench import compare, measure, peers, present
from hmc_hf._cli import main
from hmc_kernels._device.backend import DeviceBackend
from hmc_kernels._device.kernels import Kernel, Toolkit
from tests import tiny_models

LIGER = "liger_kernel.transformers.monkey_patch"


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location(
        "gpu_check", Path(__file__).parents[2] / "scripts/gpu_check.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def side(seconds, saved_mb, **more):
    return {"seconds": seconds, "saved_mb": saved_mb, "peak_mb": 100 + saved_mb} | more


def ours(seconds=1.0, saved_mb=50.0, backends=("reference", "triton"), fallbacks=()):
    return side(seconds, saved_mb, backends=backends, fallbacks=fallbacks)


OTHERS = {"grouped_mm": side(3.0, 100), "eager": side(9.0, 500), "compiled": side(2.0, 40)}


def test_ratios_are_to_the_faster_stock_and_to_the_fastest_peer(script):
    findings = script.judge("v4-mini", OTHERS | {"liger": {"error": "absent"}, "hmc_hf": ours()})
    assert [(result, passed) for _, result, passed in findings] == [
        ("did not run: absent", None),
        ("reference, triton", True),
        ("3.00x stock (grouped_mm), target at least 3x", True),
        ("0.50x stock (grouped_mm), target at most 0.5x", True),
        ("0.75x stock (grouped_mm)", None),
        ("2.00x the fastest peer (compiled)", None),
        ("1.25x the fastest peer (compiled)", None),
        ("1.07x the fastest peer (compiled)", None),
    ]


@pytest.mark.parametrize(
    ("model", "change", "failed"),
    [
        ("granite", {"hmc_hf": ours(seconds=2.0)}, []),
        ("granite", {"hmc_hf": ours(seconds=2.1)}, ["speed"]),
        ("v4-mini", {"hmc_hf": ours(seconds=1.1)}, ["speed"]),
        ("granite", {"hmc_hf": ours(saved_mb=51)}, ["activation memory"]),
        ("granite", {"hmc_hf": ours(backends=["reference"])}, ["backends"]),
        ("granite", {"hmc_hf": ours(fallbacks=["mla: wrong"])}, ["fallback"]),
        ("granite", {"hmc_hf": {"error": "killed"}}, ["hmc_hf", "targets"]),
        ("granite", {"hmc_hf": ours(), "grouped_mm": {"error": "?"}, "eager": {"error": "?"}}, ["targets"]),
    ],
)
def test_what_fails_the_check(script, model, change, failed):
    findings = script.judge(model, OTHERS | change)
    assert [check.split(": ")[1] for check, _, passed in findings if passed is False] == failed


def test_a_whole_run_goes_on_after_a_failure(script, tmp_path, monkeypatch, capsys):
    commands, graphs = [], []

    def run(command, **_):
        commands.append(" ".join(command))
        return subprocess.CompletedProcess(command, int("pytest" in command))

    def in_this_process(function, *args):
        try:
            return function(*args)
        except ValueError as error:
            return {"error": str(error)}

    tiny = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    monkeypatch.setattr(script, "GRANITE", script.GRANITE | tiny | {"num_local_experts": 8})
    monkeypatch.setattr(script, "subprocess", types.SimpleNamespace(run=run))
    monkeypatch.setattr(compare, "_in_a_new_process", in_this_process)
    monkeypatch.setattr(measure, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(measure, "_WARM_UP_SECONDS", -1e9)  # every side is hopeless once it has a rival
    monkeypatch.setitem(sys.modules, LIGER, None)
    traced = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", traced)
    steps = ["--only", "doctor", "tests", "granite"]
    assert script.main([*steps, "--device", "cpu", "--tokens", "16", "--out", str(tmp_path)]) == 1
    assert "'doctor', '--verify'" in commands[0] and "tests/gpu tests/kernels" in commands[1]
    sides = json.loads((tmp_path / "granite.json").read_text())["results"][0]["sides"]
    steps = {name: len(result.get("all_seconds", ())) for name, result in sides.items()}
    assert graphs and steps == {"grouped_mm": 10, "eager": 1, "compiled": 10, "liger": 0, "hmc_hf": 10}
    summary = (tmp_path / "summary.txt").read_text()
    assert summary in capsys.readouterr().out
    lines = [" ".join(line.split()) for line in summary.splitlines()]
    assert lines[1:3] == ["ok hmc-hf doctor --verify exit status 0", "FAILED tests exit status 1"]
    assert "pip install liger-kernel" in lines[3] and lines[4].startswith("FAILED granite: backends")
    assert (
        sum("x stock" in line for line in lines) == sum("x the fastest peer" in line for line in lines) == 3
    )


def test_the_script_refuses_before_it_runs_anything(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "file").touch()
    for arguments, cause in (([], "no CUDA GPU"), (["--device", "cpu"], "name another folder")):
        with pytest.raises(SystemExit):
            script.main([*arguments, "--out", str(tmp_path / "file")])
        assert cause in capsys.readouterr().err


def test_liger_is_no_peer_for_a_family_that_it_lacks(monkeypatch):
    patched = []
    table = {"mixtral": lambda model: patched.append(model)}
    monkeypatch.setitem(sys.modules, LIGER, types.SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN=table))
    known, unknown = (
        types.SimpleNamespace(config=tiny_models.tiny_config(t)) for t in ("mixtral", "granitemoe")
    )
    peers.apply("liger", known)
    with pytest.raises(ValueError, match="no patch for granitemoe"):
        peers.apply("liger", unknown)
    assert patched == [known]


def test_peers_do_not_time_experts_alone(capsys):
    assert main(["bench", "v4-mini", "--workloads", "experts-train", "--stock", "compiled"]) == 1
    assert "run whole models" in capsys.readouterr().err


def test_an_accelerator_is_waited_for_and_its_peak_is_one_steps(monkeypatch):
    events, device = [], torch.device("cuda", 1)
    for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.accelerator, name, lambda on, name=name: events.append((name, on)) or 5e6)
    monkeypatch.setattr(measure, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: len(events)))
    assert measure._time(lambda: events.append("step"), device, 2) == [2, 2]
    assert events == ["step", ("synchronize", device)] * 3
    events.clear()
    assert measure._peak_mb(lambda: events.append("step"), device) == 5
    assert events == [("reset_peak_memory_stats", device), "step", ("max_memory_allocated", device)]


def test_the_benchmark_names_calls_that_fell_back(monkeypatch):
    backend = DeviceBackend("triton", lambda: Toolkit({"mla": Kernel(print)}, ("cuda",), ()))
    backend.fallbacks |= {"mla": {"too wide": None}, "rms_norm": {"it has no kernel": None}}
    monkeypatch.setattr(measure, "BACKENDS", {"triton": backend})
    sides = {"hmc_hf": {"fallbacks": measure._fallbacks()}}
    report = compare.describe(measure.Setup("v4-mini", "bfloat16", "cpu", "auto", True, 1))
    report["results"] = [{"workload": "train", "tokens": 8, "sides": sides, "speedup": None}]
    assert present.table(report).endswith("train, 8 tokens, on the reference backend: mla: too wide")
