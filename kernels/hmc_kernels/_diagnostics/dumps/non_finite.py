"""Finds NaN and Inf among a call's operands."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.compare import is_bad, movable, pieces
from hmc_kernels._core.quantized import MXFP8, Weight
from hmc_kernels._diagnostics.calls import NamedCall, Operand


class NonFinite(NamedTuple):
    operand: str
    nan: int
    inf: int
    first: list[int]

    def __str__(self) -> str:
        counts = [f"{count:,} {what}" for count, what in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return f"{self.operand} ({' and '.join(counts)}, first at {self.first})"


def _is_surely_finite(value: Weight) -> bool:
    """One pass where the operand lies."""
    if isinstance(value, Tensor):
        wide = torch.float32 if value.dtype == torch.float16 else None  # or most sums would overflow
        return not value.is_floating_point() or bool(value.detach().sum(dtype=wide).isfinite())
    if value.format != MXFP8:
        return False
    return not ((movable(value.qdata) & 0x7F == 0x7F).any() | (movable(value.scale) == 255).any())


def non_finite(named: NamedCall[Any], operands: Mapping[str, Operand]) -> list[NonFinite]:
    found = []
    for name, (field, value) in operands.items():
        nan, count, row, first = 0, 0, 0, list[int]()
        for piece in () if _is_surely_finite(value) else pieces(named.call, field, value, named.outputs):
            bad = is_bad(piece, "masked" in field.traits)
            if not count and bad.any():
                first = [int(i) for i in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)]
                first[0] += row
            nan, count, row = nan + int(piece.isnan().sum()), count + int(bad.sum()), row + len(piece)
        if count:
            found.append(NonFinite(name, nan, count - nan, first))
    return found
