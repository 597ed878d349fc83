"""Rows of tokens into batches, such that the number of processes does not change what a step learns."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Sampler

IGNORED = -100
#: The key of a batch's mask of tokens that are neither padding nor filler. The model never sees it.
REAL = "real_tokens"
_FILLER = -1


class Rows(Dataset[Any]):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return None if index == _FILLER else self.rows[index]


class Filled(Sampler[int]):
    """Fills the last batches with nothing, where accelerate would fill them with rows a second time."""

    def __init__(self, order: Any, multiple: int) -> None:
        self.order, self._extra = order, -len(order) % multiple

    def __len__(self) -> int:
        return len(self.order) + self._extra

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self.order, [_FILLER] * self._extra)


class Collator:
    def __init__(self, pad_id: int) -> None:
        self._pad_id = pad_id

    def __call__(self, rows: Sequence[Any]) -> dict[str, Tensor]:
        real = [row for row in rows if row is not None]
        # A process with no rows still runs the model, since the others wait for it. Its loss has no weight.
        rows = real or [dict.fromkeys(("input_ids", "labels"), [self._pad_id] * 2)]

        def padded(column: str, value: int) -> Tensor:
            return pad_sequence([torch.tensor(row[column]) for row in rows], True, value)

        batch = {"input_ids": padded("input_ids", self._pad_id), "labels": padded("labels", IGNORED)}
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])[:, None]
        past_end = torch.arange(batch["input_ids"].shape[1]) - lengths
        mask = past_end < 0
        if "position_ids" in rows[0]:  # a mask would hide the packing, so padding is one more example
            batch["position_ids"] = torch.where(mask, padded("position_ids", 0), past_end)
        elif not mask.all():
            batch["attention_mask"] = mask.long()
        return batch | {REAL: mask & bool(real)}


def count_targets(batch: dict[str, Tensor]) -> Tensor:
    return ((batch["labels"] != IGNORED) & batch[REAL])[:, 1:].sum()
