"""How a product is cut into tiles, and how a program finds its own."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import tile_size
from hmc_kernels._backends.triton.matrices import DTYPES
from hmc_kernels._core.quantized import BLOCK, QuantizedWeight, Weight
from hmc_kernels._core.size_classes import tile_rows

_NEIGHBOURS = tl.constexpr(8)  # row tiles that pass over the columns together, and so share them in the cache
_GROUPS = tl.constexpr(256)  # that a program looks through together for its own
_MARGIN = 4096  # bytes of shared memory for barriers, reductions and indices


@dataclass(frozen=True)
class Tiles:
    """
    Attributes:
        dtype: Operands are multiplied in this.
        swapped: Compute the transposed product. On sm_90 and sm_100 only the left operand can come from
            registers, where a weight is once it has been decoded.
        registers: The most for each thread.
        resident: A processor gets this many programs, each of which takes its turn of the tiles. With None,
            each tile has a program.
        described: Plain operands come by TMA, if they are aligned for it.
        splits: So many programs share a tile's sum.
    """

    rows: int
    columns: int
    depth: int
    dtype: Any
    precision: str
    swapped: bool
    warps: int
    stages: int
    registers: int | None = None
    resident: int | None = None
    described: bool = False
    splits: int = 1

    def programs(self, tiles: int, device: torch.device) -> int:
        """For at most this many tiles."""
        return min(tiles, self.resident * launch.properties(device).processors) if self.resident else tiles

    @property
    def options(self) -> dict[str, Any]:
        return {"TILES": self, "num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def choose_tiles(
    left: Weight,
    right: Weight,
    dtype: torch.dtype,
    rows: int,
    columns: int,
    depth: int,
    widest: int = 256,
    shares: bool = True,
) -> Tiles:
    """For `rows` in a typical group. They fall into three classes, so few token counts compile anew.

    Only tensor cores that take MXFP8 are given a quantized `left`. With `shares`, the kernel needs few enough
    registers to share a processor.
    """
    if isinstance(left, QuantizedWeight):
        return Tiles(
            128, 128, 128, tl.bfloat16, "ieee", swapped=False, warps=8, stages=4, registers=255, resident=1
        )
    sizes = (tile_rows(rows), min(columns, widest), depth)
    stored = (left.dtype, right.dtype if isinstance(right, Tensor) else torch.uint8)
    return _tiles(launch.properties(left.device), stored, dtype, launch.precision(dtype), *sizes, shares)


@functools.lru_cache(maxsize=1024)
def _tiles(
    gpu: launch.Properties,
    stored: tuple[torch.dtype, torch.dtype],
    dtype: torch.dtype,
    precision: str,
    rows: int,
    columns: int,
    depth: int,
    shares: bool,
) -> Tiles:
    converted, large = [own != dtype for own in stored], gpu.shared_memory > 200_000
    scalar = dtype == torch.float32 and precision == "ieee"  # no tensor core is exact enough
    direct = gpu.capability // 10 in (9, 10)  # its tensor cores read shared memory themselves
    swapped = converted == [False, True] and direct and not scalar
    if gpu.interpreted:
        most = (256, 512)
    elif scalar:
        rows, most = min(rows, 64), (64, 16)
    elif rows == 16:  # reading the weights takes all the time, so many programs each keep much in flight
        most = (64, 256 // dtype.itemsize)
    else:
        # The widest tile has a processor to itself, idle at its start and end: only long sums repay that.
        alone = large and rows == 128 and depth >= 2048 and not any(converted)
        crowded = converted[1] and (stored[1] == torch.float32 or gpu.capability != 90)  # in registers
        most = (256 if alone else 128, 32 if crowded else 128 // dtype.itemsize)
    least = BLOCK if torch.uint8 in stored else 16
    columns = tile_size(columns, most[0], 2 * least if least == BLOCK else least)
    depth = tile_size(depth, most[1], least)
    areas = (rows * depth, columns * depth)
    stage = sum(area * own.itemsize for area, own in zip(areas, stored, strict=True))
    staged = sum(2 * area * dtype.itemsize for area, own in zip(areas, converted, strict=True) if own)
    # Two such programs share a processor, so that one multiplies while the other starts or ends. Converting
    # an operand takes more registers than that leaves.
    paired = shares and gpu.capability == 90 and (rows, columns) == (128, 128) and not any(converted)
    buffers = (gpu.shared_memory - _MARGIN - staged) // stage
    stages = max(1, min(3 if paired else 4, buffers if direct else buffers + 1))  # else one is in registers
    warps = 8 if rows * columns >= (64 if converted[1] else 128) * 128 else 4
    swapped = swapped and columns >= 64
    # Small tiles have many programs on a processor, and the hardware deals them out better.
    resident = 2 if paired else 1 if rows * columns >= 128 * 128 else None
    described = gpu.capability >= 90 and rows >= 64 and dtype.itemsize == 2 and not any(converted)
    described &= max(columns, depth) <= 256  # TMA's largest box
    described &= not gpu.interpreted or launch.RELEASE >= (3, 6)  # before, the interpreter misjudges strides
    # Left to itself, the assembler spills a few registers to fit more programs on a processor.
    registers = 128 if paired else None if scalar else 255
    sizes = rows, columns, depth, DTYPES[dtype], precision, swapped, warps, stages
    return Tiles(*sizes, registers, resident, described)


def count_splits(tiles: Tiles, width: int, depth: int, device: torch.device) -> int:
    """For one tile of rows: a power of two that gives each processor about two programs."""
    wanted = 2 * launch.properties(device).processors // triton.cdiv(width, tiles.columns)
    return 1 << max(0, min(wanted, triton.cdiv(depth, 2 * tiles.depth), 16).bit_length() - 1)


def count_row_tiles(rows: int, groups: int, size: int) -> int:
    """The most that any grouping of the rows needs, since the host must not wait to learn the real one."""
    busy = min(rows, groups)
    return (rows - busy) // size + busy


@triton.jit
def place(program, row_tiles, COLUMN_TILES: tl.constexpr):
    """A program's row tile and column tile."""
    if COLUMN_TILES == 1:
        return program, 0
    else:
        first = program // (_NEIGHBOURS * COLUMN_TILES) * _NEIGHBOURS
        height, within = tl.minimum(row_tiles - first, _NEIGHBOURS), program - first * COLUMN_TILES
        return first + within % height, within // height


