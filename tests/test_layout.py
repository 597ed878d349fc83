import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_packages(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels/hmc_kernels", {"hmc_hf", "hmc_patches", "transformers", "accelerate"}),
        ("model_patches/hmc_patches", {"hmc_hf"}),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    assert not forbidden & set(imported_packages(folder))


def test_the_kernels_folder_does_not_shadow_hugging_faces_package():
    assert not (ROOT / "kernels/__init__.py").exists()
