"""Random operands on the CPU that are stored as given ones are. It leaves torch's own generator alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from hmc_kernels._core.decode import split_groups
from hmc_kernels._core.keys import Keys, Queries
from hmc_kernels._core.lora import LoRAGradients, LoRAWeights
from hmc_kernels._core.quantized import FP8, QuantizedWeight, scales_shape, zero_points_shape
from hmc_kernels._core.records import Field, Record, fields_of
from hmc_kernels._core.strides import has_experts_innermost, is_transposed
from hmc_kernels._options import Layout

T = TypeVar("T")
R = TypeVar("R", bound=Record)
#: The rows of a sample, unless its kernel says otherwise.
TOKENS = 12
_SEQUENCES, _CACHED, _SLOTS = 2, 4, 8


class Draw:
    """Each method gives None for None."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def like(self, like: T, *shape: int, size: float = 1.0, ends: Tensor | None = None) -> T:
        """Values of about this `size`, in a tensor or quantized."""
        drawn: Any = None
        if isinstance(like, QuantizedWeight):
            drawn = self._quantized(like, shape, size, ends)
        elif isinstance(like, Tensor):
            drawn = self._normal(*shape) * size
            drawn = drawn > -0.5 if like.dtype == torch.bool else drawn.to(like.dtype)
            if drawn.ndim > 1 and like.ndim > 1 and is_transposed(like):
                drawn = drawn.mT.contiguous().mT
            if drawn.ndim == like.ndim == 3 and has_experts_innermost(like):
                drawn = drawn.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        return drawn

    def adapter(self, like: LoRAWeights | None, experts: int) -> LoRAWeights | None:
        if like is None:
            return None
        rank, inputs, outputs = like.rank, like.lora_a.shape[2], like.lora_b.shape[2]
        lora_a = self.like(like.lora_a, experts, rank, inputs, size=inputs**-0.5)
        lora_b = self.like(like.lora_b, experts, rank, outputs, size=rank**-0.5 / (abs(like.scale) or 1))
        return LoRAWeights(lora_a, lora_b, like.scale)

    def integers(self, like: T, count: int, *shape: int) -> T:
        drawn: Any = None
        if isinstance(like, Tensor):
            drawn = torch.randint(count, shape, generator=self._generator).to(like.dtype)
        return drawn

    def record(
        self,
        like: R,
        tokens: int = TOKENS,
        experts: int | None = None,
        others: int | None = None,
        flat: bool = False,
        **given: object,
    ) -> R:
        """Its operands but those `given`. Their first axes have these sizes by their kind, or keep their own.

        With `flat`, all axes but the last count as tokens.
        """
        rows = {"tokens": tokens, "parameter": experts, "reduction": experts, "other": others}

        def drawn(record: Any, fields: tuple[Field, ...]) -> Iterator[tuple[str, object]]:
            for field in fields:
                value = getattr(record, field.attribute)
                if isinstance(value, Tensor | QuantizedWeight):
                    first = [rows[field.kind] or size for size in value.shape[:1]]
                    rest = value.shape[-1 if flat and field.kind == "tokens" else 1 :]
                    yield field.attribute, self.like(value, *first, *rest)
                elif isinstance(value, LoRAGradients):
                    yield field.attribute, LoRAGradients(**dict[str, Any](drawn(value, field.members)))

        rest = tuple(field for field in fields_of(type(like)) if field.attribute not in given)
        return replace(like, **dict(drawn(like, rest)), **given)  # type: ignore[type-var]

    def _quantized(
        self, like: QuantizedWeight, shape: tuple[int, ...], size: float, ends: Tensor | None
    ) -> QuantizedWeight:
        *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if like.transposed else shape
        spec = like.spec
        if like.qdata.dtype not in FP8:
            qdata = self.integers(like.qdata, 256, *batch, rows, columns // spec.per_byte)
            size /= spec.middle if spec.is_integer else 2
        else:
            qdata = self.like(like.qdata, *batch, rows, columns)
        blocks = scales_shape((*batch, rows, columns), like.block, None if ends is None else len(ends))
        powers = (self._normal(*blocks) / 2 + torch.tensor(size).log2()).round()
        if spec.scale != "e8m0":
            scale, global_scale = 0.9 * 2**powers, None
            if spec.global_scale:
                scale, global_scale = scale / size, (self._normal(*batch, rows, 1) / 4).exp() * size
                global_scale = 1 / global_scale if spec.global_scale == "divides" else global_scale
            zero_point = self.integers(like.zero_point, 256, *zero_points_shape(blocks, spec))
            scale = scale.to(like.scale.dtype)
            return replace(like, qdata=qdata, scale=scale, zero_point=zero_point, global_scale=global_scale)
        scale = (powers + 127).to(torch.uint8)
        if ends is not None:  # the rows between the groups' scales are zero
            used = torch.zeros_like(scale)
            for part in split_groups(replace(like, qdata=qdata, scale=used), ends):
                part.scale.fill_(1)
            scale *= used
        return replace(like, qdata=qdata, scale=scale.view(like.scale.dtype))

    def keys(self, like: Keys, queries: int, decoding: bool = False, slots: int = _SLOTS) -> Keys:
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
            best, indices = scores.topk(slots)
            order = self._normal(*indices.shape).argsort()
            indices = indices.masked_fill(best.isinf(), -1).gather(2, order).to(like.indices.dtype)
        placed = Queries(torch.empty(sequences, each, 1, 1), Layout())
        return placed.compressed(rows, "indices", indices)._replace(values=like.values)
