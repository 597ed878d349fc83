"""`patch_report`: what runs where, and why."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from hmc_hf._on_devices import choice_on
from hmc_hf._table import format_table
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core.dispatch import BACKENDS, choose
from hmc_patches import compat, patcher
from hmc_patches.compat.accelerate import hook_setting
from hmc_patches.compat.torch import own_parameters
from hmc_patches.compat.transformers import PATCHING
from hmc_patches.core.sharded import gathered
from hmc_patches.core.state import Patch
from hmc_patches.core.weights import (
    QUANTIZATION,
    UNQUANTIZED,
    format_of,
    quantization_of,
    stacks_on_disk,
    stored,
)
from hmc_patches.decoding.report import outlooks
from hmc_patches.modules import experts
from hmc_patches.quantized.stacks import is_columnwise

TRAINING, DECODING = "mxfp8 training", "decoding"


@dataclass(frozen=True)
class Row:
    """One module.

    Attributes:
        module: Its name in the model.
        kind: "gate", "experts", "hyper_connection", "attention", "linear_attention", "loss",
            "dense_attention", "shared_expert", "norm" or "linear".
        backend: The backend that a call would use now; None if it is not patched.
        reason: Why it is not patched, or why all or part of it is not on a fused backend; otherwise None.
            It also says why a module keeps high precision in an MXFP8 model.
        precision: "mxfp8 training", or the format of its packed weights: "mxfp8", "fp8", "int8", "int4",
            "nvfp4" or "mxfp4"; otherwise None.
        activations: "int8" if its input is rounded to 8 bits; otherwise None.
        on_disk: Whether `max_resident` has left its weights in the checkpoint's files.
    """

    module: str
    kind: str
    patched: bool
    backend: str | None
    reason: str | None
    precision: str | None = None
    activations: str | None = None
    on_disk: bool = False


@dataclass(frozen=True, repr=False)
class PatchReport:
    """It prints as a table, with like layers on one line.

    Attributes:
        rows: One for each module.
        decoding: Of the kind "decoding". The first is the model's: it is `patched` if a step of `generate` is
            one launch. The others are the layers that run module by module between launches.
    """

    rows: tuple[Row, ...]
    decoding: tuple[Row, ...] = ()

    def __repr__(self) -> str:
        if not self.rows:
            return "No module of this model is of a kind that hmc_hf patches."
        patched = sum(row.patched for row in self.rows)
        return f"{summarise(self.rows + self.decoding)}\n{patched} of {len(self.rows)} modules patched"


def pattern_of(name: str) -> str:
    """What like layers have in common."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _runs_on(row: Row) -> str:
    if row.kind == DECODING:
        return f"{row.backend}, one launch" if row.patched else "module by module"
    return row.backend or "stock"


def summarise(rows: Iterable[Row]) -> str:
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in rows:
        activations = row.activations and f"{row.activations} activations"
        runs_on = ", ".join(
            filter(None, (_runs_on(row), row.precision, activations, "from disk" * row.on_disk))
        )
        alike[pattern_of(row.module), row.kind, runs_on, row.reason or ""].append(row.module)
    lines = [
        (pattern if len(names) > 1 else names[0] or "(the model)", len(names), *rest)
        for (pattern, *rest), names in alike.items()
    ]
    return format_table(("module", "count", "kind", "runs on", "reason"), lines)


def placement(module: nn.Module) -> tuple[str, torch.dtype]:
    """Where the module computes. Weights on the meta device are offloaded, or not loaded yet."""
    weight = next(module.parameters(), torch.empty(0))
    device = weight.device
    if weight.is_meta:
        device = torch.device(hook_setting(module, "execution_device") or "cpu")
    owner = next(
        (child for child in module.modules() if any(weight is own for own in own_parameters(child).values())),
        module,
    )
    if quantization_of(owner):
        return device.type, vars(owner)["compute_dtype"]
    return device.type, weight.dtype if weight.is_floating_point() else torch.float32


def backend_for(step: patcher.Step) -> tuple[str, str | None]:
    """The backend that a patched module would use now, and why it is no fused one."""
    _, module, kind, patch = step
    assert isinstance(patch, Patch)
    try:
        choice = choose(
            patch.backend, *placement(module), None if patch.mxfp8 or quantization_of(module) else kind.matmul
        )
    except ValueError as error:
        return patch.backend, str(error)
    backend = BACKENDS[choice.name]
    return choice_on(backend, step) if isinstance(backend, DeviceBackend) else choice


def _takes_int8(module: nn.Module) -> bool:
    weights = (stored(module, name) for name in vars(module)[QUANTIZATION].blocks)
    return any((weight.mT if is_columnwise(module) else weight).takes_int8 for weight in weights)


def to_row(step: patcher.Step) -> Row:
    name, module, kind, outcome = step
    format, high_precision = format_of(module), vars(module).get(UNQUANTIZED)
    reason: str | None
    if not isinstance(outcome, Patch):
        backend, reason = None, outcome or "patch_model has not been called on it"
    elif unsupported_reason := kind.unsupported_reason(module):
        backend, reason = None, unsupported_reason
    else:
        backend, slower = backend_for(step)
        reason = "; ".join(filter(None, (slower, kind.remark(module, outcome)))) or None
        high_precision = high_precision or outcome.high_precision
    if high_precision and not format and high_precision != reason:
        reason = "; ".join(filter(None, (reason, f"in high precision: {high_precision}")))
    training = backend is not None and isinstance(outcome, Patch) and outcome.mxfp8
    activations = None
    if backend is not None and format and isinstance(outcome, Patch) and outcome.int8_activations:
        if _takes_int8(module):
            activations = "int8"
        else:
            reason = "; ".join(
                filter(None, (reason, f"its activations stay floats: {format} has no integer product"))
            )
    precision, on_disk = TRAINING if training else format, bool(stacks_on_disk(module))
    return Row(name, kind.name, backend is not None, backend, reason, precision, activations, on_disk)


def _decoding_rows(model: nn.Module) -> Iterator[Row]:
    for name, reason, called in outlooks(model):
        yield Row(name, DECODING, reason is None, None if reason else "cpu", reason)
        yield from (Row(unit, DECODING, False, None, why) for unit, why in called.items())


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}: load it with transformers first"
        )
    compat.require("patching", PATCHING)


def patch_report(model: nn.Module) -> PatchReport:
    """What each gate, expert block and dense layer runs on now, and the reason for any fallback."""
    check_model(model)
    steps = filter(patcher.is_listed, patcher.current(gathered(model)))
    rows = tuple(to_row(step._replace(outcome=experts.select(step.module) or step.outcome)) for step in steps)
    return PatchReport(rows, tuple(_decoding_rows(model)))
