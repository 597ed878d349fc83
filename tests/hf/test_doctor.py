"""`hmc-hf doctor` on Ascend machines, and its `--verify`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hmc_hf._cli import main
from hmc_hf._verify import report
from hmc_kernels._backends.multicore import library
from tests.ascend import test_multicore
from tests.ascend.backend import ascend_backend, install
from tests.ascend.contract import stand_in
from tests.ascend.test_guards import spoiled
from tests.diagnostics.kernel_calls import replace_kernel
from tests.gpu.backend import triton_backend


def verify(folder, *flags):
    code = main(
        ["doctor", "--verify", "--device", "cpu", "--tokens", "32", "--output", f"{folder}/r.txt", *flags]
    )
    return code, (folder / "r.txt").read_text()


def status(text, case):
    return next(line for line in text.splitlines()[::-1] if line.startswith(f"{case}  ")).rsplit("  ", 1)[1]


@pytest.fixture(autouse=True)
def _one_repeat(monkeypatch):
    monkeypatch.setattr("hmc_hf._verify.run._MOST_REPEATS", 1)


@pytest.fixture
def only_experts(monkeypatch):
    every = report.cases
    monkeypatch.setattr(report, "cases", lambda n: [c for c in every(n) if c.name in ("experts", "indexer")])


def test_verify_on_the_cpu_writes_one_report(tmp_path, capsys, launches):
    state = torch.get_rng_state()
    code, text = verify(tmp_path)
    assert code == 0 and "transformers" in text and "All operators give right results" in text
    assert capsys.readouterr().out.startswith(text) and torch.equal(torch.get_rng_state(), state)
    assert {"route", "mhc", "mla", "quantize"} <= set(launches)


@pytest.mark.sweep
def test_verify_reaches_every_kernel_of_the_ascend_backend(tmp_path, monkeypatch):
    ran = set()
    for chip, packed in (("A2", "ok, with a fallback"), ("A5", "ok")):
        (tmp_path / chip).mkdir()
        with ascend_backend(monkeypatch, chip) as backend:
            code, text = verify(tmp_path / chip, "--backend", "ascend")
        assert code == 0 and f"taken for {chip}" in text and status(text, "experts, MXFP8 training") == packed
        ran |= backend.ran
    assert ran == set(backend.toolkit.kernels)


def test_verify_covers_the_triton_backend(tmp_path, monkeypatch):
    every = report.cases
    monkeypatch.setattr(
        report, "cases", lambda n: [c for c in every(n) if c.name.startswith(("gate, si", "lin"))]
    )
    with triton_backend(monkeypatch, checks_itself=True) as backend:
        code, text = verify(tmp_path, "--backend", "triton")
    assert (code, status(text, "linear, packed")) == (0, "ok") and "route_backward" in backend.ran


@pytest.mark.parametrize(("seconds", "named"), [(3.0, True), (2.1, False)])
def test_verify_names_a_kernel_that_loses_to_the_reference(
    tmp_path, monkeypatch, only_experts, seconds, named
):
    monkeypatch.setattr(
        "hmc_hf._verify.run._Call.seconds", lambda call, on: 2.0 if on == "reference" else seconds
    )
    code, text = verify(tmp_path, "--backend", "cpu")
    assert code == 0 and ("Slower than the reference here: experts (1.5 times as long);" in text) == named


def test_verify_reports_a_kernel_that_failed_its_self_check(tmp_path, monkeypatch, only_experts):
    torch_npu = stand_in("A2")
    torch_npu.npu_swiglu = spoiled(torch_npu.npu_swiglu)
    install(monkeypatch, torch_npu)
    for folder in ("checked", "remembered"):
        (tmp_path / folder).mkdir()
        code, text = verify(tmp_path / folder, "--backend", "ascend")
        assert (code, status(text, "experts"), status(text, "indexer")) == (
            1,
            "KERNEL FAILED, fell back",
            "ok",
        )


def test_verify_does_not_judge_a_fallback_by_its_words(tmp_path, monkeypatch, only_experts):
    install(monkeypatch, stand_in("A2")).toolkit.kernels["moe_ffn"] = "an older chip failed with this"
    code, text = verify(tmp_path, "--backend", "ascend")
    assert (code, status(text, "experts")) == (0, "ok, with a fallback") and "an older chip" in text


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [(lambda call, out, run: run(call, out) or out.y.mul_(2), "WRONG"), (None, "ERROR")],
)
def test_verify_goes_on_after_a_wrong_result_or_an_error(
    tmp_path, monkeypatch, only_experts, kernel, expected
):
    replace_kernel(monkeypatch, "moe_ffn", kernel)
    code, text = verify(tmp_path, "--backend", "cpu")
    assert (code, status(text, "experts"), status(text, "indexer")) == (1, expected, "ok")
    assert "Failed: experts." in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--verify", "--output", __file__], "exists: name a new file"),
        (["--verify", "--device", "npu"], "torch cannot use the device npu"),
        (["--verify", "--backend", "ascend"], "torch_npu is not installed"),
        (["--verify", "--tokens", "3"], "at least 32"),
        (["--tokens", "64"], "add --verify"),
    ],
)
def test_bad_flags_are_named_and_leave_no_file(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", *flags]) == 1 and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
@pytest.mark.parametrize(
    ("folder", "said"),
    [("", "is not set"), ("absent", "names no folder"), ("..", "was set late"), (".", None)],
)
def test_the_path_of_custom_operators_is_explained(monkeypatch, tmp_path, capsys, folder, said):
    install(monkeypatch, stand_in("A3")).unsupported_reason = lambda *_: None
    test_multicore.install(monkeypatch, tmp_path)
    monkeypatch.setenv(library.OPERATOR_PATH, folder and str(tmp_path / folder))
    try:
        assert main(["doctor"]) == 0
    finally:
        library.load.cache_clear()
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("hyper_multicore"))
    assert f"ASCEND_CUSTOM_OPP_PATH {said}" in line if said else line == "hyper_multicore: available"


@pytest.mark.parametrize(
    ("version", "error", "said"),
    [
        (torch.__version__, "libhccl.so: cannot open shared object file", "cannot find CANN"),
        pytest.param("2.1.0", "undefined symbol", "does not match torch", marks=pytest.mark.sweep),
        (".".join([*torch.__version__.split(".")[:2], "9"]), "undefined symbol", "does not match torch"),
        (torch.__version__, "Two accelerators cannot be used at the same time", "+cpu' --index-url"),
    ],
)
def test_a_torch_npu_that_breaks_torchs_import_is_explained(tmp_path, version, error, said):
    (tmp_path / "torch_npu.py").write_text(f"raise ImportError({error!r})")
    (info := tmp_path / f"torch_npu-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    command = [Path(sys.executable).with_name("hmc-hf"), "doctor"]
    ended = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert ended.returncode == 1 and said in ended.stderr and error in ended.stderr
    assert "Traceback" not in ended.stderr


PATHS = """
import os
{first}
import hmc_hf
from hmc_kernels._backends.multicore import library
for said in (*map(os.getenv, ("ASCEND_CUSTOM_OPP_PATH", "LD_LIBRARY_PATH")), library.path_problem()):
    print(said)
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import torch"])
def test_an_installed_hyper_multicore_is_activated_unless_torch_came_first(tmp_path, first):
    vendor = tmp_path.resolve() / "hyper_multicore/lib/vendors/hyper_multicore_nn"
    (vendor / "op_api/lib").mkdir(parents=True)
    (tmp_path / "hyper_multicore/__init__.py").write_text("raise ImportError('it would import torch')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "LD_LIBRARY_PATH": "/cann"}
    environment |= {} if first else {library.OPERATOR_PATH: "/another"}
    said = subprocess.check_output(
        [sys.executable, "-c", PATHS.format(first=first)], env=environment, text=True
    )
    operators, libraries, problem = said.splitlines()
    if first:
        assert (operators, libraries) == ("None", "/cann") and "too late once torch is imported" in problem
    else:
        assert (operators, libraries, problem) == (f"{vendor}:/another", f"{vendor}/op_api/lib:/cann", "None")
