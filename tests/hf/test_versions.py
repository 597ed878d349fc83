"""The floors of our dependencies, and what happens below them or without a package."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import peft
import pytest

import hmc_hf
from hmc_hf import _versions
from hmc_hf._cli import main
from hmc_kernels._versions import installed, shortfall
from hmc_patches import adapters
from tests import tiny_models
from tests.finetuning import flags, save_chats, save_model

ROOT = Path(__file__).parents[2]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
TREE = (ROOT, ROOT / "kernels", ROOT / "model_patches")


def make_package(folder, name, version, source="", has_metadata=True):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(source or f"__version__ = {version!r}")
    if has_metadata:
        (info := folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def replace(tmp_path, monkeypatch):
    """Puts a package of this version in the place of the real one. With None, there is none."""

    def put(name, version, source=""):
        monkeypatch.setitem(sys.modules, name, None)
        if version is not None:
            del sys.modules[name]
            make_package(tmp_path / "site", name, version, source)
            monkeypatch.syspath_prepend(tmp_path / "site")

    return put


def python(*words, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (*path, *TREE)))}
    return subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)


def test_the_floors_are_those_of_pyproject():
    declared = dict(line.split(">=") for line in DEPENDENCIES)
    assert _versions.FLOORS.items() <= declared.items() and declared["peft"] == adapters.PEFT
    assert _versions.FLOORS.keys() == {"torch", "transformers", *_versions.USES}
    page = (ROOT / "docs/versions.md").read_text()
    assert all(f"| {name} | {floor} |" in page for name, floor in declared.items())


def test_a_stack_pins_what_it_names():
    requirements = runpy.run_path(str(ROOT / "scripts/stack_requirements.py"))["requirements"]
    oldest = requirements("oldest")
    assert {line.replace(">=", "==") for line in DEPENDENCIES} < set(oldest) and "pytest" in oldest
    assert oldest[1].startswith("triton==3.5.0;")
    for torch, triton in (
        ("2.9.1", "==3.5.1"),
        ("2.12", "==3.7.0"),
        ("2.13.0+cpu", "==3.7.1"),
        ("9.0", ">=3.5"),
    ):
        first, second, *rest = requirements(torch)
        assert first == f"torch=={torch}" and second.startswith(f"triton{triton};") and "datasets>=4" in rest


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize(
    ("version", "will_do"),
    [
        *(
            (version, True)
            for version in ("2.9", "2.9.0+cpu", "2.9.0a0+git1a2b", "2.16.0.dev20261201", "10.0")
        ),
        *((version, False) for version in ("2.8.1", "2.8.0+cu129", "1.13.1", "unknown")),
    ],
)
def test_versions_compare_by_their_release(version, will_do, has_metadata, tmp_path, monkeypatch):
    make_package(tmp_path, "sample", version, has_metadata=has_metadata)
    monkeypatch.syspath_prepend(tmp_path)
    found = shortfall("sample", "2.9")
    sys.modules.pop("sample", None)
    refusal = f"needs sample 2.9 or newer, but this is sample {version}: pip install 'sample>=2.9'"
    assert found == (None if will_do else refusal)


def test_the_version_is_that_of_the_copy_that_would_be_imported(tmp_path, monkeypatch):
    make_package(tmp_path / "site", "sample", "3.0")
    make_package(tmp_path / "checkout", "sample", "1.0", has_metadata=False)
    (tmp_path / "site/plain_folder").mkdir()
    for folder in ("site", "checkout"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    assert installed("sample") == "1.0" and installed("plain_folder") is None
    del sys.modules["sample"]


@pytest.mark.parametrize(
    ("module", "package", "version"),
    [
        ("hmc_kernels", "torch", "2.8.0+cpu"),
        ("hmc_hf", "torch", "2.8.0"),
        ("hmc_hf", "transformers", "5.17.0"),
    ],
)
def test_importing_says_what_is_too_old(module, package, version, tmp_path):
    make_package(tmp_path, package, version)
    code = f"try:\n  import {module}\nexcept ImportError as error:\n  print(error)"
    floor = _versions.FLOORS[package]
    assert python("-c", code, path=[tmp_path]).stdout == (
        f"hmc_hf needs {package} {floor} or newer, but this is {package} {version}: "
        f"pip install '{package}>={floor}'\n"
    )


@pytest.mark.parametrize("as_module", [False, True])
def test_the_command_says_it_in_one_line(as_module, tmp_path):
    make_package(tmp_path, "torch", "2.8.0")
    (tmp_path / "hmc-hf").write_text("from hmc_hf._cli import main")
    words = ("-m", "hmc_hf.finetune") if as_module else (tmp_path / "hmc-hf", "doctor")
    ended = python(*words, path=[tmp_path])
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1 and line.startswith("hmc-hf: error: hmc_hf needs torch 2.9 or newer")


@pytest.mark.parametrize("package", _versions.USES)
@pytest.mark.parametrize(
    ("version", "source", "text"),
    [
        (None, "", "but it is not installed"),
        ("0.1.0", "", "0.1.0: pip install"),
        ("99.0", "raise ValueError('built for\\nnumpy 2')", "does not import: ValueError: built for numpy 2"),
    ],
    ids=["missing", "old", "broken"],
)
def test_doctor_and_the_feature_name_a_package(package, version, source, text, replace, tmp_path, capsys):
    replace(package, version, source)
    assert main(["doctor"]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith(f"{package}  "))
    assert "unavailable" in row and text in row
    out = tmp_path / "out.png"
    words = ["bench", "m", f"--plot={out}"] if package == "matplotlib" else flags(model="m", output_dir=out)
    assert main(words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"needs {package}" in line and text in line and not out.exists()


def test_adapters_need_a_new_enough_peft(replace, monkeypatch, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    adapted = peft.get_peft_model(tiny_models.build("qwen3_moe"), config)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "base"}))
    later = hmc_hf.patch_model(tiny_models.build("qwen3_moe"))
    monkeypatch.setattr("hmc_patches.core.copies._made", {})
    replace("peft", "0.18.1")
    for use in (
        lambda: hmc_hf.patch_model(adapted),
        lambda: hmc_hf.from_pretrained(tmp_path),
        lambda: peft.tuners.lora.Linear(later.lm_head, "default", config, r=2),
    ):
        with pytest.raises(ImportError, match=r"needs peft 0\.22 or newer, but this is peft 0\.18\.1"):
            use()
    assert not any(row.patched for row in hmc_hf.patch_report(adapted).rows)


COMMANDS = """
import json, sys
from hmc_hf._cli import main
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""


