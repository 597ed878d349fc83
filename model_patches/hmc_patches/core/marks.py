"""The base of what we leave on a module."""

from collections.abc import Callable
from typing import Self

#: What only a process with a patched or quantized module needs. Each is called often, and must act once.
SETUP: list[Callable[[], None]] = []


class Mark:
    def __new__(cls, *args: object, **kwargs: object) -> Self:
        for setup in SETUP:  # here, because unpickling calls no `__init__`
            setup()
        return super().__new__(cls)
