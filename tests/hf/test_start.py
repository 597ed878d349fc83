"""The command answers before it imports torch."""

import inspect
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import hmc_hf
from hmc_cli import options
from hmc_cli.commands import COMMANDS
from hmc_cli.parser import parse
from hmc_hf._bench import boundary, workloads
from hmc_kernels._backends.cpu import library
from hmc_kernels._core.dispatch import BACKENDS
from hmc_patches.modules.sparse.training import MODES

SCRIPT = Path(sys.executable).with_name("hmc-hf")
HELP = [f"{command.__name__} --help" for command in COMMANDS if command.__name__ != "finetune"]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        *((words, 0) for words in ("--help", "--version", "run true", *HELP)),
        ("generate m --promt a", 2),
        ("", 2),
    ],
)
def test_it_needs_only_the_standard_library(words, status):
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", SCRIPT, *words.split()], capture_output=True, text=True
    )
    imported = {line.rpartition("| ")[2].strip().partition(".")[0] for line in ended.stderr.splitlines()}
    assert ended.returncode == status and "hmc_cli" in imported
    assert not imported & {"torch", "numpy", "transformers", "hmc_hf", "hmc_kernels", "hmc_patches"}
    assert words != "--version" or ended.stdout == f"hmc-hf {metadata.version('hmc_hf')}\n"


def test_its_choices_are_those_of_their_owners():
    assert ({*options.BACKENDS}, options.BUILDS, options.INDEXER_MODES) == (
        {*BACKENDS},
        library.BUILDS,
        MODES,
    )
    assert (*workloads.WORKLOADS, boundary.NAME) == options.WORKLOADS
    assert library.CAP_VARIABLE in inspect.getsource(COMMANDS[0])


def test_run_takes_the_options_of_patch_model():
    _, *parameters = inspect.signature(hmc_hf.patch_model).parameters.values()
    want = {one.name: list(one.default) if one.default == () else one.default for one in parameters}
    others = {"command": "run", "program": "a", "words": ["--strict", "--", "-h"], "max_resident": None}
    assert vars(parse(["run", "a", "--strict", "--", "-h"])) == want | others
