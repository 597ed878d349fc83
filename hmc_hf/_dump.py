"""`dump` and `watch_non_finite`: the operands that go into and come out of the kernels."""

import contextlib
import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import nn

from hmc_hf._report import check_model
from hmc_kernels._diagnostics.dumps.dumper import Dumper
from hmc_kernels._diagnostics.dumps.folder import Folder
from hmc_kernels._diagnostics.dumps.selection import DIRECTIONS, Selection, as_choices, require_known
from hmc_kernels._diagnostics.dumps.watch import Watch

MAX_BYTES = 4 << 30
_Names = str | Collection[str] | None
_Numbers = int | Collection[int] | None


@dataclass
class Dumped:
    """What `dump` saved.

    Attributes:
        paths: The files, in the order of the calls.
        skipped: Once the block has ended, the calls that matched but came after saving had stopped.
    """

    paths: list[Path]
    skipped: int = 0


@contextlib.contextmanager
def dump(
    model: nn.Module | None,
    folder: str | os.PathLike[str],
    *,
    layer: int | str | Collection[int | str] | None = None,
    kernel: _Names = None,
    direction: _Names = None,
    invocation: _Numbers = None,
    stage: _Names = None,
    operand: _Names = None,
    level: Literal["L0", "L1"] = "L0",
    task: _Numbers = None,
    max_bytes: int = MAX_BYTES,
) -> Iterator[Dumped]:
    """Save the operands of the kernel calls within the `with` block, a file for each. Results do not change.

    Each choice takes one value or several, and None takes all. One that matches nothing gives a warning.

    Args:
        model: It gives the layers their names. None is for operators that are called without one.
        folder: Made if need be. Ranks and runs may share it, and nothing in it is overwritten.
        layer: A decoder layer's number, or a module's name or a part of that, such as "mlp.gate".
        kernel: Such as "route", "moe_ffn", "mhc" or "mla".
        direction: "forward", "backward", or "recompute" for gradient checkpointing's second forward.
        invocation: Counts a module's calls of a kernel in a direction, from 0 at the start of the block.
        stage: Keeps only the operands that this stage of a megakernel reads and writes, such as "gmm1".
        operand: Keeps only the operands of these names.
        level: "L0" is a whole call, which `hmc-hf replay` runs again. "L1" is a `task`'s token rows.
        max_bytes: For this process. Saving stops, with a warning, at the first file that would pass it.
    """
    if model is not None:
        check_model(model)
    modules = [] if model is None else [name for name, _ in model.named_modules()]
    places = {"layer": layer, "kernel": kernel, "direction": direction, "invocation": invocation}
    selection = Selection(level, modules, **places, stage=stage, operand=operand, task=task)
    dumper = Dumper(model, Folder(folder, max_bytes), selection)
    with dumper.recording():
        dumped = Dumped(dumper.folder.paths)
        try:
            yield dumped
        finally:
            dumped.skipped = dumper.skipped
    if shortfall := dumper.shortfall():
        warnings.warn(f"hmc_hf.dump {shortfall}", RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def watch_non_finite(
    model: nn.Module | None,
    folder: str | os.PathLike[str],
    *,
    direction: _Names = None,
    max_bytes: int = MAX_BYTES,
) -> Iterator[None]:
    """Raise `NonFiniteError` at the first kernel call within the `with` block that returns NaN or Inf.

    The error names the layer, the kernel and the operand, and says whether the kernel produced the values or
    was given them. The call is saved in `folder`. The arguments are those of `dump`.

    A float16 `GradScaler` overflows backward on purpose: watch such a run with `direction="forward"`.
    """
    if model is not None:
        check_model(model)
    directions = as_choices("direction", direction, str) or DIRECTIONS
    require_known("direction", directions, DIRECTIONS)
    watch = Watch(model, Folder(folder, max_bytes), directions)
    with watch.recording():
        yield
    if not any(seen in directions for _, _, seen in watch.counts):
        why = (
            f"no kernel ran in direction {direction!r}"
            if watch.counts
            else "no kernel ran. Is the model patched?"
        )
        warnings.warn(f"hmc_hf.watch_non_finite checked nothing, since {why}", RuntimeWarning, stacklevel=3)
