"""Private names of transformers."""

import inspect
from typing import Any

from torch import nn


def implementation_of(module: nn.Module) -> Any:
    """transformers' `EPImplementation` for these experts, which it keeps only in their forward's closure."""
    forward = vars(module).get("forward")
    if not inspect.isfunction(forward) or forward.__closure__ is None:
        return None
    # Not inspect.getclosurevars, which also resolves every global: each call of an adapter asks this.
    cell = dict(zip(forward.__code__.co_freevars, forward.__closure__, strict=True)).get("implementation")
    return None if cell is None else cell.cell_contents
