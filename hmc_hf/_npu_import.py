"""Explains a torch_npu that does not load. Since torch imports it unasked, that breaks `import torch` too.

So this module is imported first, and needs no torch.
"""

import importlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path

_CANN_LIBRARIES = ("libhccl", "libascendcl", "libacl", "libge_runner", "libgraph", "libopapi")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def explain(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    own, torch = _version("torch_npu"), _version("torch")
    if own[0].isdigit() and _release(own) != _release(torch):
        problem = f"does not match torch {torch}: pip install 'torch-npu=={_release(torch)}.*'"
    elif any(name in str(error) for name in _CANN_LIBRARIES) or not os.environ.get("ASCEND_HOME_PATH"):
        problem = (
            "cannot find CANN, Huawei's runtime: install its toolkit and kernels, and source its set_env.sh "
            "before Python starts. On a machine without an NPU, pip uninstall torch-npu"
        )
    else:
        problem = "does not load: check the driver with `npu-smi info`, and that CANN's version suits it"
    return f"torch_npu {own} {problem}.\nImporting it gave {type(error).__name__}: {error}"


def _import_early() -> None:
    if importlib.util.find_spec("torch_npu") is None:
        return
    try:
        importlib.import_module("torch")
        importlib.import_module("torch_npu")  # transformers would, even with torch's autoload off
    except Exception as error:
        if sys.argv and Path(sys.argv[0]).name == "hmc-hf":
            raise SystemExit(f"hmc-hf: {explain(error)}") from error
        raise ImportError(explain(error)) from error


_import_early()
