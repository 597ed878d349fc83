"""A recorded step, which runs again on other tokens and another cache."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers.utils import ModelOutput

from hmc_kernels._interface import StageList
from hmc_patches.compat.torch import forward_hook_tables
from hmc_patches.decoding.guard import Guard, ModelGuard
from hmc_patches.decoding.masks import Mask
from hmc_patches.decoding.step import Placeholder, Source, Step, UnfitStepError
from hmc_patches.decoding.units import RoutingHook, Unit, unit_reason


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, member) for member in value])
    if kind is dict or isinstance(value, ModelOutput):
        return kind(**{name: map_leaves(function, member) for name, member in value.items()})
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict) or isinstance(value, ModelOutput):
        for member in value.values() if isinstance(value, dict) else value:
            yield from leaves(member)
    else:
        yield value


class Slot(Placeholder):
    """A tensor that passes between the launch and Python. Python never keeps the launch's own.

    Attributes:
        is_fixed: Whether a stage reads it, so that its shape cannot change.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.is_fixed = tensor, True

    def real(self, step: Step) -> Any:
        return step.values[self] if self in step.values else self.tensor.clone()

    def fill(self, step: Step, value: object) -> bool:
        if isinstance(value, Tensor) and (value.shape, value.dtype) == (self.tensor.shape, self.tensor.dtype):
            self.tensor.copy_(value)
            return True
        step.values[self] = value
        return not self.is_fixed


def real(template: Any, step: Step) -> Any:
    return map_leaves(lambda leaf: leaf.real(step) if isinstance(leaf, Placeholder) else leaf, template)


@dataclass
class Part:
    """One call of a unit, or without a unit what its container does between two.

    Attributes:
        reason: Why the unit is called, and has no stages.
        shown: As much of that as `unit_reason` gives.
        routes: Each block of experts, with the ids that it is given.
    """

    stages: range
    unit: Unit | None = None
    arguments: tuple[Any, Any] = ((), None)
    results: Any = None
    reason: str | None = None
    shown: str | None = None
    sources: list[Source] = field(default_factory=list)
    routes: list[tuple[nn.Module, Slot]] = field(default_factory=list)

    def call(self, step: Step) -> None:
        assert self.unit is not None
        args, kwargs = real(self.arguments, step)
        results = self.unit.module(*args, **kwargs)
        for slot, value in itertools.zip_longest(leaves(self.results), leaves(results)):
            if not (slot.fill(step, value) if isinstance(slot, Slot) else value is slot or value == slot):
                raise RuntimeError(
                    f"{self.unit.name} returned another shape or dtype than for the last token, which the "
                    "decoding megakernel cannot follow: patch the model with decoding=False"
                )


def show_routes(routes: list[tuple[nn.Module, Slot]], step: Step) -> None:
    for experts, ids in routes:
        for hook in forward_hook_tables(experts)[0].values():
            if isinstance(hook, RoutingHook):
                hook.see(experts, (ids.real(step),), {})


class Run:
    """Neighbouring parts that are one launch."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self.stages = parts, range(parts[0].stages.start, parts[-1].stages.stop)
        self.sources = [source for part in parts for source in part.sources]
        self._routes = [route for part in parts for route in part.routes]
        self._hooks = [forward_hook_tables(experts)[0] for experts, _ in self._routes]
        self._guard = Guard(module for part in parts if part.unit for module in part.unit.module.modules())

    def prepare(self, step: Step, variables: list[int]) -> bool:
        return self._guard.holds() and all(source.prepare(step, variables) for source in self.sources)

    def commit(self, step: Step) -> None:
        for source in self.sources:
            source.commit(step)
        if any(self._hooks):
            show_routes(self._routes, step)


class Program:
    """
    Attributes:
        called: Why each unit is called, where only the recording showed that.
        is_stale: Something has changed, so it should be recorded again.
    """

    def __init__(
        self,
        stages: StageList,
        parts: list[Part],
        sources: list[Source],
        masks: list[Mask],
        output: Any,
        guard: ModelGuard,
    ) -> None:
        self.stages, self.parts, self.sources = stages, parts, sources
        self.output, self._guard = output, guard
        self.runs: list[Run | Part] = []
        for is_called, group in itertools.groupby(parts, lambda part: part.reason is not None):
            alike = list(group)
            self.runs += alike if is_called else [Run(alike)]
        self._masks = masks if len(self.runs) > 1 else []
        self._calls = [run for run in self.runs if isinstance(run, Part)]
        self.called = {
            part.unit.name: part.reason for part in parts if part.unit and part.reason and not part.shown
        }
        self.is_stale = False

    def run(self, model: nn.Module, step: Step) -> Any:
        """None if it is stale, and nothing has happened yet."""
        variables = self.stages.variables
        changed = (part.unit and unit_reason(part.unit.module) != part.shown for part in self._calls)
        if not self._guard.holds(model) or any(changed):
            self.is_stale = True
            return None
        for source in self.sources:
            source.prepare(step, variables)
        for mask in self._masks:
            step.values[mask] = mask.make(step)
        for run in self.runs:
            if isinstance(run, Part):
                run.call(step)
            elif run.prepare(step, variables):
                try:
                    self.stages.launch(run.stages)
                except ValueError as error:
                    if run is not self.runs[0]:
                        raise
                    raise UnfitStepError(str(error)) from error  # the modules then raise their own
                run.commit(step)
            else:
                self.is_stale = True
                if run is self.runs[0]:
                    return None
                # It is too late to start again.
                for part in run.parts:
                    part.call(step) if part.unit else self.stages.launch(part.stages)
        return real(self.output, step)
