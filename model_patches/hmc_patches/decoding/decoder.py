"""Keeps a model's programs, and decides how each step runs."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import nn

from hmc_kernels._interface import NoStageError, is_recorded
from hmc_patches.decoding.guard import DECODER, ModelGuard
from hmc_patches.decoding.program import Program
from hmc_patches.decoding.recording import Recording
from hmc_patches.decoding.step import Step, UnfitStepError
from hmc_patches.decoding.units import model_reason

_MOST_PROGRAMS = 24
#: Recording takes as long as many steps. So after this many in a row that were in vain, it pauses.
_MOST_CHANGES, _PAUSED_STEPS = 3, 64


class _Refusal:
    """Stands in the place of a program that could not be made, until the model changes."""

    def __init__(self, reason: str, model: nn.Module) -> None:
        self._reason, self._guard = reason, ModelGuard(model, list(model.modules())[1:])
        self.called: dict[str, str] = {}
        self.is_stale = False

    def run(self, model: nn.Module, step: Step) -> None:
        self.is_stale = not self._guard.holds(model)
        if not self.is_stale:
            raise UnfitStepError(self._reason)


class Decoder:
    """
    Attributes:
        reason: Why the last step of a few tokens ran module by module.
        called: As the last program that ran has it.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self.called: dict[str, str] = {}
        self._programs = OrderedDict[Hashable, Program | _Refusal]()
        self._changes = self._pause = 0

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model has its weights elsewhere."""
        return type(None), ()

    def run(self, model: nn.Module, backend: str, arguments: dict[str, Any]) -> Any:
        """The step's output, or None if it is to run module by module."""
        try:
            if (step := Step.of(arguments)) is None:
                return None
            if is_recorded():  # a dump or a watch sees each stage by itself
                return self._record(model, backend, step, keeps=False)
            return self._run(model, backend, step)
        except UnfitStepError as error:
            self.reason = str(error)
            return None

    def _run(self, model: nn.Module, backend: str, step: Step) -> Any:
        if self._pause:
            self._pause -= 1
            raise UnfitStepError("the model or its cache has changed between every two steps")
        found = self._programs.pop(step.key, None)  # another thread, or a hook, records one of its own
        if found is None:
            return self._record(model, backend, step, keeps=True)
        try:
            output = found.run(model, step)
        finally:
            if not found.is_stale:
                self._programs[step.key] = found
        self._changes = self._changes + 1 if found.is_stale else 0
        if self._changes >= _MOST_CHANGES:
            self._pause = _PAUSED_STEPS
        if output is not None:
            self.reason, self.called = None, found.called
            return output
        step.values.clear()
        return self._run(model, backend, step)

    def _record(self, model: nn.Module, backend: str, step: Step, keeps: bool) -> Any:
        if backend not in ("auto", "cpu") or model_reason(model):
            self.reason = None  # a report finds these by itself, for as long as they hold
            return None
        output = (recording := Recording(model, backend, step)).run()
        if not keeps:
            return output
        try:
            made: Program | _Refusal = recording.program()
            self.reason, self.called = None, made.called
        except NoStageError as error:
            made, self.reason = _Refusal(str(error), model), str(error)
        self._programs[step.key] = made
        while len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return output


def decoder_of(model: nn.Module) -> Decoder:
    if (decoder := vars(model).get(DECODER)) is None:
        decoder = vars(model)[DECODER] = Decoder()
    return decoder
