"""Patches a model in two steps, so that an error leaves it as it was: plan everything, then apply."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from hmc_patches.kinds import INDEXER_LOSS, Kind, find
from hmc_patches.sparse.training import Training
from hmc_patches.state import KIND, PATCH, SKIPPED, Patch, UnsupportedError, patch_of
from hmc_patches.swap import is_subclassed


class Step(NamedTuple):
    """What is to become of one module: a patch, the reason why it stays stock, or no trace of either."""

    name: str
    module: nn.Module
    kind: Kind
    outcome: Patch | str | None


def plan(
    model: nn.Module, options: Mapping[str, bool], backend: str, training: Training | None
) -> list[Step]:
    probed: dict[Any, Any] = {}

    def outcome(module: nn.Module, kind: Kind) -> Patch | str | None:
        if kind is INDEXER_LOSS and training is None:
            return None
        if not options[kind.option]:
            return f"{kind.option}=False"
        if is_subclassed(module):
            return "another library has subclassed it since it was patched: patch only before wrapping"
        try:
            patch = kind.plan(module, backend, probed)
        except UnsupportedError as error:
            return str(error)
        return replace(patch, detail=training) if kind is INDEXER_LOSS else patch

    steps = [Step(name, module, kind, outcome(module, kind)) for name, module, kind in find(model)]
    if training is not None:
        _check_trainable(model, steps)
    return steps


def _check_trainable(model: nn.Module, steps: list[Step]) -> None:
    """An indexer that silently did not learn would waste a whole run."""
    if not any(step.kind is INDEXER_LOSS for step in steps):
        raise ValueError(
            f"train_indexer needs a model with indexers and a loss, and this {type(model).__name__} is none: "
            "patch the model that takes the labels"
        )
    for name, _, kind, outcome in steps:
        if (kind is INDEXER_LOSS or kind.option == "attention") and not isinstance(outcome, Patch):
            raise ValueError(
                f"train_indexer needs {name or 'the model'} patched, but it would stay stock: {outcome}"
            )


def is_listed(step: Step) -> bool:
    """Indexer training is in a report only where it is on."""
    return step.kind is not INDEXER_LOSS or step.outcome is not None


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
    vars(module).pop(KIND, None)
    if outcome:
        vars(module)[KIND] = kind.name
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