def hide(packages, folder):
    """From each process that has the folder on its path, and those that it starts."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    (folder / "sitecustomize.py").write_text((ROOT / "tests/startup/sitecustomize.py").read_text() + hiding)


def run_without(packages, folder, *commands):
    hide(packages, folder)
    ended = python("-c", COMMANDS, json.dumps(commands, default=str), path=[folder])
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.sweep
@pytest.mark.slow
def test_all_but_fine_tuning_works_without_datasets_and_matplotlib(tmp_path):
    model, small = save_model(tmp_path / "model", num_hidden_layers=1), ["--tokens=16", "--dtype=float32"]
    ended = run_without(
        ["datasets", "matplotlib", "peft", "accelerate"],
        tmp_path,
        ["doctor"],
        ["inspect", model],
        ["quantize", model, tmp_path / "packed"],
        ["generate", tmp_path / "packed", "--prompt=one", "--max-new-tokens=2"],
        ["bench", model, "--random-weights", "--workloads=prefill", "--stock=eager", "--steps=1", *small],
        ["profile", model, "--random-weights", "--output-dir", tmp_path / "profile", *small],
    )
    assert ended.stdout.count("but it is not installed") == 4
    assert "expert_load.png is skipped, since it needs matplotlib" in ended.stderr
    assert {path.name for path in (tmp_path / "profile").iterdir()} == {"trace.json", "profile.txt"}


@pytest.mark.sweep
@pytest.mark.slow
def test_fine_tuning_without_matplotlib_skips_the_picture(tmp_path):
    model, out = save_model(tmp_path / "model", num_hidden_layers=1), tmp_path / "out"
    words = flags(model=model, data=save_chats(tmp_path / "chats.jsonl"), output_dir=out, max_steps=1)
    said = run_without(["matplotlib"], tmp_path, words).stderr
    assert "training.png is skipped, since it needs matplotlib" in said and "a plot in" not in said
    assert (out / "adapter_model.safetensors").exists() and not (out / "training.png").exists()


@pytest.mark.sweep
@pytest.mark.slow
def test_the_tests_of_operators_are_collected_without_datasets_and_trl(tmp_path):
    hide(["datasets", "trl"], tmp_path)
    folders = (ROOT / "tests/gpu", ROOT / "tests/kernels")
    ended = python("-m", "pytest", "--collect-only", "-qq", *folders, path=[tmp_path])
    assert ended.returncode == 0, ended.stdout
