"""Patches a model in two steps, so that an error leaves it as it was: plan everything, then apply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from hmc_patches.kinds import Kind, find
from hmc_patches.state import PATCH, SKIPPED, Patch, UnsupportedError, patch_of


class Step(NamedTuple):
    """What is to become of one module: a patch, the reason why it stays stock, or no trace of either."""

    name: str
    module: nn.Module
    kind: Kind
    outcome: Patch | str | None


def plan(model: nn.Module, options: Mapping[str, bool], backend: str) -> list[Step]:
    probed: dict[Any, Any] = {}

    def outcome(module: nn.Module, kind: Kind) -> Patch | str:
        if not options[kind.option]:
            return f"{kind.option}=False"
        try:
            return kind.plan(module, backend, probed)
        except UnsupportedError as error:
            return str(error)

    return [Step(name, module, kind, outcome(module, kind)) for name, module, kind in find(model)]


def current(model: nn.Module) -> list[Step]:
    return [
        Step(name, module, kind, patch_of(module) or vars(module).get(SKIPPED))
        for name, module, kind in find(model)
    ]


def _set(step: Step) -> None:
    _, module, kind, outcome = step
    if previous := vars(module).pop(PATCH, None):
        kind.remove(module, previous)
    vars(module).pop(SKIPPED, None)
    if isinstance(outcome, Patch):
        vars(module)[PATCH] = outcome
        kind.install(module, outcome)
    elif outcome:
        vars(module)[SKIPPED] = outcome


def apply(model: nn.Module, steps: list[Step]) -> None:
    before = current(model)
    try:
        for step in steps:
            _set(step)
    except BaseException:
        for step in before:
            _set(step)
        raise


def remove(model: nn.Module) -> None:
    apply(model, [step._replace(outcome=None) for step in current(model)])
