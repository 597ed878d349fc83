"""How a model's next decoding step would run."""

from typing import NamedTuple

import torch
from torch import nn

from hmc_kernels._interface import choose
from hmc_patches.core.state import SKIPPED, global_unsupported_reason, patch_of
from hmc_patches.decoding.guard import DECODER
from hmc_patches.decoding.units import is_causal_lm, is_container, model_reason, unit_reason, walk


class Outlook(NamedTuple):
    """What only running shows is that of the last step.

    Attributes:
        name: That of the model.
        reason: Why its whole step runs module by module.
        called: Why each of these units does, between launches.
    """

    name: str
    reason: str | None
    called: dict[str, str]


def _reason(model: nn.Module) -> str | None:
    patch, decoder = patch_of(model), vars(model).get(DECODER)
    if patch is None or not patch.decoding:
        return vars(model).get(SKIPPED) or "it was not patched with decoding=True"
    if patch.backend not in ("auto", "cpu"):
        return f"backend={patch.backend!r}"
    slower = choose(patch.backend, "cpu", torch.float32, "few").reason
    own = model_reason(model, once_loaded=True)
    return global_unsupported_reason() or own or slower or (decoder and decoder.reason)


def outlooks(root: nn.Module) -> list[Outlook]:
    """For each model inside it that generates and has been patched."""
    found = []
    for name, model in root.named_modules():
        if is_causal_lm(model) and any(map(patch_of, model.modules())):
            reason, seen, called = _reason(model), getattr(vars(model).get(DECODER), "called", {}), {}
            for unit in () if reason else walk(model):
                if is_container(unit.module):
                    continue
                if why := unit_reason(unit.module, once_loaded=True) or seen.get(unit.name):
                    called[f"{name}.{unit.name}".lstrip(".")] = why
            found.append(Outlook(name, reason, called))
    return found
