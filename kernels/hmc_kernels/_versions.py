"""Reads the versions of other packages, and refuses a torch that is too old before anything trips over it."""

import importlib
import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path

TORCH = "2.9"


class VersionError(ImportError):
    """A package that is needed is missing, too old or broken."""


def release(version: str) -> tuple[int, ...]:
    """Three numbers. A local build or a prerelease, such as 2.9.0a0+git1a2b, counts as its release."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return (*map(int, numbers[0].split(".") if numbers else ()), 0, 0, 0)[:3]


def installed(package: str) -> str | None:
    """The version of the copy that `import` finds. That is imported only if it has no metadata beside it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:  # a plain folder of that name has no origin
        return None
    beside = list(metadata.distributions(name=package, path=[str(Path(spec.origin).parents[1])]))
    if len(beside) == 1:
        return beside[0].version
    editable = next(
        (found.version for found in metadata.distributions(name=package)), "of an unknown version"
    )
    return str(getattr(importlib.import_module(package), "__version__", editable))


def shortfall(package: str, floor: str) -> str | None:
    """What is needed and what was found, as the end of a sentence, or None if the package will do."""
    found = installed(package)
    if found is not None and release(found) >= release(floor):
        return None
    state = "it is not installed" if found is None else f"this is {package} {found}"
    return f"needs {package} {floor} or newer, but {state}: pip install '{package}>={floor}'"


def _is_our_command() -> bool:
    name = Path(sys.argv[0]).name if sys.argv else ""
    return name == "hmc-hf" or (name == "-m" and "hmc_hf.finetune" in sys.orig_argv)


def require_to_import(package: str, floor: str) -> None:
    """The command cannot catch what its own import raises, so for it this exits with one line."""
    if problem := shortfall(package, floor):
        if _is_our_command():
            raise SystemExit(f"hmc-hf: error: hmc_hf {problem}")
        raise VersionError(f"hmc_hf {problem}", name=package)


require_to_import("torch", TORCH)
