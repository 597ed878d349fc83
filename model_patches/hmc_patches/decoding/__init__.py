"""The decoding megakernel's side of a model: a step, from the embedding to the head, in one launch.

No family is restated here. The first such step runs the model's own forward, and its operators are recorded
as a list of stages. Only what reads or writes the cache is replaced, since its size changes at each step.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.state import Forward, Patch, patch_of
from hmc_patches.decoding.decoder import decoder_of
from hmc_patches.decoding.guard import DECODER
from hmc_patches.modules import loss


def build(stock: ModuleClass, patch: Patch[loss.Losses]) -> Forward:
    by_module = loss.build(stock, patch) if any(patch.detail) else stock.forward
    names = parameters_of(stock.forward)

    @functools.wraps(by_module)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            # A wrapper may hold this function from before the model was patched again.
            current = patch_of(self)
            if current is not None and current.decoding and len(args) < len(names):
                output = decoder_of(self).run(self, current.backend, by_name(names, args, kwargs))
                if output is not None:
                    return output
        return by_module(self, *args, **kwargs)

    # `generate` asks for it at every token.
    forward.__signature__ = inspect.signature(by_module)  # type: ignore[attr-defined]
    return forward


def forget(model: nn.Module) -> None:
    vars(model).pop(DECODER, None)
