"""Reduces padded and packed batches, windows and compression to one form: a span of rows for each query.

Everything that only the data can tell is checked here, once for all backends. On an accelerator the checks do
not wait for their answer, so spans are clamped to the rows, and kernels read no index outside its span.
"""

import functools
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.deferred import refuse_later
from hmc_kernels._core.records import Masked, Stored, Tokens
from hmc_kernels._options import Layout, require

_FEW_QUERIES = 16


class Sequences(NamedTuple):
    """Says, without a look at the spans, that each query reads all of its sequence, or all up to itself."""

    causal: Annotated[bool, Stored("{}_causal")]
    count: Annotated[int, Stored("{}_sequences")]  # type: ignore[assignment]
    query_offsets: Annotated[Tensor | None, Stored("{}_query_offsets")] = None  # both, if the batch is packed
    row_offsets: Annotated[Tensor | None, Stored("{}_row_offsets")] = None


class Keys(NamedTuple):
    """Query t reads rows base + begin up to base + end: all of them, or those among base + `indices[t]`."""

    rows: Annotated[Tensor, Stored("{}")]  # [N, width], for the whole batch
    spans: Annotated[Tokens[Tensor], Stored("{}_spans")]  # [T, 3] int64: base, begin, end
    indices: Annotated[Tokens[Tensor | None], Stored("{}_indices")]  # [T, K]
    longest: Annotated[int, Stored("{}_longest")]  # no span has more rows
    sequences: Annotated[Sequences | None, Stored("{}")] = None
    #: Attention's caller reads only this many leading columns of its output.
    values: Annotated[int | None, Stored("{}_values")] = None

    @property
    def slots(self) -> int:
        """The most rows that one query reads."""
        return self.longest if self.indices is None else self.indices.shape[1]


class MainAttention(NamedTuple):
    """What an indexer's target is rebuilt from. Entry j stands for `keys_per_entry` neighbouring keys."""

    q: Annotated[Tokens[Tensor], Stored("main_q")]  # [T, heads, width]
    keys: Annotated[Tensor, Stored("main_keys")]  # [N * keys_per_entry, width]
    log_sums: Annotated[Tokens[Masked[Tensor]], Stored("main_log_sums")]  # [T, heads]
    scale: Annotated[float, Stored("main_scale")]
    keys_per_entry: int


def check_offsets(name: str, offsets: Tensor, total: int | None) -> Tensor:
    """Returns cumulative lengths as int64, or raises unless they rise from 0 to `total`."""
    if not offsets.is_cpu and len(offsets):
        ends = offsets[-1:] != (offsets[-1:] if total is None else total)
        bad = torch.cat((offsets[:1] != 0, offsets.diff() < 0, ends))
        refuse_later(bad, f"{name} must start at 0, never fall, and end at the number of rows")
        return offsets.long()
    values = offsets.tolist()
    rising = bool(values) and values[0] == 0 and values == sorted(values)
    if not rising or total not in (None, values[-1]):
        shown = values if len(values) <= 9 else f"{values[:4]} ... {values[-4:]}"
        end = "" if total is None else f" and end at {total}, the number of rows"
        raise ValueError(f"{name} is {shown}, but must start at 0, never fall{end}")
    return offsets.long()


