"""Every private name of torch, transformers, PEFT and accelerate that we use, with tests in `tests/compat`.

Importing needs none of them. A feature asks for its own before it changes anything.
"""

import pkgutil
from collections.abc import Iterable

from hmc_kernels._interface import VersionError, installed

TESTED = {"torch": "2.13.0", "transformers": "5.27.1", "peft": "0.22.0", "accelerate": "1.16.0"}


def lacking(package: str, name: str) -> str:
    """As the end of a sentence."""
    return (
        f"needs {name}, which {package} {installed(package)} does not have: "
        f"upgrade hmc_hf, or pip install '{package}=={TESTED[package]}'"
    )


def missing(paths: Iterable[str]) -> str | None:
    """`lacking` for the first that is gone. A path is `module:name.name`, or `module:Class().name`."""
    for path in paths:
        owner, _, of_instance = path.partition("().")
        try:
            found = pkgutil.resolve_name(owner)
            if of_instance:
                getattr(found(), of_instance)
        except (ImportError, AttributeError):
            return lacking(path.replace(":", ".").partition(".")[0], path.partition(":")[2])
    return None


def require(feature: str, paths: Iterable[str]) -> None:
    if reason := missing(paths):
        raise VersionError(f"{feature} {reason}")
