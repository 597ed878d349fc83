"""The sequences that a model's calls have added up to. A cache links a call to those before it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hmc_patches.routing.calls import ModelCall


class Piece(NamedTuple):
    """Of one call. Each is [B, T, ...]."""

    input_ids: Tensor
    real: Tensor
    starts: Tensor
    experts: Tensor

    def examples(self) -> Iterator[tuple[int, Tensor]]:
        """The row of each, and the columns of its tokens."""
        for row, (real, starts) in enumerate(zip(self.real, self.starts, strict=True)):
            columns = real.nonzero()[:, 0]
            if len(columns):
                cuts = starts[columns[1:]].nonzero()[:, 0] + 1
                yield from zip(itertools.repeat(row), columns.tensor_split(cuts.tolist()))


@dataclass
class History:
    """
    Attributes:
        address: Where the cache's first keys lay after the last call.
    """

    pieces: list[Piece] = field(default_factory=list)
    length: int = 0
    address: int | None = None

    def crop(self, length: int) -> None:
        """As assisted generation does, for the tokens that it rejects."""
        while self.length > length:
            last = self.pieces.pop()
            self.length -= last.input_ids.shape[1]
            if self.length < length:
                self.append(Piece(*(x[:, : length - self.length] for x in last)))

    def append(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.length += piece.input_ids.shape[1]

    def whole(self) -> Piece:
        """On the CPU."""
        self.pieces = [
            Piece(*(torch.cat([x.cpu() for x in parts], 1) for parts in zip(*self.pieces, strict=True)))
        ]
        return self.pieces[0]


def _address(cache: Any) -> int | None:
    keys = (getattr(layer, "keys", None) for layer in getattr(cache, "layers", ()))
    first = next((x for x in keys if isinstance(x, Tensor) and x.numel()), None)
    return None if first is None or cache.offloading else first.untyped_storage().data_ptr()


class Histories:
    def __init__(self) -> None:
        self._by_cache = WeakKeyDictionary[object, History]()

    def before(self, call: ModelCall) -> History:
        """What the call continues."""
        if call.cache is None or not (past := int(call.cache.get_seq_length())):
            return History()
        history = self._by_cache.get(call.cache)
        if history is None or history.length < past:
            raise ValueError(
                f"this cache's {past} tokens were not seen: run the prompt inside the context too"
            )
        if history.address != _address(call.cache):
            raise ValueError(
                "the cache's rows were replaced between two steps, as beam search does, so their tokens are "
                "unknown: sample or decode greedily"
            )
        history.crop(past)
        return history

    def after(self, call: ModelCall, history: History) -> None:
        if call.cache is not None:
            self._by_cache[call.cache], history.address = history, _address(call.cache)


def piece_of(call: ModelCall) -> Piece:
    """It has no experts yet."""
    ids = call.input_ids
    return Piece(ids.clone(), call.real(), call.starts(), ids.new_empty(*ids.shape, 0))
