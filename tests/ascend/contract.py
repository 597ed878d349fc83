"""A stand-in for `torch_npu`: the real wheel's schemas and meta kernels, with our emulations on the CPU.

The wheel is only ever read as a zip file. Installed without CANN, it would break `import torch`.
"""

import functools
import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import yaml

from tests.ascend import emulations
from tests.ascend.emulations import CHIPS, calls

__all__ = ["CHIPS", "calls", "stand_in", "supported_aten", "wheel"]

VERSION = "2.13.0"
CACHE = Path(__file__).parents[2] / ".wheel_cache"
_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_META_KERNELS = "torch_npu/op_plugin/meta/_meta_registrations.py"
_DEVICE_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9392", "A5": "Ascend950PR_9599"}
_SOC_VERSIONS = {"A2": 220, "A3": 250, "A5": 260}
_TYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
_CANN = {"get_cann_version": lambda *_: "9.0.0", "_is_gte_cann_version": lambda *_: True}


def _cached():
    return min(CACHE.glob(f"torch_npu-{VERSION}-*.whl"), default=None)


@functools.cache
def _download():
    """Fills the cache, or returns why not. The wheel appears by a rename, so no worker sees half of it."""
    # Only two text members are read, so one platform's wheel serves everywhere.
    platform = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", *platform]
    try:
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            command += [f"--dest={folder}", f"torch-npu=={VERSION}"]
            subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
            for file in Path(folder).glob("*.whl"):
                file.replace(CACHE / file.name)
    except subprocess.CalledProcessError as error:
        return f"pip said: {error.stderr.strip()[-300:]}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return None


def wheel():
    """The path of the torch-npu wheel. Without it the test skips, or fails under HMC_REQUIRE_NPU_WHEEL."""
    problem = None if _cached() else _download()
    if path := _cached():
        return path
    give_up = pytest.fail if os.environ.get("HMC_REQUIRE_NPU_WHEEL") else pytest.skip
    give_up(f"The torch-npu {VERSION} wheel is not in {CACHE} and could not be downloaded ({problem})")


def _read(member):
    with zipfile.ZipFile(wheel()) as archive:
        return archive.read(member)


@functools.cache
def _functions():
    return yaml.load(_read(_SCHEMAS), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _name(row):
    return (row if isinstance(row, str) else row["func"]).partition("(")[0]


def supported_aten():
    """The aten operators that have an NPU kernel, such as "sort.stable"."""
    return {_name(row) for row in _functions()["supported"]}


def _load_meta_kernels():
    utils = SimpleNamespace(**_CANN)
    stubs = {
        "torch_npu": SimpleNamespace(npu=SimpleNamespace(utils=utils), **_TYPE_CODES),
        "torch_npu.npu.utils": utils,
        "torch_npu.npu._backends": SimpleNamespace(get_soc_version=lambda: _SOC_VERSIONS[emulations.chip()]),
        "torch_npu.utils._error_code": SimpleNamespace(ErrCode=Mock(), ops_error=lambda code: ""),
    }
    source, scope = _read(_META_KERNELS), {}
    before = {name: sys.modules[name] for name in stubs if name in sys.modules}
    sys.modules.update(stubs)
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(compile(source, _META_KERNELS, "exec"), scope)
    finally:
        for name in stubs:  # transformers and accelerate must not find them
            del sys.modules[name]
        sys.modules.update(before)
    scope["m_aten"]._destroy()  # the file also overrides two of aten's meta kernels
    return scope


@functools.cache
def _define():
    """Defines `torch.ops.npu`. The cache keeps the result alive, and the registrations with it."""
    rows = _functions()["custom"]
    library = torch.library.Library("npu", "DEF")
    for row in rows:
        library.define(row["func"])
    scope = _load_meta_kernels()
    emulations.register(library)
    return library, scope


def stand_in(chip):
    """A fresh `torch_npu`. It makes `chip` the current one, clears `calls` and reseeds the garbage."""
    emulations.reset(chip)
    _define()
    names = {_name(row).partition(".")[0] for row in _functions()["custom"]}
    operators = {name: getattr(torch.ops.npu, name) for name in names if name.startswith("npu_")}
    for name in emulations.QUANTIZERS:
        operators[name] = emulations.NeedsKeywords(operators[name], "dst_type", "scale_alg")
    npu = SimpleNamespace(
        get_device_name=lambda device_name=None: _DEVICE_NAMES[chip],
        is_available=lambda: True,
        utils=SimpleNamespace(**_CANN),
    )
    return SimpleNamespace(__version__=VERSION, npu=npu, **_TYPE_CODES, **operators)
