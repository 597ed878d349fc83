"""The oldest releases that work. torch and transformers are checked at import, the others where needed."""

import importlib

from hmc_kernels._versions import TORCH, VersionError, require_to_import, shortfall

FLOORS = {
    "torch": TORCH,
    "transformers": "5.26",
    "accelerate": "1.16",
    "datasets": "4",
    "matplotlib": "3.7",
    "peft": "0.22",
}
#: What needs each package that `import hmc_hf` does without.
USES = {
    "accelerate": "fine-tuning",
    "datasets": "fine-tuning",
    "matplotlib": "pictures",
    "peft": "fine-tuning, adapters",
}


def problem(package: str) -> str | None:
    """As the end of a sentence, or None if the package works. It imports one that is new enough."""
    try:
        if found := shortfall(package, FLOORS[package]):
            return found
        importlib.import_module(package)
    except Exception as error:  # one that was built for another numpy may raise anything
        return (
            f"needs {package}, which does not import: {type(error).__name__}: {' '.join(str(error).split())}"
        )
    return None


def require(feature: str, *packages: str) -> None:
    if problems := [found for found in map(problem, packages) if found]:
        raise VersionError(f"{feature} {'. It also '.join(problems)}")


require_to_import("transformers", FLOORS["transformers"])
