"""The few classes by which a kernel's binary may depend on the rows of a call.

Kernels choose their tiles by these alone, so a sample of the same class runs the same binary.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.keys import Keys

#: Each tile of rows decodes a quantized weight anew. From this many rows on it is decoded once.
MANY_ROWS = 1024
#: Up to this many queries leave processors idle, unless each gets a large program.
FEW_QUERIES = 128
#: In a sample: of experts, or of groups of rows. The second is empty.
GROUPS = 3
#: Sizes that stand for all multiples of a number. Codes and scales have aligned rows from different ones on.
_ALIGNED = {2048: 2048, 512: 512, 32: 96, 16: 112, 1: 110}


def tile_rows(rows: int) -> int:
    """The height of a product's tile, for this many rows in a typical group."""
    return 16 if rows <= 16 else 64 if rows <= 64 else 128


def is_decoding(keys: Keys) -> bool:
    """Neighbouring queries then have no key in common."""
    return len(keys.spans) * keys.longest <= len(keys.rows)


def aligned_alike(size: int, most: int = 2048) -> int:
    return next(small for unit, small in _ALIGNED.items() if unit <= most and size % unit == 0)


def sample_ends(like: Tensor | None, rows: int) -> Tensor | None:
    """An empty group, and groups that end inside a block."""
    return None if like is None else torch.tensor((rows // 3 | 1, rows // 3 | 1, rows), dtype=like.dtype)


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
