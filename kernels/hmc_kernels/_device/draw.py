"""Random operands on the CPU that are stored as given ones are. It leaves torch's own generator alone."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._keys import Keys, Queries
from hmc_kernels._layout import is_transposed
from hmc_kernels._low_rank import has_experts_innermost
from hmc_kernels._options import Layout
from hmc_kernels._packed import E8M0, FP4, Packed, grouped_scale_rows, scales_shape
from hmc_kernels._reference.quantize import split_groups

_SEQUENCES, _CACHED, _SLOTS = 2, 4, 8


class Draw:
    """Each method gives None for None."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def like(self, like: Any, *shape: int, size: float = 1.0, ends: Tensor | None = None) -> Any:
        """Values of about this `size`, in a tensor or packed."""
        if like is None:
            return None
        if isinstance(like, Packed):
            return self._packed(like, shape, size, ends)
        drawn = (self._normal(*shape) * size).to(like.dtype)
        turned = drawn.ndim > 1 and like.ndim > 1 and is_transposed(like)
        return drawn.mT.contiguous().mT if turned else drawn

    def factor(self, like: Tensor, *shape: int, size: float) -> Tensor:
        drawn = self.like(like, *shape, size=size)
        return drawn.permute(2, 1, 0).contiguous().permute(2, 1, 0) if has_experts_innermost(like) else drawn

    def integers(self, like: Tensor | None, count: int, *shape: int) -> Any:
        if like is None:
            return None
        return torch.randint(count, shape, generator=self._generator).to(like.dtype)

    def _packed(self, like: Packed, shape: tuple[int, ...], size: float, ends: Tensor | None) -> Packed:
        *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if like.transposed else shape
        if like.codes.dtype in FP4:
            codes, size = self.integers(like.codes, 256, *batch, rows, columns // 2), size / 2
        else:
            codes = self.like(like.codes, *batch, rows, columns)
        blocks = scales_shape((*batch, rows, columns), like.block)
        if ends is not None:
            blocks = (grouped_scale_rows(rows, len(ends)), columns)
        powers = (self._normal(*blocks) / 2 + torch.tensor(size).log2()).round()
        if like.scales.dtype not in E8M0:
            return Packed(codes, 0.9 * 2**powers, like.block, like.transposed)
        scales = (powers + 127).to(torch.uint8)
        if ends is not None:  # the rows between the groups' scales are zero
            used = torch.zeros_like(scales)
            for part in split_groups(Packed(codes, used, like.block), ends):
                part.scales.fill_(1)
            scales *= used
        return Packed(codes, scales.view(like.scales.dtype), like.block, like.transposed)

    def keys(self, like: Keys, queries: int, decoding: bool = False) -> Keys:
        """Causal sequences with a few cached tokens. Products with their rows are of size 1.

        Lists are as an indexer gives them: early queries list all that they see and have unused slots, and
        later ones leave keys out. The slots are in no order.
        """
        sequences, cached = (queries, 2 * _SLOTS) if decoding else (_SEQUENCES, _CACHED)
        each, width = queries // sequences, like.rows.shape[1]
        rows, indices = self.like(like.rows, sequences, cached + each, width, size=width**-0.5), None
        if like.indices is not None:
            hidden = torch.ones(each, cached + each, dtype=torch.bool).triu(cached + 1)
            scores = self._normal(sequences, each, cached + each).masked_fill(hidden, -torch.inf)
            best, indices = scores.topk(_SLOTS)
            order = self._normal(*indices.shape).argsort()
            indices = indices.masked_fill(best.isinf(), -1).gather(2, order).to(like.indices.dtype)
        placed = Queries(torch.empty(sequences, each, 1, 1), Layout())
        return placed.compressed(rows, "indices", indices)._replace(values=like.values)
