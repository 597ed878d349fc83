"""Stops at the first call whose outputs hold NaN or Inf."""

from pathlib import Path
from typing import Any

from torch import nn

from hmc_kernels._core.observers import Run
from hmc_kernels._core.records import tensors_in
from hmc_kernels._diagnostics.calls import NamedCall
from hmc_kernels._diagnostics.dumps.folder import Folder, NotSavedError
from hmc_kernels._diagnostics.dumps.non_finite import non_finite
from hmc_kernels._diagnostics.dumps.recorder import Recorder, Site, snapshot
from hmc_kernels._steps.recorder import storage_of


class NonFiniteError(FloatingPointError):
    """A kernel's output holds NaN or Inf.

    Attributes:
        layer: The name of the innermost module that made the call, or None outside the model.
        produced: Whether the kernel's inputs were finite. If not, it only passed on what it was given.
        operand: The first such output if it produced them, and otherwise the first such input.
        path: The call's dump, or None if it could not be saved.
    """

    layer: str | None
    kernel: str
    direction: str
    operand: str
    produced: bool
    path: Path | None


def _storages(value: object) -> set[int]:
    return {storage_of(tensor) for tensor in tensors_in(value) if tensor.numel()}


class Watch(Recorder):
    """It reads a call's inputs only once an output is bad: NaN in an idle expert harms nobody."""

    def __init__(self, model: nn.Module | None, folder: Folder, directions: tuple[str, ...]) -> None:
        super().__init__(model, folder)
        self._directions = directions
        self.last_clean: Site | None = None

    def record(self, site: Site, named: NamedCall[Any], run: Run) -> str | None:
        if site.direction not in self._directions:
            return run()
        written, inputs = _storages(named.out), named.inputs
        before = {
            name: snapshot(named, name, x) for name, x in inputs.items() if _storages(x.value) & written
        }
        fallback = run()
        if not (made := non_finite(named, named.outputs)):
            self.last_clean = site
            return fallback
        outputs, given = ", ".join(map(str, made)), non_finite(named, inputs | before)
        if given:
            after = f", after {self.last_clean}," if self.last_clean else ""
            message = (
                f"{site} was given {', '.join(map(str, given))}, and passed that on to {outputs}. "
                f"It arose outside the watched kernels{after} or lies in a parameter."
            )
        else:
            message = f"{site} produced {outputs} from finite inputs."
        try:
            self.folder.require_room_for([x.value for x in (*inputs.values(), *named.outputs.values())])
            path = self.save(site, named, fallback, before, named.operands)
            error = NonFiniteError(f"{message} To run the call again: hmc-hf replay {path}")
        except NotSavedError as why:
            path, error = None, NonFiniteError(f"{message} The call is not saved, because {why}")
        error.layer, error.kernel, error.direction = site.layer, site.kernel, site.direction
        error.operand, error.produced, error.path = (given or made)[0].operand, not given, path
        raise error
