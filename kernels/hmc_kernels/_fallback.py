"""Says, once, that a call takes a slower path."""

import functools
import warnings


class FallbackWarning(UserWarning):
    """A call ran on a slower path than was asked for. The result is the same."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
