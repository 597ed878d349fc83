"""What a run measures beside its loss: speed, memory, and how evenly the experts are used."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from hmc_hf._finetune.folder import LOAD
from hmc_hf._finetune.ranks import combined
from hmc_hf._machine import peak_bytes
from hmc_patches import experts


class Monitor(TrainerCallback):
    """
    Attributes:
        mask: The real tokens of the training batch that is in its forward pass, if one is.
        load: The tokens that each expert of each layer has had since the run began.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.mask: Tensor | None = None
        self._device, self._tokens, self._seconds, self._began = device, 0, 0.0, 0.0
        self._losses: dict[str, Tensor] = {}
        self._steps = 0
        blocks = [module for module in model.modules() if experts.recognises(module)]
        blocks = [block for block in blocks if any(t.ndim > 2 for t in block.parameters(recurse=False))]
        self._sizes = [len(next(block.parameters(recurse=False))) for block in blocks]
        self.load = torch.zeros(len(blocks), max(self._sizes, default=0), dtype=torch.int64)
        self._recent = self.load.to(device, copy=True)
        self._unlogged = self.load.clone()
        for layer, block in enumerate(blocks):
            block.register_forward_pre_hook(self._counter(layer), with_kwargs=True)

    def _counter(self, layer: int) -> Callable[..., None]:
        @torch.compiler.disable
        def count(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            tensors = (t for t in (*args, *kwargs.values()) if isinstance(t, Tensor))
            picks = next((t for t in tensors if t.dtype in (torch.int64, torch.int32)), None)
            if self.mask is None or picks is None or picks.shape[:-1].numel() != self.mask.numel():
                return
            picks, size = picks.reshape(self.mask.numel(), -1).long(), self._sizes[layer]
            counted = self.mask.reshape(-1, 1) & (picks < size)  # a larger id stands for no expert
            self._recent[layer].scatter_add_(0, picks.clamp(max=size - 1).flatten(), counted.flatten().long())

        return count

    def add(self, mask: Tensor, losses: dict[str, Tensor]) -> None:
        """A batch's tokens, and its shares of the step's losses."""
        self._tokens += mask.sum()  # type: ignore[assignment]  # a tensor, so that no device is waited for
        for name, loss in losses.items():
            self._losses[name] = self._losses.get(name, 0) + loss.detach().float()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        self._seconds += time.perf_counter() - self._began
        self._steps += 1

    def gather(self) -> None:
        """Every process must call this, and `figures`."""
        if self.load.numel():
            recent = combined(self._recent)
            self.load += recent
            self._unlogged += recent
            self._recent.zero_()

    def figures(self) -> dict[str, float]:
        """Since the last call. Evaluating and saving do not count as time."""
        self.gather()
        figures = {name: float(combined(loss)) / self._steps for name, loss in self._losses.items()}
        figures["tokens_per_second"] = float(combined(torch.as_tensor(self._tokens))) / self._seconds
        figures["peak_memory_gib"] = float(combined(torch.tensor(peak_bytes(self._device)), True)) / 2**30
        if layers := [row[:size] for row, size in zip(self._unlogged, self._sizes, strict=True) if row.any()]:
            figures["expert_load"] = sum(float(row.max() * len(row) / row.sum()) for row in layers) / len(
                layers
            )
            figures["idle_experts"] = float((torch.cat(layers) == 0).float().mean())
        self._tokens, self._seconds, self._steps, self._losses = 0, 0.0, 0, {}
        self._unlogged.zero_()
        return figures

    def save(self, folder: Path) -> None:
        (folder / LOAD).write_text(json.dumps(self.load.tolist()) + "\n")

    def restore(self, folder: Path) -> None:
        self.load = torch.tensor(json.loads((folder / LOAD).read_text()), dtype=torch.int64).view_as(
            self.load
        )
