"""Checks of the operands that the indexer and sparse attention share."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from hmc_kernels._core.checks import FLOATS, INTEGERS, check, check_rank, check_type
from hmc_kernels._core.operator import compute_dtype
from hmc_kernels._core.records import map_tensors
from hmc_kernels._options import Layout, require

T = TypeVar("T")
CAUSAL = Layout()


class Batch:
    """Checks operands against the queries q, which are [B, S, H, d] when padded and [T, H, d] when packed."""

    def __init__(self, name: str, q: Tensor, layout: Layout) -> None:
        check_type("layout", layout, Layout)
        offsets = layout.cu_seq_lens_q
        self.q, self.packed = q, offsets is not None
        self.axes = "T" if self.packed else "B, S"
        check_rank(name, q, f"{self.axes}, H, d")
        require(q.shape[-2] > 0 and q.shape[-1] > 0, f"{name} has no heads, or heads of width 0")
        if offsets is not None:
            check_rank("cu_seq_lens_q", offsets, "B + 1", INTEGERS)
            for field in ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens_cmp"):
                if (tensor := getattr(layout, field)) is not None:
                    check(field, tensor, "B + 1", offsets.shape, q, INTEGERS)
        for field in ("visible", "first"):
            if (tensor := getattr(layout, field)) is not None:
                check(field, tensor, self.axes, q.shape[:-2], q, INTEGERS)

    def by_query(
        self,
        name: str,
        tensor: Tensor | None,
        axes: str,
        *shape: int | None,
        dtypes: tuple[torch.dtype, ...] = FLOATS,
    ) -> Tensor:
        """A size of None is free."""
        layout = f"{self.axes}, {axes}" if axes else self.axes
        tensor = check_rank(name, tensor, layout, dtypes)
        found = tensor.shape[self.q.ndim - 2 :]
        sizes = [size if want is None else want for size, want in zip(found, shape, strict=True)]
        check(name, tensor, layout, (*self.q.shape[:-2], *sizes), self.q, dtypes)
        return tensor

    def keys(self, name: str, tensor: Tensor | None, width: int, count: int | None = None) -> Tensor:
        layout = "N, d" if self.packed else "B, N, d"
        tensor = check_rank(name, tensor, layout, (self.q.dtype,))
        shape = (*self.q.shape[:-3], tensor.shape[-2] if count is None else count, width)
        check(name, tensor, layout, shape, self.q, (self.q.dtype,))
        return tensor

    def indices(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.by_query(name, tensor, "K", None, dtypes=INTEGERS)


def by_query(q: Tensor, value: T) -> T:
    """Its tensors, which begin with the axes of q's batch and positions, with one axis for those."""
    return map_tensors(lambda tensor: tensor.flatten(0, q.ndim - 3), value)


def same_under_autocast(q: Any, *others: Any) -> tuple[Any, ...]:
    """Autocast leaves tensors in mixed dtypes, so under it all take the one that q is multiplied in."""
    if not isinstance(q, Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, *others
    dtype = compute_dtype(q, q)
    return tuple(t.to(dtype) if isinstance(t, Tensor) else t for t in (q, *others))
