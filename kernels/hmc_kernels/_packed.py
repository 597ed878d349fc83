"""Matrices as they are stored: narrow codes, and one scale for each block of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

#: The values that share an MXFP8 or MXFP4 scale.
BLOCK = 32
ROWWISE, COLUMNWISE = (1, BLOCK), (BLOCK, 1)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
#: Bytes of two E2M1 codes each, the first in the low half.
FP4 = (torch.uint8, torch.int8)
#: A byte b is worth 2^(b - 127), and 255 is NaN.
E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def count_blocks(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def grouped_scale_rows(rows: int, groups: int) -> int:
    """Group g's scales start at row `start // 32 + g`, so the groups' sizes do not change their shape."""
    return rows // BLOCK + groups


def scales_shape(shape: Sequence[int], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], count_blocks(shape[-2], block[0]), count_blocks(shape[-1], block[1]))


def empty_mxfp8(
    like: Tensor, shape: Sequence[int], block: tuple[int, int], element: torch.dtype = torch.float8_e4m3fn
) -> list[Tensor]:
    """Room for codes and their scales."""
    return [
        like.new_empty(shape, dtype=element),
        like.new_empty(scales_shape(shape, block), dtype=torch.uint8),
    ]


def values_shape(codes: Tensor) -> tuple[int, ...]:
    return (*codes.shape[:-1], 2 * codes.shape[-1]) if codes.dtype in FP4 else tuple(codes.shape)


@dataclass(slots=True, eq=False)
class Packed:
    """A matrix or a stack of them: value[r, c] = code[r, c] * scale[r // block[0], c // block[1]].

    With `transposed` it stands for the transpose of that, which no view of FP4 codes could express.
    """

    codes: Tensor
    scales: Tensor
    block: tuple[int, int]
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = values_shape(self.codes)
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)

    @property
    def mT(self) -> "Packed":
        return Packed(self.codes, self.scales, self.block, not self.transposed)

    def __getitem__(self, matrix: int) -> "Packed":
        return Packed(self.codes[matrix], self.scales[matrix], self.block, self.transposed)

    @property
    def layout(self) -> list[int]:
        """What an operator needs beside the two tensors."""
        return [*self.block, int(self.transposed)]


def from_layout(codes: Tensor, scales: Tensor, layout: list[int]) -> Packed:
    return Packed(codes, scales, (layout[0], layout[1]), bool(layout[2]))
