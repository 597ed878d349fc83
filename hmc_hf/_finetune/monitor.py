"""What a run measures: its losses, speed, memory, and how evenly the experts are used."""

import collections
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from hmc_hf._finetune.ranks import combined
from hmc_hf._finetune.record import LOAD, PROGRESS
from hmc_hf._machine import peak_bytes
from hmc_patches.modules import experts


class Monitor(TrainerCallback):
    """Its sums are over all processes, and go on from a checkpoint's.

    Attributes:
        mask: The real tokens of the training batch that is in its forward pass, if one is.
        load: The tokens that each expert of each layer has had since the run began.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.mask: Tensor | None = None
        self._device, self._step_began, self._run_began = device, 0.0, time.time()
        self._step: dict[str, Tensor] = {}  # this process's part of the step
        self._window: dict[str, float] = collections.defaultdict(float)  # since the last entry of the log
        self._run = dict.fromkeys(("loss", "steps", "seconds", "timed_steps"), 0.0)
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
        """A batch's tokens, and its shares of the step's losses. No device is waited for."""
        for name, value in (losses | {"tokens": mask.sum()}).items():
            self._step[name] = self._step.get(name, 0) + value.detach().float()

    def close_step(self) -> float:
        """The step's loss. Every process must call this, and `gather` and `figures`."""
        sums = dict(zip(self._step, combined(torch.stack([*self._step.values()])).tolist(), strict=True))
        self._step = {}
        for name, value in (sums | {"steps": 1}).items():
            self._window[name] += value
        for name, value in (("loss", sums["loss"]), ("steps", 1), ("timed_steps", 1)):
            self._run[name] += value
        return sums["loss"]

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._run_began = time.time() - self._run["seconds"]

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        self._window["seconds"] += time.perf_counter() - self._step_began

    def gather(self) -> None:
        if self.load.numel():
            recent = combined(self._recent)
            self.load += recent
            self._unlogged += recent
            self._recent.zero_()

    def figures(self) -> dict[str, float]:
        """Since the last call. Evaluating and saving do not count as time."""
        self.gather()
        window, self._window = self._window, collections.defaultdict(float)
        figures = {name: total / window["steps"] for name, total in window.items() if name.endswith("loss")}
        figures["tokens_per_second"] = window["tokens"] / window["seconds"]
        figures["peak_memory_gib"] = float(combined(torch.tensor(peak_bytes(self._device)), True)) / 2**30
        if layers := [row[:size] for row, size in zip(self._unlogged, self._sizes, strict=True) if row.any()]:
            figures["expert_load"] = sum(float(row.max() * len(row) / row.sum()) for row in layers) / len(
                layers
            )
            figures["idle_experts"] = float((torch.cat(layers) == 0).float().mean())
        self._unlogged.zero_()
        return figures

    def summary(self, rows_per_step: float) -> dict[str, float]:
        """Of the whole run, however often it was resumed. Steps that a kill lost do not count."""
        run, seconds = self._run, time.time() - self._run_began
        figures = {"train_loss": run["loss"] / run["steps"]} if run["steps"] else {}
        if rate := run["timed_steps"] / seconds:
            figures |= {"train_steps_per_second": rate, "train_samples_per_second": rate * rows_per_step}
            figures["train_runtime"] = seconds
        return figures

    def save_load(self, folder: Path) -> None:
        (folder / LOAD).write_text(json.dumps(self.load.tolist()) + "\n")

    def save_progress(self, folder: Path) -> None:
        run = self._run | {"seconds": time.time() - self._run_began}
        progress = {"run": run, "window": self._window, "window_load": self._unlogged.tolist()}
        (folder / PROGRESS).write_text(json.dumps(progress) + "\n")

    def restore(self, folder: Path, log: list[dict[str, float]]) -> None:
        def as_load(counts: list[list[int]]) -> Tensor:
            return torch.tensor(counts, dtype=torch.int64).view_as(self.load)

        self.load = as_load(json.loads((folder / LOAD).read_text()))
        if (folder / PROGRESS).exists():
            progress = json.loads((folder / PROGRESS).read_text())
            self._run, self._unlogged = progress["run"], as_load(progress["window_load"])
            self._window.update(progress["window"])
            return
        for entry in (entry for entry in log if "loss" in entry):  # format 1 has only the log
            self._run["loss"] += entry["loss"] * (entry["step"] - self._run["steps"])
            self._run["steps"] = entry["step"]
