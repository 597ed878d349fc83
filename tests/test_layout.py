import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(files):
    """The full name of all that they import."""
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_packages(folder):
    return {name.partition(".")[0] for name in imports(list((ROOT / folder).rglob("*.py")))}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels/hmc_kernels", {"hmc_cli", "hmc_hf", "hmc_patches", "transformers", "accelerate"}),
        ("model_patches/hmc_patches", {"hmc_cli", "hmc_hf"}),
        ("hmc_cli", {"hmc_patches", "hmc_kernels", "torch", "transformers"}),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    assert not forbidden & imported_packages(folder)


def test_each_part_of_hmc_patches_imports_only_those_below_it():
    order = ["compat", "families", "core", "modules", "quantized", "adapters", "decoding"]
    order += ["routing", "kinds", "patcher", "pickles"]
    package = ROOT / "model_patches/hmc_patches"
    assert set(order) == {path.stem for path in package.glob("[a-z]*") if path.name != "py.typed"}
    for place, part in enumerate(order):
        names = imports([*package.glob(f"{part}.py"), *package.glob(f"{part}/**/*.py")])
        used = {name.split(".")[1] for name in names if name.startswith("hmc_patches.")}
        assert used <= set(order[: place + 1]), part


def test_the_kernels_folder_does_not_shadow_hugging_faces_package():
    assert not (ROOT / "kernels/__init__.py").exists()


def test_hmc_patches_uses_hmc_kernels_only_through_its_interface():
    names = set(imports(list((ROOT / "model_patches/hmc_patches").rglob("*.py"))))
    private = {name for name in names if name.startswith("hmc_kernels._")}
    offered = {name.rpartition(".")[2] for name in imports([ROOT / "kernels/hmc_kernels/_interface.py"])}
    assert private == {f"hmc_kernels._interface.{name}" for name in offered}


def test_each_part_of_hmc_kernels_imports_only_those_below_it():
    order = ["_core", "_reference", "_ops", "_backends", "_steps", "_diagnostics"]
    for place, part in enumerate(order):
        names = imports(list((ROOT / "kernels/hmc_kernels" / part).rglob("*.py")))
        assert not {name.split(".")[1] for name in names if name.startswith("hmc_kernels.")} & {
            *order[place + 1 :]
        }
