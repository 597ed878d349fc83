"""Rows of tokens into batches, such that the number of processes does not change what a step learns."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import datasets
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Sampler

from hmc_hf._finetune.data.encoding import NO_LOSS

#: The key of a batch's mask of tokens that are neither padding nor filler. The model never sees it.
REAL = "real_tokens"
_FILLER = -1


class RowDataset(Dataset[dict[str, list[int]] | None]):
    def __init__(self, rows: datasets.Dataset) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, list[int]] | None:
        return None if index == _FILLER else self.rows[index]


class FilledSampler(Sampler[int]):
    """Fills the last batches with nothing, where accelerate would fill them with rows a second time."""

    def __init__(self, order: Any, multiple: int) -> None:
        self.order, self._extra = order, -len(order) % multiple

    def __len__(self) -> int:
        return len(self.order) + self._extra

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self.order, [_FILLER] * self._extra)


def boundaries(positions: Tensor) -> dict[str, Any]:
    """Where the examples of one row end, in each form that transformers' models read."""
    starts = positions[0] == 0
    offsets = functional.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts)).int()
    lengths = dict.fromkeys(("max_length_q", "max_length_k"), int(offsets.diff().max()))
    return {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "seq_idx": starts.cumsum(0).int()[None] - 1,
    } | lengths


class Collator:
    """With `flat`, a batch of packed rows becomes one row."""

    def __init__(self, pad_id: int, flat: bool = False) -> None:
        self._pad_id, self.flat = pad_id, flat

    def __call__(self, rows: Sequence[dict[str, list[int]] | None]) -> dict[str, Any]:
        real = [row for row in rows if row is not None]
        if real and self.flat:
            real = [{column: [value for row in real for value in row[column]] for column in real[0]}]
        # A process with no rows still runs the model, since the others wait for it. Its loss has no weight.
        taken = real or [dict.fromkeys(("input_ids", "labels"), [self._pad_id] * 2)]

        def padded(column: str, value: int) -> Tensor:
            return pad_sequence([torch.tensor(row[column]) for row in taken], True, value)

        batch = {"input_ids": padded("input_ids", self._pad_id), "labels": padded("labels", NO_LOSS)}
        lengths = torch.tensor([len(row["input_ids"]) for row in taken])[:, None]
        past_end = torch.arange(batch["input_ids"].shape[1]) - lengths
        mask = past_end < 0
        if "position_ids" in taken[0]:  # a mask would hide the packing, so padding is one more example
            batch["position_ids"] = torch.where(mask, padded("position_ids", 0), past_end)
            batch |= boundaries(batch["position_ids"]) if self.flat else {}
        elif not mask.all():
            batch["attention_mask"] = mask.long()
        return batch | {REAL: mask & bool(real)}


class Batches(NamedTuple):
    rows: datasets.Dataset
    held_out: datasets.Dataset | None
    collator: Collator


def count_targets(batch: dict[str, Tensor]) -> Tensor:
    return ((batch["labels"] != NO_LOSS) & batch[REAL])[:, 1:].sum()