@triton.jit
def _extents(ends, group, groups, rows, SIZE: tl.constexpr):
    """Where these groups start and end, and their counts of tiles."""
    start = tl.load(ends + group - 1, (group > 0) & (group < groups), 0).to(tl.int32)
    end = tl.load(ends + group, group < groups, 0).to(tl.int32)
    start, end = tl.maximum(start, 0), tl.minimum(end, rows)
    return start, end, (tl.maximum(end - start, 0) + (SIZE - 1)) // SIZE


@triton.jit
def count_tiles(ends, groups, rows, SIZE: tl.constexpr):
    """The tiles of rows that `locate` finds."""
    if ends is None:
        return (rows + (SIZE - 1)) // SIZE
    else:
        tiles = tl.full((_GROUPS,), 0, tl.int32)
        for done in tl.range(0, groups, _GROUPS, num_stages=1):
            tiles += _extents(ends, done + tl.arange(0, _GROUPS), groups, rows, SIZE)[2]
        return tl.sum(tiles)


@triton.jit
def locate(tile, ends, groups, rows, SIZE: tl.constexpr):
    """The group of a tile of SIZE rows, its first row and the group's end, which is 0 for a spare tile.

    Tiles restart at each group. No ends, however wrong, lead outside the rows. The count of groups is no
    constant, so that a self-check needs only a few.
    """
    if ends is None:
        return tl.full((), 0, tl.int64), tl.cast(tile, tl.int64) * SIZE, rows
    else:
        found, first, last = (tl.full((_GROUPS,), 0, tl.int32),) * 3
        for done in tl.range(0, groups, _GROUPS, num_stages=1):
            group = done + tl.arange(0, _GROUPS)
            start, end, tiles = _extents(ends, group, groups, rows, SIZE)
            within = tile + tiles - tl.cumsum(tiles, 0)
            own = (within >= 0) & (within < tiles)
            found, last = tl.where(own, group, found), tl.where(own, end, last)
            first = tl.where(own, start + within * SIZE, first)
            tile -= tl.sum(tiles)
        return tl.sum(found).to(tl.int64), tl.sum(first).to(tl.int64), tl.sum(last)
