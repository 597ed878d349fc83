"""Counts the rows that each layer sends to each expert, and draws them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from hmc_hf._report import patch_report
from hmc_patches.compat.transformers import implementation_of
from hmc_patches.decoding.units import RoutingHook
from hmc_patches.routing.blocks import expert_ids

#: An expert is overloaded from this many times its layer's mean, and this many deviations of an even routing.
OVERLOAD, _DEVIATIONS = 3, 4
_MOST_PENDING, _MOST_NAMED = 256, 16


class Tally:
    """One expert block's counts. Ids are put aside and counted in batches, which keeps decoding quick.

    Args:
        select: Gives the ids of a call that count, if any do.
    """

    def __init__(self, experts: int, select: Callable[[Tensor], Tensor | None] = lambda ids: ids) -> None:
        self._experts, self._select, self._tracker = experts, select, ModuleTracker()
        self._pending: list[Tensor] = []
        self._counts: Tensor | None = None

    def see(self, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """A forward pre-hook. Checkpointing calls it again within backward."""
        if not torch.compiler.is_compiling() and (ids := expert_ids(args, kwargs)) is not None:
            self.add(ids)

    def add(self, seen: Tensor) -> None:
        if self._experts and not self._tracker.is_bw and (ids := self._select(seen)) is not None:
            self._pending.append(ids)
            if len(self._pending) >= _MOST_PENDING or ids.numel() > _MOST_PENDING:
                self._count()

    def _count(self) -> None:
        ids = torch.cat([ids.flatten() for ids in self._pending]).long()
        ids = ids.where(ids >= 0, self._experts).clamp_max(self._experts)  # unused slots, and bad ids
        counts = ids.new_zeros(self._experts + 1).scatter_add_(0, ids, torch.ones_like(ids))[:-1]
        self._counts = counts if self._counts is None else self._counts.to(counts.device) + counts
        self._pending.clear()

    def total(self) -> Tensor | None:
        """Since the last call."""
        if self._pending:
            self._count()
        counts, self._counts = self._counts, None
        return None if counts is None else torch.tensor(counts.tolist(), device="cpu")


@contextlib.contextmanager
def counting(model: nn.Module) -> Iterator[dict[str, Tally]]:
    tallies = {}
    with contextlib.ExitStack() as hooks:
        for name in (row.module for row in patch_report(model).rows if row.kind == "experts"):
            spread = implementation_of(block := model.get_submodule(name))
            tallies[name] = Tally(getattr(block, "num_experts", 0) * (spread.ep_mesh.size() if spread else 1))
            hooks.enter_context(
                block.register_forward_pre_hook(RoutingHook(tallies[name].see), with_kwargs=True)
            )
        yield tallies


def idle(counts: Tensor) -> list[int]:
    return (counts == 0).nonzero().flatten().tolist()


def overloaded(counts: Tensor) -> list[int]:
    """The busiest first."""
    mean = counts.double().mean().item()
    least = max(OVERLOAD * mean, mean + _DEVIATIONS * math.sqrt(mean), 1)
    return [
        expert for expert in counts.argsort(descending=True, stable=True).tolist() if counts[expert] >= least
    ]


def _listed(items: list[Any]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + more


def describe(load: Mapping[str, Tensor]) -> str:
    lines = []
    for name, counts in load.items():
        mean = counts.double().mean()
        busy = [f"{expert} ({counts[expert] / mean:.1f}x)" for expert in overloaded(counts)]
        found = [
            f"{kind} {_listed(ids)}" for kind, ids in (("idle", idle(counts)), ("overloaded", busy)) if ids
        ]
        if found:
            lines.append(f"  {name}: {'; '.join(found)}")
    rule = f"An idle expert got no token, and an overloaded one at least {OVERLOAD} times its layer's mean."
    if not lines:
        return f"No expert is idle or overloaded. {rule}"
    if (mean := min(counts.double().mean() for counts in load.values())) < 10:
        rule += f" With {mean:.1f} tokens for each expert, some are idle by chance."
    return "\n".join([rule, *lines])


def _short_names(names: list[str]) -> list[str]:
    """Without the parts that all of them have."""
    parts = [name.split(".") for name in names]
    shared = functools.reduce(set.intersection, map(set, parts))
    return [".".join(part for part in own if part not in shared) or ".".join(own) for own in parts]


def draw(load: Mapping[str, Tensor], file: IO[bytes], software: str) -> None:
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    experts, reach = max(map(len, load.values())), 3
    ratios = torch.full((len(load), experts), math.nan, device="cpu")
    for row, counts in zip(ratios, load.values(), strict=True):
        row[: len(counts)] = counts / counts.double().mean()
    size = (min(20, max(7, 3 + 0.12 * experts)), max(3, 1.8 + 0.2 * len(load)))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    colors: dict[str, Any] = {"cmap": "RdBu_r", "norm": TwoSlopeNorm(0, -reach, reach)}
    shown = ratios.log2().clamp(-reach, reach).numpy()
    image = axes.imshow(shown, aspect="auto", interpolation="nearest", **colors)
    bar = figure.colorbar(image, label="times the layer's mean", extend="both")
    bar.set_ticks(range(-reach, reach + 1), labels=["1/8", "1/4", "1/2", "1", "2", "4", "8"])
    marks = ((idle, "idle", "X"), (overloaded, f"overloaded ({OVERLOAD} times the mean or more)", "o"))
    for find, label, marker in marks:
        points = [(expert, row) for row, counts in enumerate(load.values()) for expert in find(counts)]
        style: dict[str, Any] = {
            "marker": marker,
            "s": min(40, 4000 / experts),
            "c": "white",
            "edgecolors": "black",
        }
        x, y = zip(*points, strict=True) if points else ((), ())
        axes.scatter(x, y, label=f"{label}: {len(points)}", linewidths=0.6, **style)
    axes.set_yticks(range(len(load)), _short_names(list(load)), fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_title("Expert load by layer", loc="left")
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    figure.savefig(file, format="png", dpi=110, metadata={"Software": software})
