"""Compresses examples that lie end to end, so that no group spans two. No shape depends on the data."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels import Layout

KEYWORD = "hmc_packing"


class PackedExamples(NamedTuple):
    offsets: Tensor  # [examples + 1]
    example: Tensor  # [T]
    position: Tensor  # [T], within the example

    @classmethod
    def of(cls, offsets: Tensor, tokens: int) -> "PackedExamples":
        numbers = torch.arange(tokens, device=offsets.device)
        example = torch.searchsorted(offsets[1:], numbers, right=True)
        return cls(offsets, example, numbers - offsets[example])

    def _first_entries(self, ratio: int) -> Tensor:
        return functional.pad((self.offsets.diff() // ratio).cumsum(0), (1, 0))

    def layout(self, ratio: int) -> Layout:
        first = self._first_entries(ratio)[self.example][None]
        return Layout(first=first, visible=first + (self.position + 1) // ratio)

    def compress(self, kv: Tensor, gate: Tensor, bias: Tensor, overlap: bool) -> tuple[Tensor, Tensor]:
        """An entry for each whole group of kv [1, T, d], and its first token. Spare entries are unseen."""
        ratio, tokens = len(bias), kv.shape[1]
        firsts, entries = self._first_entries(ratio), torch.arange(-(-tokens // ratio), device=kv.device)
        example = torch.searchsorted(firsts[1:], entries, right=True)
        local = entries - firsts[example]
        start = (self.offsets[example] + local * ratio).clamp(max=tokens - 1)
        members = (start[:, None] + torch.arange(ratio, device=kv.device)).clamp(max=tokens - 1)
        if overlap:  # the first half of each row belongs to the next group
            (kv_next, kv), (gate_next, gate), (bias_next, bias) = (
                t.chunk(2, dim=-1) for t in (kv, gate, bias)
            )
            earlier = torch.where(local[:, None] == 0, members, members - ratio).clamp(min=0)
            gates_before = (gate_next[:, earlier] + bias_next).masked_fill(
                local[:, None, None] == 0, -math.inf
            )
            values = torch.cat((kv_next[:, earlier], kv[:, members]), dim=2)
            gates = torch.cat((gates_before, gate[:, members] + bias), dim=2)
        else:
            values, gates = kv[:, members], gate[:, members] + bias
        return (values * gates.softmax(2, dtype=torch.float32).to(values.dtype)).sum(2), start