class Queries:
    """Where each query of `q` stands in its sequence."""

    def __init__(self, q: Tensor, layout: Layout) -> None:
        self.layout, self.shape, self.device = layout, q.shape[:-2], q.device
        self.offsets = None
        if layout.cu_seq_lens_q is not None:
            self.offsets = check_offsets("cu_seq_lens_q", layout.cu_seq_lens_q, len(q))

    @functools.cached_property
    def _numbers(self) -> Tensor:
        return torch.arange(self.shape.numel(), device=self.device)

    @functools.cached_property
    def _sequence(self) -> Tensor:
        if self.offsets is None:
            return self._numbers // max(self.shape[1], 1)
        return torch.searchsorted(self.offsets[1:-1], self._numbers, right=True)

    def _tokens_so_far(self, tokens: Tensor) -> Tensor:
        """Up to and including the query, in sequences of this many tokens."""
        ends = (
            (self._sequence + 1) * self.shape[1] if self.offsets is None else self.offsets[self._sequence + 1]
        )
        return tokens - (ends - 1 - self._numbers)

    def _extent(self, keys: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
        """The first row and the row count of each query's sequence."""
        if offsets is None:
            return self._sequence * keys.shape[1], torch.full_like(self._numbers, keys.shape[1])
        return offsets[self._sequence], offsets.diff()[self._sequence]

    def _token_offsets(self, total: int | None) -> Tensor | None:
        if self.offsets is None:
            return None
        if self.layout.cu_seq_lens_k is None:
            return check_offsets("cu_seq_lens_q, which stands in for cu_seq_lens_k,", self.offsets, total)
        return check_offsets("cu_seq_lens_k", self.layout.cu_seq_lens_k, total)

    def _few(self, rows: Tensor, visible: Tensor | None, indices: Tensor | None) -> Keys | None:
        """Decoding's spans, from Python's integers, where tensors would take longer than the kernel.

        None for any other call, and for one with a value out of range, which the general way then names.
        """
        count, length = self.shape.numel(), rows.shape[-2]
        if self.offsets is not None or not rows.is_cpu or not 0 < count <= _FEW_QUERIES:
            return None
        ends = [length] * count if visible is None else visible.flatten().tolist()
        if min(ends) < 0 or max(ends) > length:
            return None
        if indices is not None:
            indices = indices.flatten(0, -2)
            if not indices.numel() or int(indices.min()) < -1 or int(indices.max()) >= length:
                return None
        spans = [(query // self.shape[1] * length, 0, end) for query, end in enumerate(ends)]
        return Keys(rows.flatten(0, -2), torch.tensor(spans, device=self.device), indices, length)

    def original(self, kv: Tensor, indices: Tensor | None, left: int, right: int) -> Keys:
        if indices is not None and (keys := self._few(kv, None, indices)):
            return keys
        base, length = self._extent(kv, self._token_offsets(len(kv)))
        begin, end = torch.zeros_like(base), length
        if indices is None and left >= 0:
            begin = (self._tokens_so_far(length) - 1 - left).clamp(min=0)
        if indices is None and right >= 0:
            end = (self._tokens_so_far(length) + right).clamp(begin, length)
        keys = _keys("ori_sparse_indices", kv, (base, begin, end), length, indices)
        windowed = indices is None and min(left, right) >= 0
        return keys._replace(longest=min(keys.longest, left + right + 1)) if windowed else keys

    def compressed(
        self, entries: Tensor, name: str, indices: Tensor | None, tokens: int | None = None
    ) -> Keys:
        """`tokens` is the length of a padded batch's sequences, where the operator can tell."""
        layout, offsets, token_offsets = self.layout, None, self._token_offsets(None)
        bounded = layout.visible is not None and layout.first is None
        if bounded and (keys := self._few(entries, layout.visible, indices)):
            return keys
        if layout.cu_seq_lens_cmp is not None:
            offsets = check_offsets("cu_seq_lens_cmp", layout.cu_seq_lens_cmp, len(entries))
        elif token_offsets is not None:
            whole = functional.pad((token_offsets.diff() // layout.ratio).cumsum(0), (1, 0))
            offsets = check_offsets("cu_seq_lens_cmp, worked out from the ratio,", whole, len(entries))
        base, length = self._extent(entries, offsets)
        begin = torch.zeros_like(base) if layout.first is None else _within("first", layout.first, 0, length)
        if layout.visible is not None:
            end = _within("visible", layout.visible, 0, length)
        elif layout.causal:
            if token_offsets is None:
                count = torch.full_like(base, self._padded_tokens(entries.shape[1], tokens))
            else:
                count = token_offsets.diff()[self._sequence]
            end = (self._tokens_so_far(count) // layout.ratio).clamp(min=0).minimum(length)
        else:
            end = length
        keys = _keys(name, entries, (base, begin, end.maximum(begin)), length, indices)
        return keys._replace(sequences=self._sequences(entries, offsets, tokens))

    def _sequences(self, entries: Tensor, offsets: Tensor | None, tokens: int | None) -> Sequences | None:
        layout = self.layout
        if layout.first is not None or layout.visible is not None:
            return None
        if self.offsets is None or offsets is None:
            plain = not layout.causal or self._padded_tokens(entries.shape[1], tokens) == entries.shape[1]
            sequences = Sequences(layout.causal, self.shape[0])
        else:
            plain = not layout.causal or layout.cu_seq_lens_cmp is None
            sequences = Sequences(layout.causal, len(offsets) - 1, self.offsets, offsets)
        return sequences if plain and (layout.ratio == 1 or not layout.causal) else None

    def _padded_tokens(self, entries: int, tokens: int | None) -> int:
        ratio, queries = self.layout.ratio, self.shape[1]
        for known in (self.layout.key_length, tokens):
            if known is not None:
                return known
        if queries // ratio == entries:
            return queries
        require(
            ratio == 1 or queries <= 1,
            f"{queries} queries and {entries} entries at ratio {ratio} do not say where the queries stand: "
            "give the layout a key_length",
        )
        return entries * ratio


def _within(name: str, values: Tensor, least: int, most: Tensor) -> Tensor:
    """`values` as int64 with a row for each query, once all lie between `least` and that query's `most`."""
    values = values.flatten(0, values.ndim - most.ndim)
    bad = (values < least) | (values > most)
    if not bad.is_cpu:
        refuse_later(bad, f"{name} holds a value that is out of range for its query's sequence")
    elif bad.any():
        place = tuple(bad.nonzero()[0].tolist())
        raise ValueError(
            f"{name} holds {int(values[place])} for query {place[0]}, which is out of range: "
            f"its sequence allows {least} to {int(most[place[0]])}"
        )
    return values.long()


def _keys(name: str, rows: Tensor, span: tuple[Tensor, ...], length: Tensor, indices: Tensor | None) -> Keys:
    spans, longest, rows = torch.stack(span, dim=1), rows.shape[-2], rows.flatten(0, -2)
    if not spans.is_cpu:
        spans[:, 0].clamp_(0, len(rows))
        spans[:, 1:] = spans[:, 1:].minimum(len(rows) - spans[:, :1]).clamp_(0, longest)
    if indices is not None and not indices.shape[-1]:
        spans, indices = torch.zeros_like(spans), None
    if indices is not None:
        indices = indices.flatten(0, -2)
        if len(indices) and not indices.is_cpu:
            _within(name, torch.stack(indices.aminmax(dim=1), 1), -1, length[:, None] - 1)
        elif len(indices) and (indices.min() < -1 or (indices.amax(1) >= length).any()):
            _within(name, indices, -1, length[:, None] - 1)
    return Keys(rows, spans, indices, longest)
