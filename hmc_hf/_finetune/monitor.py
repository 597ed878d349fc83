"""What a run measures: its losses, speed, memory, and how evenly the experts are used."""

import collections
import json
import time
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from hmc_hf._finetune.ranks import all_reduce
from hmc_hf._finetune.record import LOAD, PROGRESS
from hmc_hf._machine import peak_bytes
from hmc_hf._profiling.routing import Tally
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
        self._unlogged = self.load.clone()
        self._tallies = [Tally(size, self._without_padding) for size in self._sizes]
        for block, tally in zip(blocks, self._tallies, strict=True):
            block.register_forward_pre_hook(torch.compiler.disable(tally.see), with_kwargs=True)

    def _without_padding(self, ids: Tensor) -> Tensor | None:
        if self.mask is None or ids.shape[:-1].numel() != self.mask.numel():
            return None
        return ids.reshape(self.mask.numel(), -1).where(self.mask.reshape(-1, 1), -1)

    def add(self, mask: Tensor, losses: dict[str, Tensor]) -> None:
        """A batch's tokens, and its shares of the step's losses. No device is waited for."""
        for name, value in (losses | {"tokens": mask.sum()}).items():
            self._step[name] = self._step.get(name, 0) + value.detach().float()

    def close_step(self) -> float:
        """The step's loss. Every process must call this, and `gather` and `figures`."""
        sums = dict(zip(self._step, all_reduce(torch.stack([*self._step.values()])).tolist(), strict=True))
        self._step = {}
        for name, value in (sums | {"steps": 1}).items():
            self._window[name] += value
        for name, value in (("loss", sums["loss"]), ("steps", 1), ("timed_steps", 1)):
            self._run[name] += value
        return sums["loss"]

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._run_began = time.time() - self._run["seconds"]

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        self._window["seconds"] += time.perf_counter() - self._step_began

    def gather(self) -> None:
        recent = torch.zeros_like(self.load)
        for row, tally in zip(recent, self._tallies, strict=True):
            if (counts := tally.total()) is not None:
                row[: len(counts)] = counts
        if recent.numel():
            self.load += (recent := all_reduce(recent))
            self._unlogged += recent

    def figures(self) -> dict[str, float]:
        """Since the last call. Evaluating and saving do not count as time."""
        self.gather()
        window, self._window = self._window, collections.defaultdict(float)
        figures = {name: total / window["steps"] for name, total in window.items() if name.endswith("loss")}
        figures["tokens_per_second"] = window["tokens"] / window["seconds"]
        figures["peak_memory_gib"] = float(all_reduce(torch.tensor(peak_bytes(self._device)), True)) / 2**30
        if layers := [row[:size] for row, size in zip(self._unlogged, self._sizes, strict=True) if row.any()]:
            figures["expert_load"] = fmean(float(row.max() * len(row) / row.sum()) for row in layers)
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
