"""How the kernels that hold whole rows cut their work."""

import triton
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import unit_stride
from hmc_kernels._core.strides import as_rows

#: The widest row that a program holds.
WIDEST = 16384


def dense_rows(x: Tensor) -> Tensor:
    """[..., N] as a matrix whose rows are dense, copied only if it has no such view."""
    return unit_stride(as_rows(x))


def row_tiles(like: Tensor, width: int) -> dict[str, int]:
    """Narrow rows go together. A thread holds 8 values of each operand, and more only in the widest rows."""
    size = triton.next_power_of_2(max(width, 1))
    rows = max(1, (65536 if launch.properties(like.device).interpreted else 2048) // size)
    return {"ROWS": min(rows, 256), "SIZE": size, "num_warps": max(8, min(16, size // 256))}


def too_wide(width: int) -> str | None:
    return f"its kernel holds rows of at most {WIDEST} values, not {width}" if width > WIDEST else None
