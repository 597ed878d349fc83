"""Private names of other libraries are used in `hmc_patches.compat` alone, and one that goes is explained."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest

import hmc_hf
from hmc_patches import compat
from hmc_patches.compat import fsdp, trainer
from hmc_patches.compat import peft as of_peft
from hmc_patches.compat import transformers as of_transformers
from tests import tiny_models
from tests.model_parity import assert_same, patch, rows, train_step, twins
from tests.patches.test_lora import adapt

ROOT = Path(__file__).parents[2]
LIBRARIES = ("torch", "transformers", "peft", "accelerate")
PRIVATE = re.compile(r"_[A-Za-z]\w*")
HARMLESS = {
    *("_replace", "_fields", "_asdict"),  # a named tuple's
    *("_backward", "_bias", "_blocks", "_proj", "_scale", "_scales", "_scale_inv"),  # endings of names
    *("_zero_point", "_global_scale"),  # likewise
    *("_file", "_steps", "_strategy", "_token_id", "_url"),  # endings of flags and fields
    *("_core", "_data_files", "_from_model_config", "_name_or_path"),  # in saved files, so they cannot go
    *("_rebuild", "_Renaming", "_generation", "_made", "_written"),  # ours, in pickles and in templates
}
NEEDED = (*of_transformers.QUANTIZING, *of_transformers.LOADING, *of_transformers.WINDOWS)
NEEDED += (*of_peft.TUNERS, *of_peft.WRAPPERS, *fsdp.STRIDED)


def sources(*folders):
    files = [
        file for folder in folders for file in (ROOT / folder).rglob("*.py") if "compat" not in file.parts
    ]
    return {file: ast.parse(file.read_text()) for file in files}


def defined_by_us():
    """Our own classes and their members."""
    for node in (
        node
        for tree in sources("hmc_hf", "model_patches", "kernels/hmc_kernels").values()
        for node in ast.walk(tree)
    ):
        if isinstance(node, ast.ClassDef):
            yield node.name
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef):
                yield member.name
            elif isinstance(member, ast.AnnAssign):
                yield member.target.id
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            yield node.attr


def private_names(tree):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        elif isinstance(node, ast.keyword):
            names = [node.arg or ""]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names
            ]
            names = [part for path in paths if path[0] in LIBRARIES for part in path]
        yield from (name for name in names if PRIVATE.fullmatch(name) and not name.startswith("_hmc"))


@pytest.mark.parametrize(
    "line",
    [
        "m._secret",
        "getattr(m, '_secret')",
        "f(_secret=1)",
        "import torch._secret",
        "from peft import _secret",
    ],
)
def test_the_search_finds_each_form(line):
    assert list(private_names(ast.parse(line))) == ["_secret"]


def test_none_is_used_outside_compat():
    allowed = HARMLESS | set(defined_by_us()) | set(trainer.CALLED)  # our subclass calls those on itself
    trees = sources("hmc_hf", "model_patches").items()
    assert {
        (file.name, name) for file, tree in trees for name in private_names(tree) if name not in allowed
    } == set()


def test_every_private_method_that_we_override_is_listed():
    overridden = set()
    for file in sources("hmc_hf", "model_patches"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        module = importlib.import_module(".".join(p for p in parts if p not in ("model_patches", "__init__")))
        for cls in vars(module).values():
            if inspect.isclass(cls) and cls.__module__ == module.__name__:
                bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]
                own = [name for name, member in vars(cls).items() if inspect.isfunction(member)]
                overridden |= {n for n in own if PRIVATE.fullmatch(n) and any(n in vars(b) for b in bases)}
    assert overridden == {*of_transformers.OVERRIDDEN, *trainer.OVERRIDDEN}


def test_all_that_features_ask_for_are_here():
    assert compat.missing(NEEDED) is None
    assert "needs Module()._gone, which torch" in compat.missing(["torch.nn:Module()._gone"])
    assert "pip install 'peft==" in compat.missing(["peft._gone:name"])


def remove(monkeypatch, path):
    owner, name = re.fullmatch(r"(.*)[:.](\w+)", path).groups()
    owner = pkgutil.resolve_name(owner)
    for one in getattr(owner, "__mro__", [owner]):
        if name in vars(one):
            monkeypatch.delattr(one, name)


@pytest.mark.parametrize(
    "path", [path for path in of_transformers.QUANTIZING if "()" not in path and not path.startswith("torch")]
)
def test_without_one_quantizing_says_what_to_install_and_changes_nothing(path, monkeypatch, tmp_path):
    model = tiny_models.build("qwen3_moe", num_hidden_layers=1)
    keys = list(model.state_dict())
    remove(monkeypatch, path)
    with pytest.raises(ImportError, match=f"{path.partition(':')[2]}, .* pip install 'transformers=="):
        hmc_hf.quantize_model(model)
    assert list(model.state_dict()) == keys


def test_a_save_that_would_ignore_our_conversions_is_refused(monkeypatch):
    monkeypatch.setattr(of_transformers, "revert_weight_conversion", lambda model, tensors: tensors)
    with pytest.raises(ImportError, match="needs _weight_conversions"):
        hmc_hf.quantize_model(tiny_models.build("qwen3_moe", num_hidden_layers=1))


def test_without_a_table_of_hooks_patching_says_what_to_install(monkeypatch):
    model = tiny_models.build("qwen3_moe", num_hidden_layers=1)
    with monkeypatch.context() as inside, pytest.raises(ImportError, match=r"patching needs .* 'torch=="):
        remove(inside, "torch.nn.modules.module:_global_backward_hooks")
        hmc_hf.patch_model(model)


def test_without_the_arguments_of_masks_v4s_attention_stays_stock(monkeypatch):
    stock, model = tiny_models.build("deepseek_v4"), tiny_models.build("deepseek_v4")
    with monkeypatch.context() as inside:
        remove(inside, *of_transformers.WINDOWS)
        patch(model)
    assert {(row.patched, "pip install" in row.reason) for row in rows(model, "attention")} == {(False, True)}
    assert all(row.patched for row in rows(model, "experts"))
    assert_same(train_step(model), train_step(stock))


@pytest.mark.parametrize("path", [*of_peft.TUNERS, *of_peft.WRAPPERS])
def test_without_one_an_adapter_says_what_to_install(path, monkeypatch):
    model = hmc_hf.quantize_model(tiny_models.build("qwen3_moe", num_hidden_layers=1))
    monkeypatch.setattr("hmc_patches.core.copies._made", {})
    remove(monkeypatch, path)
    with pytest.raises(ImportError, match="pip install 'peft=="):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def test_without_a_stacks_axes_an_adapter_says_what_to_install():
    model = adapt(twins("qwen3_moe")[1])
    del model.base_model.model.model.layers[0].mlp.experts._param_ndim
    with pytest.raises(ImportError, match="pip install 'peft=="):
        train_step(model)


def test_importing_needs_none():
    paths = [path for path in NEEDED if "()" not in path and "_global_" not in path and "peft" not in path]
    paths.append("torch._subclasses:FakeTensor")
    script = f"""
import pkgutil, re
paths = [re.fullmatch(r"(.*)[:.](\\w+)", path).groups() for path in {paths}]
for owner, name in [(pkgutil.resolve_name(owner), name) for owner, name in paths]:
    delattr(next(one for one in getattr(owner, '__mro__', [owner]) if name in vars(one)), name)
import hmc_hf
"""
    subprocess.run([sys.executable, "-c", script], check=True)
