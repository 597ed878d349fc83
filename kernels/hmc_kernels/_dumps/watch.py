"""Stops at the first call whose outputs hold NaN or Inf."""

from pathlib import Path

from torch import nn

from hmc_kernels._dumps.arguments import Call, Value
from hmc_kernels._dumps.folder import Folder, NotSavedError
from hmc_kernels._dumps.recorder import Recorder, Run, Site
from hmc_kernels._dumps.values import non_finite, on_host, parts, size_of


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


def _storages(*values: Value) -> set[int]:
    return {t.untyped_storage().data_ptr() for value in values for t in parts(value).values() if t.numel()}


class Watch(Recorder):
    """It reads a call's inputs only once an output is bad: NaN in an idle expert harms nobody."""

    def __init__(self, model: nn.Module | None, folder: Folder, directions: tuple[str, ...]) -> None:
        super().__init__(model, folder)
        self._directions = directions
        self.last_clean: Site | None = None

    def observe(self, site: Site, call: Call, run: Run) -> None:
        if site.direction not in self._directions:
            run()
            return
        written = _storages(*call.outputs.values())
        before = {name: on_host(value) for name, value in call.inputs.items() if _storages(value) & written}
        fallback = run()
        if outputs := ", ".join(map(str, made := non_finite(call, call.outputs))):
            given = non_finite(call, call.inputs | before)
            if given:
                after = f", after {self.last_clean}," if self.last_clean else ""
                message = (
                    f"{site} was given {', '.join(map(str, given))}, and passed that on to {outputs}. "
                    f"It arose outside the watched kernels{after} or lies in a parameter."
                )
            else:
                message = f"{site} produced {outputs} from finite inputs."
            path, saved = self._save_whole(site, call, fallback, before)
            error = NonFiniteError(f"{message} {saved}")
            error.layer, error.kernel, error.direction = site.layer, site.kernel, site.direction
            error.operand, error.produced, error.path = (given or made)[0].operand, not given, path
            raise error
        self.last_clean = site

    def _save_whole(
        self, site: Site, call: Call, fallback: str | None, before: dict[str, Value]
    ) -> tuple[Path | None, str]:
        try:
            self.folder.require_room(sum(size_of(v) for side in call.sides.values() for v in side.values()))
            path = self.save(site, call, fallback, before, call.form.operands)
        except NotSavedError as why:
            return None, f"The call is not saved, because {why}"
        return path, f"To run the call again: hmc-hf replay {path}"
