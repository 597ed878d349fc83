"""How much of an adapter's update outlasts quantizing. Rounding returns a small one to the old codes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmc_hf._merge.merged import Merged
from hmc_hf._quantized.rounding import Rounding

LEAST_SHARE = 0.9
#: Rows are quantized each by itself, so of a tensor with over this many values, some stand for all.
_VALUES, _LONGEST_STEP = 1 << 18, 8


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())


def share(merged: Merged, rounding: Rounding, progress: Callable[[int], object]) -> float | None:
    """⟨Q(W + Δ) - Q(W), Δ⟩ / ‖Δ‖² over all that is quantized. None if the adapter changes none of it."""
    kept = whole = 0.0
    for key, before in merged.before(keys(merged, rounding)):
        step = min(_LONGEST_STEP, max(1, before.numel() // _VALUES))
        rows: Any = (..., slice(None, None, step), *[slice(None)] * (not rounding.columnwise[key]))
        before, after = before[rows].float().contiguous(), merged.after(key, before)[rows].contiguous()
        delta = after - before
        kept += step * _dot(rounding.rounded(key, after) - rounding.rounded(key, before), delta)
        whole += step * _dot(delta, delta)
        progress(merged.entries[key].nbytes)
    return kept / whole if whole else None


def keys(merged: Merged, rounding: Rounding) -> list[str]:
    return [key for key in merged.entries if key in merged.changed and key in rounding.mappings]
