"""`scripts/gpu-check`, and the benchmark's parts for accelerators and peers, at a tiny size on the CPU."""

import functools
import json
import os
import sys
import time
import types
from pathlib import Path

import pytest
import torch

from hmc_hf._bench import compare, measure, peers, present
from hmc_hf._cli import main
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.toolkit import DeviceKernel, Toolkit
from tests import tiny_models
from tests.gpu.backend import triton_backend

sys.path.append(str(Path(__file__).parents[2] / "scripts"))

from gpu_check import cli, commands, operators, shapes, training, whole_model, workers
from gpu_check.settings import Settings

LIGER = "liger_kernel.transformers.monkey_patch"


def side(seconds, saved_mb, **more):
    return {"seconds": seconds, "saved_mb": saved_mb, "peak_mb": 100 + saved_mb, "losses": [9.0, 8.5]} | more


def ours(seconds=1.0, saved_mb=50.0, backends=("reference", "triton"), fallbacks=(), **more):
    return side(seconds, saved_mb, backends=backends, fallbacks=fallbacks, **more)


OTHERS = {"grouped_mm": side(3.0, 100), "eager": side(9.0, 500), "compiled": side(2.0, 40)}


def test_ratios_are_to_the_faster_stock_and_to_the_fastest_peer():
    findings = training.judge("v4-mini", OTHERS | {"liger": {"error": "absent"}, "hmc_hf": ours(0.75)})
    assert [(result, passed) for _, result, passed in findings] == [
        ("4.00x stock (grouped_mm), target at least 4x", True),
        ("0.50x stock (grouped_mm), target at most 0.5x", True),
        ("0.75x stock (grouped_mm)", None),
        ("2.67x the fastest peer (compiled)", None),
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
        ("qwen3-moe", {"hmc_hf": ours(losses=[9.1, 8.6])}, ["losses of hmc_hf"]),
        ("qwen3-moe", {"hmc_hf": ours(losses=[9.0, 8.56])}, ["losses of hmc_hf"]),
        ("qwen3-moe", {"hmc_hf": ours(losses=[9.0, torch.nan])}, ["losses of hmc_hf"]),
        ("qwen3-moe", {"hmc_hf": ours(), "liger": side(1.2, 9, losses=[1.0, 2.0])}, []),
        ("qwen3-moe", {"hmc_hf": ours(), "liger": side(1.1, 9)}, ["speed beside Liger-Kernel"]),
        ("qwen3-moe-lora", {"hmc_hf": ours(seconds=1.9)}, ["speed"]),
    ],
)
def test_what_fails_the_check(monkeypatch, tmp_path, model, change, failed):
    sides = OTHERS | {"liger": {"error": "absent"}} | change
    monkeypatch.setattr(training, "results_of", lambda work, *args, deadline: [sides[args[3]]])
    findings = training.check(model, Settings("cpu", 8, tmp_path, False, 0))
    assert [check.split(", ")[1] for check, _, passed in findings if passed is False] == failed


def in_this_process(work, *args, deadline):
    try:
        yield from work(*args)
    except ValueError as error:
        raise workers.WorkerError(str(error)) from error


