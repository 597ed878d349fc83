"""DeepSeek-V4's compressor in a decoding step."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import check
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Kernel
from hmc_kernels._core.records import Parameter, Record, Tokens


class Compressed(Record):
    """With C = ceil(S / ratio)."""

    entries: Tokens[Tensor]  # [B, C, D]: zeros for a group that is not complete
    next_tail: Tokens[Tensor]
    window: Tokens[Tensor]  # [B, N * ratio + C * ratio, 2ND]: the tail with the new tokens, and then zeros


class Compress(Kernel[Compressed]):
    """New tokens join the tail. Of each group that they complete, the softmax of the gates weighs the values.

    N is 2 if groups overlap: then an entry takes the first halves of the group before, and the second halves
    of its own. The tail holds that earlier group, and then the one that is not complete.
    """

    name = "compress"

    kv: Tokens[Tensor]  # [B, S, ND]
    gate: Tokens[Tensor]
    position_bias: Parameter[Tensor]  # [ratio, ND]
    counts: Tokens[Tensor]  # [B]: the tokens before these
    tail: Tokens[Tensor]  # [B, N * ratio, 2ND]: each token's kv and gate

    def check(self) -> None:
        kv, ratio, halves = self.kv, len(self.position_bias), self.halves
        check("gate", self.gate, "B, S, ND", kv.shape, kv, (kv.dtype,))
        check("position_bias", self.position_bias, "ratio, ND", (ratio, kv.shape[2]), kv)
        check("counts", self.counts, "B", kv.shape[:1], kv, (torch.int64,))
        check(
            "tail",
            self.tail,
            "B, N * ratio, 2ND",
            (len(kv), halves * ratio, 2 * kv.shape[2]),
            kv,
            (kv.dtype,),
        )

    @property
    def halves(self) -> int:
        return 2 if self.tail.shape[1] > len(self.position_bias) else 1

    def outputs(self) -> Compressed:
        (batch, tokens, width), ratio = self.kv.shape, len(self.position_bias)
        entries = math.ceil(tokens / ratio)
        return Compressed(
            entries=self.kv.new_empty(batch, entries, width // self.halves),
            next_tail=self.kv.new_empty(self.tail.shape),
            window=self.kv.new_empty(batch, (self.halves + entries) * ratio, 2 * width),
        )

    def reference(self, out: Compressed) -> None:
        tokens, ratio, halves = self.kv.shape[1], len(self.position_bias), self.halves
        out.window.zero_(), out.entries.zero_()
        for b, count in enumerate(self.counts.tolist()):
            window, held = out.window[b], (halves - 1) * ratio + count % ratio
            window[:held] = self.tail[b, :held]
            window[held : held + tokens] = torch.cat((self.kv[b], self.gate[b]), 1)
            complete = (count % ratio + tokens) // ratio
            out.next_tail[b] = window[complete * ratio :][: halves * ratio]
            for e in range(complete):
                group = window[e * ratio :][: halves * ratio].float().view(halves, ratio, 2, halves, -1)
                used = range(halves - 1 if count < ratio and e == 0 else 0, halves)
                bias = self.position_bias.unflatten(1, (halves, -1))
                gates = torch.cat([group[h, :, 1, h] + bias[:, h] for h in used])
                out.entries[b, e] = (torch.cat([group[h, :, 0, h] for h in used]) * gates.softmax(0)).sum(0)

    def sample(self, out: Compressed, draw: Draw) -> tuple[Self, Compressed]:
        counts = torch.arange(len(self.kv)) * len(self.position_bias) + len(self.position_bias) - 1
        return replace(draw.record(self, len(self.kv)), counts=counts), draw.record(out, len(self.kv))
