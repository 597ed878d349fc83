"""Patches a model in two steps, so that an error leaves it as it was: plan everything, then apply."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from hmc_patches import adapters
from hmc_patches.core.sharded import gathered, own_classes
from hmc_patches.core.state import KIND, PATCH, SKIPPED, Patch, Probed, UnsupportedError, patch_of
from hmc_patches.core.swap import is_subclassed
from hmc_patches.core.weights import quantization_of
from hmc_patches.decoding.units import is_causal_lm
from hmc_patches.kinds import LINEAR, LOSS, Kind, find
from hmc_patches.modules import loss, precision
from hmc_patches.modules.sparse.training import has_indexers


class Step(NamedTuple):
    """What is to become of one module: a patch, the reason why it stays stock, or no trace of either."""

    name: str
    module: nn.Module
    kind: Kind
    outcome: Patch | str | None


def plan(
    model: nn.Module,
    options: Mapping[str, bool],
    backend: str,
    losses: loss.Losses,
    mxfp8_skip: Sequence[str] | None,
    int8_activations: bool = False,
) -> list[Step]:
    """`mxfp8_skip` is None without MXFP8."""
    probed: Probed = {}
    excluded = None if mxfp8_skip is None else precision.not_for_training(model, mxfp8_skip)

    def outcome(name: str, module: nn.Module, kind: Kind) -> Patch | str | None:
        if kind is LOSS and loss.wanted(module, losses) is None:
            decodes = options["decoding"] and is_causal_lm(module) and not is_subclassed(module)
            return Patch(backend, loss.Losses(False, None), decoding=True) if decodes else None
        in_mxfp8 = excluded is not None and name not in excluded and precision.is_eligible(module)
        in_int8 = int8_activations and quantization_of(module) is not None
        if not (options[kind.option] or ((in_mxfp8 or in_int8) and kind is LINEAR)):
            return f"{kind.option}=False"
        if is_subclassed(module):
            return "another library has subclassed it since it was patched: patch only before wrapping"
        try:
            patch = kind.plan(module, backend, probed)
        except UnsupportedError as error:
            return str(error)
        if kind is LOSS:
            decodes = options["decoding"] and is_causal_lm(module)
            patch = replace(patch, detail=loss.wanted(module, losses), decoding=decodes)
            return patch if patch.detail.indexers else loss.head.unsupported_reason(module) or patch
        if int8_activations and precision.is_eligible(module):
            patch = replace(patch, int8_activations=True)
        if excluded is None:
            return patch
        return replace(patch, mxfp8=in_mxfp8, high_precision=excluded.get(name))

    steps = [Step(name, module, kind, outcome(name, module, kind)) for name, module, kind in find(model)]
    if losses.indexers is not None:
        _check_trainable(model, steps)
    return steps


def _check_trainable(model: nn.Module, steps: list[Step]) -> None:
    """An indexer that silently did not learn would waste a whole run."""
    if not any(step.kind is LOSS and has_indexers(step.module) for step in steps):
        raise ValueError(
            f"train_indexer needs a model with indexers and a loss, and this {type(model).__name__} is none: "
            "patch the model that takes the labels"
        )
    for name, _, kind, outcome in steps:
        if (kind is LOSS or kind.option == "attention") and isinstance(outcome, str):
            raise ValueError(
                f"train_indexer needs {name or 'the model'} patched, but it would stay stock: {outcome}"
            )


def is_listed(step: Step) -> bool:
    """The loss, and the factors of an adapter, are in a report only once they have been looked at."""
    if step.kind is LOSS and isinstance(step.outcome, Patch):
        return any(step.outcome.detail)
    return step.outcome is not None or not (step.kind is LOSS or ".lora_" in step.name)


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
    """The steps may have been planned on the model's `gathered` clone."""
    with own_classes(model):
        before, modules = current(model), dict(model.named_modules())
        try:
            for step in steps:
                _set(step._replace(module=modules[step.name]))
        except BaseException:
            for step in before:
                _set(step)
            raise
    adapters.refresh(model)


def remove(model: nn.Module) -> None:
    apply(model, [step._replace(outcome=None) for step in current(gathered(model))])


def refresh(model: nn.Module) -> None:
    """Installs the patches anew, after modules were quantized or dequantized."""

    def renewed(step: Step) -> Step:
        if not isinstance(step.outcome, Patch) or not precision.is_eligible(step.module):
            return step
        if quantization_of(step.module):
            return step._replace(outcome=replace(step.outcome, mxfp8=False, high_precision=None))
        try:
            step.kind.plan(step.module, step.outcome.backend, probed)
        except UnsupportedError as error:
            return step._replace(outcome=str(error))
        return step

    probed: Probed = {}
    apply(model, [renewed(step) for step in current(model)])
