"""Draws a run's loss and expert load."""

from pathlib import Path
from typing import Any

from torch import Tensor


def _whole_ticks(*axes: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    for axis in axes:
        axis.set_major_locator(MaxNLocator(integer=True))


def _curves(axes: Any, history: list[dict[str, float]], labels: dict[str, str], title: str) -> None:
    for key, label in labels.items():
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(
                *zip(*points, strict=True), "o-" if len(points) < 30 else "-", label=label, markersize=4
            )
    axes.set(title=title, xlabel="step")
    _whole_ticks(axes.xaxis)
    axes.grid(alpha=0.3)
    if len(axes.lines) > 1:
        axes.legend()


def draw(history: list[dict[str, float]], load: Tensor, path: Path) -> None:
    """`load` has the tokens of each layer's experts."""
    from matplotlib.figure import Figure

    panels = 3 if load.any() else 1
    figure = Figure(figsize=(4.6 * panels, 3.6), layout="constrained")
    loss, *rest = figure.subplots(1, panels, squeeze=False)[0]
    _curves(loss, history, {"loss": "training", "eval_loss": "held out", "indexer_loss": "indexers"}, "Loss")
    if rest:
        _curves(rest[0], history, {"expert_load": ""}, "Busiest expert's load, as a multiple of the mean")
        shares = load * load.shape[1] / load.sum(1, keepdim=True).clamp(min=1)
        image = rest[1].imshow(shares.numpy(), aspect="auto", interpolation="nearest", vmin=0)
        rest[1].set(title="Load over the run (1 is even)", xlabel="expert", ylabel="expert layer")
        _whole_ticks(rest[1].xaxis, rest[1].yaxis)
        figure.colorbar(image)
    figure.savefig(path, dpi=110)
