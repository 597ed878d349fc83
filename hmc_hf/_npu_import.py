"""Does what must come before torch_npu loads, and explains one that does not.

torch imports torch_npu unasked, so this module is imported first, and needs no torch.
"""

import importlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path

_OPERATOR_PATH = "ASCEND_CUSTOM_OPP_PATH"
_CANN_LIBRARIES = ("libhccl", "libascendcl", "libacl", "libge_runner", "libgraph", "libopapi")


def _version_of(package: str) -> str:
    """Importing hmc_kernels, which has `installed`, would import the torch that has just failed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _release(version: str) -> str:
    """torch-npu pins torch's patch release too."""
    return ".".join(version.partition("+")[0].split(".")[:3])


def explain(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    own, torch = map(_version_of, ("torch_npu", "torch"))
    if "Two accelerators" in str(error):
        problem = (
            f"does not load beside PyPI's torch {torch}, which is built for CUDA: pip install "
            f"'torch=={_release(own)}+cpu' --index-url https://download.pytorch.org/whl/cpu"
        )
    elif own[0].isdigit() and _release(own) != _release(torch):
        problem = f"does not match torch {torch}: pip install --no-deps 'torch-npu=={_release(torch)}.*'"
    elif any(name in str(error) for name in _CANN_LIBRARIES) or not os.environ.get("ASCEND_HOME_PATH"):
        problem = (
            "cannot find CANN, Huawei's runtime: install its toolkit and kernels, and source its set_env.sh "
            "before Python starts. On a machine without an NPU, pip uninstall torch-npu"
        )
    else:
        problem = "does not load: check the driver with `npu-smi info`, and that CANN's version suits it"
    return f"torch_npu {own} {problem}.\nImporting it gave {type(error).__name__}: {error}"


def _prepend(variable: str, folders: list[Path]) -> None:
    present = [folder for folder in os.environ.get(variable, "").split(os.pathsep) if folder]
    missing = [str(folder) for folder in folders if folder.is_dir() and str(folder) not in present]
    if missing:
        os.environ[variable] = os.pathsep.join(missing + present)


def _activate_multicore() -> bool:
    """Does what hyper_multicore_set_env.bash does, if that is wanted and not too late. Returns whether."""
    if "torch" in sys.modules or os.environ.get("HMC_MULTICORE") == "0":
        return False
    spec = importlib.util.find_spec("hyper_multicore")
    packages = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    # A build from source lies beside the package.
    payloads = [*packages, *(package.parent / "build/native/payload/hyper_multicore" for package in packages)]
    for payload in map(Path.resolve, payloads):
        if vendors := sorted(folder for folder in payload.glob("lib/vendors/*") if folder.is_dir()):
            _prepend(_OPERATOR_PATH, vendors)
            # Its loader opens these by their full paths, but first insists on seeing them listed.
            libraries = [vendor / "op_api/lib" for vendor in vendors]
            _prepend("LD_LIBRARY_PATH", [*libraries, payload / "shmem/lib", payload / "shmem/lib/shmem"])
            return True
    return False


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


_activated = _activate_multicore()
_import_early()
if _activated:
    importlib.import_module("hmc_kernels._backends.multicore.library").paths_set_in_time.add(
        os.environ[_OPERATOR_PATH]
    )
