"""What a sample is, and how many rows it gets."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from hmc_kernels._device.operands import tensors_in
from hmc_kernels._device.size_classes import MANY_ROWS, tile_rows

#: Of experts, or of groups of rows. The second is empty.
GROUPS = 3


class Sample(NamedTuple):
    """
    Attributes:
        read: The tensors to compare, from the result, the arguments and the keywords after the call.
        tolerance: Where the dtypes alone would allow too little.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    read: Callable[[Any, Any, Any], list[Tensor]] = lambda *everything: tensors_in(everything)
    tolerance: float = 0.0


class Sampler(NamedTuple):
    """Both members take a real call's arguments. Calls with equal `sizes` get samples of one shape."""

    sample: Callable[..., Sample]
    sizes: Callable[..., Hashable]


class RowClass(NamedTuple):
    """
    Attributes:
        tile: The height of the tiles, or `MANY_ROWS`.
        alignments: 32, 16 or 1, of the tokens and of their rows. Triton compiles a quantizer anew for each.
    """

    tile: int
    alignments: tuple[int, ...]

    @classmethod
    def of(
        cls, tokens: int, groups: int | None = None, rows_each: int = 1, quantized: bool = False
    ) -> "RowClass":
        rows = tokens * rows_each
        tile = MANY_ROWS if groups is None and rows >= MANY_ROWS else tile_rows(rows // (groups or 1))
        return cls(
            tile, tuple(1 if n % 16 else math.gcd(n, 32) for n in ((tokens, rows) if quantized else ()))
        )

    @functools.cache  # noqa: B019 (there are only a few classes)
    def fewest(self, groups: int | None = None, rows_each: int = 1) -> int:
        """A small count of tokens that is of this class, and fills most of a tile."""
        usual = {16: 10, 64: 40, 128: 72, MANY_ROWS: MANY_ROWS}[self.tile] * (groups or 1) // rows_each + 1
        counts = (*range(usual, usual + 32), *range(usual - 1, 0, -1))
        return next(
            (n for n in counts if RowClass.of(n, groups, rows_each, bool(self.alignments)) == self), usual
        )
