"""Every kernel compiles for each GPU at real sizes, within its shared memory, and waits for no value."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hmc_kernels import _triton
from tests.gpu.compiling import USUAL_TARGETS

ATTENTION = ("mhc", "indexer", "mla", "keys")


def launched_kernels(cases):
    """The Triton functions that no other one calls, in the modules that `cases` is to cover."""
    kernels, called = {}, set()
    for path in Path(_triton.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if any("triton.jit" in ast.unparse(mark) for mark in getattr(node, "decorator_list", ())):
                calls = (ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call))
                called |= {name.rpartition(".")[2] for name in calls if not name.startswith("tl.")}
                if path.stem != "numbers" and path.stem.startswith(ATTENTION) == (cases == "cases_attention"):
                    kernels[f"{path.stem}.{node.name}"] = node.name
    return {full_name for full_name, name in kernels.items() if name not in called}


@pytest.mark.slow
@pytest.mark.parametrize("target", USUAL_TARGETS)
@pytest.mark.parametrize("cases", ["cases_experts", "cases_attention"])
def test_every_kernel_compiles(cases, target, tmp_path):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", cases, "--targets", str(target)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    expected = launched_kernels(cases)
    assert expected
    assert not expected - {line.split()[0] for line in done.stdout.splitlines() if line}, "never compiled"