@pytest.fixture
def rehearse(monkeypatch, tmp_path):
    """Returns the exit status and the summary's lines."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(measure, "_LEAST_SECONDS", 0)
    monkeypatch.setattr("hmc_hf._verify.run._MOST_REPEATS", 1)
    monkeypatch.setitem(sys.modules, LIGER, None)
    for module in (operators, training, whole_model):
        monkeypatch.setattr(module, "results_of", in_this_process)

    def run(*parts):
        status = cli.main(["--rehearse", "--out", str(tmp_path), "--only", *parts])
        return status, [
            " ".join(line.split()) for line in (tmp_path / "summary.txt").read_text().splitlines()
        ]

    return run


@pytest.mark.sweep
def test_a_whole_run_goes_on_after_a_failure_and_writes_as_it_goes(rehearse, tmp_path, monkeypatch, capsys):
    started, graphs = [], []

    def run(log, *arguments, deadline):
        started.append((" ".join(arguments), (tmp_path / "summary.txt").read_text()))
        log.write_text("[gw0] PASSED a.py::one\n[gw1] FAILED a.py::two\n")
        return int("pytest" in arguments)

    monkeypatch.setattr(commands, "run_python", run)
    monkeypatch.setitem(shapes._SMALL, "num_hidden_layers", 1)
    traced = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", traced)
    with triton_backend(monkeypatch):
        status, lines = rehearse("tests", "qwen3-moe", "doctor")
    assert status == 1 and graphs and "tests/kernels" in started[0][0] and "'--verify'" in started[1][0]
    assert (
        "qwen3-moe, speed" in started[1][1]
        and (tmp_path / "summary.txt").read_text() in capsys.readouterr().out
    )
    assert [line for line in lines if line.startswith("FAILED")] == [
        "FAILED test: [gw1] FAILED a.py::two",
        "FAILED tests: 1 passed, 1 failed; exit status 1; see tests.txt",
    ]
    assert any(line.startswith("ok qwen3-moe, losses of hmc_hf") for line in lines)
    assert any("pip install liger-kernel" in line for line in lines)
    assert list(json.loads((tmp_path / "qwen3-moe.json").read_text())["results"][0]["sides"]) == [
        *training.SIDES
    ]


@pytest.mark.sweep
def test_the_parts_for_lora_and_int4(rehearse, monkeypatch):
    monkeypatch.setitem(shapes._SMALL, "num_hidden_layers", 1)
    monkeypatch.setattr(training, "SIDES", training.SIDES[:2])
    with triton_backend(monkeypatch) as backend:
        status, lines = rehearse("qwen3-moe-lora", "whole-model")
    assert status == 0 and {"packed_linear", "cross_entropy", "moe_ffn_backward"} <= backend.ran
    for figure in ("qwen3-moe-lora, speed", "TFLOP/s", "int4, LoRA of rank 4", "GB/s of weights"):
        assert any(figure in line for line in lines), figure


@pytest.mark.sweep
def test_the_losses_show_a_wrong_gradient(rehearse, monkeypatch):
    def wrong(call, out):
        right.run(call, out)
        out.grad_down[0].neg_()

    monkeypatch.setitem(shapes._SMALL, "num_hidden_layers", 1)
    monkeypatch.setattr(training, "SIDES", training.SIDES[:2])
    with triton_backend(monkeypatch) as backend:
        right, backend.toolkit.kernels["moe_ffn_backward"] = (
            backend.kernel("moe_ffn_backward"),
            DeviceKernel(wrong),
        )
        status, lines = rehearse("qwen3-moe")
    assert status == 1 and any(line.startswith("FAILED qwen3-moe, losses of hmc_hf") for line in lines)


def test_a_wrong_kernel_or_a_fallback_fails_its_case(rehearse, monkeypatch):
    def wrong(call, out):
        right(call, out)
        out.grad_logits *= 2 if call.routing.score == "sigmoid" else 1

    monkeypatch.setitem(operators.CALLS, "kernels", [("Qwen3-MoE", None, 8, ("gates",))])
    with triton_backend(monkeypatch) as backend:
        right = backend.kernel("route_backward").run
        backend.toolkit.kernels["route_backward"] = DeviceKernel(
            wrong, lambda call, out: "it is not to" if call.routing.score == "sqrtsoftplus" else None
        )
        status, lines = rehearse("kernels")
    verdicts = [
        (line.split()[0], line.partition(": ")[2].split(";")[0]) for line in lines if "gate, " in line
    ]
    assert status == 1 and verdicts == [("ok", "ok"), ("FAILED", "WRONG"), ("FAILED", "ok, with a fallback")]


@pytest.mark.parametrize(
    ("ending", "seconds", "said"),
    [
        ("os._exit(7)", 60, "ended with status 7"),
        ("1 / 0", 60, "ZeroDivisionError"),
        ("time.sleep(99)", 3, "time"),
    ],
)
def test_a_worker_that_dies_or_hangs_keeps_its_earlier_results(tmp_path, monkeypatch, ending, seconds, said):
    name = f"work_{said[:4]}"
    (tmp_path / f"{name}.py").write_text(f"import os, time\ndef work():\n    yield 1\n    {ending}\n")
    monkeypatch.syspath_prepend(tmp_path)
    results = workers.results_of(__import__(name).work, deadline=time.monotonic() + seconds)
    assert next(results) == 1
    with pytest.raises(workers.WorkerError, match=said):
        next(results)


def test_a_command_is_stopped_at_the_deadline_and_no_worker_starts_after_it(tmp_path):
    assert workers.run_python(tmp_path / "log", "-c", "import time; time.sleep(99)", deadline=0) is None
    with pytest.raises(workers.WorkerError, match="no time left"):
        next(workers.results_of(print, deadline=0))


def test_the_script_refuses_before_it_runs_anything(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "file").touch()
    for arguments, cause in (([], "no CUDA GPU"), (["--device", "cpu"], "name another folder")):
        with pytest.raises(SystemExit):
            cli.main([*arguments, "--out", str(tmp_path / "file")])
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
    monkeypatch.setattr("hmc_hf._machine.time", types.SimpleNamespace(perf_counter=lambda: len(events)))
    assert measure._time(lambda: events.append("step"), device, 2) == [2, 2]
    assert events == ["step", ("synchronize", device)] * 3
    events.clear()
    assert measure._peak_mb(lambda: events.append("step"), device) == 5
    assert events == [("reset_peak_memory_stats", device), "step", ("max_memory_allocated", device)]


def test_the_benchmark_names_calls_that_fell_back(monkeypatch):
    backend = DeviceBackend("triton", lambda: Toolkit({"mla": DeviceKernel(print)}, ("cuda",), ()))
    backend.fallbacks |= {"mla": {"too wide": None}, "rms_norm": {"it has no kernel": None}}
    monkeypatch.setattr(measure, "BACKENDS", {"triton": backend})
    sides = {"hmc_hf": {"fallbacks": measure._fallbacks()}}
    report = compare.describe(measure.Setup("v4-mini", "bfloat16", "cpu", "auto", True, 1))
    report["results"] = [{"workload": "train", "tokens": 8, "sides": sides, "speedup": None}]
    assert present.table(report).endswith("train, 8 tokens, on the reference backend: mla: too wide")
