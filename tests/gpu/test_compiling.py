"""Every kernel compiles for each GPU at real sizes, without spills, and waits for no value."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hmc_kernels._backends import triton
from tests.gpu.compiling import USUAL_TARGETS, Compiler
from tests.gpu.interpreter import EVERYTHING

#: By how the names of their modules start. The others are the experts'.
CASES = {
    "cases_attention": ("mhc", "indexer", "mla", "keys"),
    "cases_dense": ("rms_norm", "rotary", "sigmoid_gate", "cross_entropy"),
    "cases_experts": ("",),
}


def launched_kernels(cases):
    """The Triton functions that no other one calls, in the modules that `cases` is to cover."""
    calls = {}
    for path in Path(triton.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if any("triton.jit" in ast.unparse(mark) for mark in getattr(node, "decorator_list", ())):
                names = (ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call))
                calls[path.stem, node.name] = {n.rpartition(".")[2] for n in names if not n.startswith("tl.")}

    def is_called(module, name):
        meant = (names for (own, _), names in calls.items() if own == module or (own, name) not in calls)
        return any(name in names for names in meant)

    covered = (key for key in calls if cases == next(c for c, own in CASES.items() if key[0].startswith(own)))
    return {".".join(key) for key in covered if key[0] != "numbers" and not is_called(*key)}


def compiled_kernels(cache, *arguments):
    """Spills differ between releases of Triton, so they are an error only in the one that torch 2.13 has."""
    counts_spills = pytest.importorskip("triton").__version__.startswith("3.7.") and not os.environ.get(
        EVERYTHING
    )
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", *arguments, *["--resources"] * counts_spills],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return {line.split()[0] for line in done.stdout.splitlines() if line}


def test_a_decoding_step_compiles(tmp_path):
    found = compiled_kernels(tmp_path, "cases_experts", "--targets", "90", "--match", "decoding")
    assert "projection._project" in found


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("target", USUAL_TARGETS)
@pytest.mark.parametrize("cases", CASES)
@pytest.mark.sampled("90")
def test_every_kernel_compiles(cases, target, tmp_path):
    found, expected = compiled_kernels(tmp_path, cases, "--targets", str(target)), launched_kernels(cases)
    assert expected
    assert not expected - found, "never compiled"


def test_a_kernel_that_overfills_shared_memory_is_an_error():
    pytest.importorskip("triton")
    compiled = SimpleNamespace(hash="", metadata=SimpleNamespace(shared=200_000, tmem_size=0))
    kernel = SimpleNamespace(fn=launched_kernels, run=lambda **options: compiled)
    Compiler(90).launch(kernel, (1,))
    with pytest.raises(AssertionError, match="needs 200000 bytes of shared memory"):
        Compiler(80).launch(kernel, (1,))


def test_importing_the_kernels_imports_no_compiler():
    """That takes seconds, and Triton reads its settings at import."""
    code = "import sys, hmc_kernels; assert not {'triton', 'torch._dynamo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
