"""`RouterBiasCallback`: balancing without a loss."""

import contextlib
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback

from hmc_hf._profiling.routing import Tally
from hmc_hf._routing import biases
from hmc_patches.routing.blocks import Block, find_blocks
from hmc_patches.routing.calls import ModelCall, watching


def balanced_blocks(model: nn.Module) -> list[Block]:
    """All but those that route by a hash. It raises unless each of them has a selection bias."""
    blocks = [block for block in find_blocks(model) if not (block.row and block.row.hash_table)]
    lacking = [block.describe() for block in blocks if not block.selection_biases()]
    if lacking or not blocks:
        cause = (
            f"{lacking[0]} has no selection bias that hmc_hf knows"
            if lacking
            else "every gate is a hash table"
        )
        raise ValueError(
            f"{cause}, so there is nothing to update: use the model's balancing loss, if it has one"
        )
    return blocks


class RouterBiasCallback(TrainerCallback):
    """After each optimizer step, move each gate's selection bias against its expert's load.

    The bias of an expert with fewer tokens than its layer's mean rises by `update_rate`, and that of one with
    more falls. Tokens count over all processes and accumulated batches, without padding or recomputation.
    Biases of 16 bits become float32, and those of a PEFT model are saved with its adapters.

    Args:
        model: The one that the Trainer is given, patched or not.
        update_rate: DeepSeek-V3 was trained with 0.001.
    """

    def __init__(self, model: nn.Module, update_rate: float = 0.001) -> None:
        if isinstance(update_rate, bool) or not (
            isinstance(update_rate, int | float) and 0 < update_rate < math.inf
        ):
            raise ValueError(f"update_rate must be a finite number above 0, not {update_rate!r}")
        self._model, self._blocks, self.update_rate = model, balanced_blocks(model), update_rate
        biases.widen(model)
        biases.save_with_adapters(model)
        self._hooks, self._tallies = contextlib.ExitStack(), list[Tally]()
        self._real: Tensor | None = None

    def _real_tokens(self, call: ModelCall) -> Tensor | None:
        """None for a call that does not train."""
        return call.real() if call.model.training and torch.is_grad_enabled() else None

    def _begin(self, call: ModelCall) -> None:
        self._real = self._real_tokens(call)

    def _end(self, call: ModelCall | None) -> None:
        self._real = None

    def _without_padding(self, ids: Tensor) -> Tensor | None:
        if self._real is None:
            return None
        if ids.shape[:-1].numel() != self._real.numel():
            raise ValueError(
                "a gate of this model routes only some of a batch's tokens, so its padding is unknown"
            )
        return ids.reshape(self._real.numel(), -1).where(self._real.reshape(-1, 1).to(ids.device), -1)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()
        self._hooks.enter_context(watching(self._model, self._blocks, self._begin, self._end))
        sizes = (getattr(*block.selection_biases()[0]).numel() for block in self._blocks)
        self._tallies = [Tally(size, self._without_padding) for size in sizes]
        for block, tally in zip(self._blocks, self._tallies, strict=True):
            self._hooks.enter_context(block.showing_ids(tally.add))

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, *rest: Any, **kwargs: Any) -> None:
        held = [[getattr(*place) for place in block.selection_biases()] for block in self._blocks]
        sizes, counted = [own[0].numel() for own in held], [tally.total() for tally in self._tallies]
        load = torch.cat(
            [torch.zeros(n).long() if x is None else x for n, x in zip(sizes, counted, strict=True)]
        )
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(load := load.to(args.device))
        for own, counts in zip(held, load.split(sizes), strict=True):
            step = (counts.sum() - counts * len(counts)).sign().double() * self.update_rate
            for bias in own:
                bias.add_(biases.like(bias, step))

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()
