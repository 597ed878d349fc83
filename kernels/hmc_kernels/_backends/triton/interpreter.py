"""Mends Triton's interpreter, on which the kernels can be tried without a GPU."""

import functools
from typing import Any

from triton.runtime import interpreter


@functools.cache
def mend() -> None:
    """Before 3.7 it takes a loop's bounds from arrays of one value in a way that NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, *scope: Any) -> None:
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = mended
