"""Experts, through transformers' `ExpertsInterface`.

The interface reads its choice from the module's config on every call. So, unlike a new class, it also reaches
a module whose forward accelerate or expert parallelism has already wrapped.
"""

import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from hmc_patches import compat
from hmc_patches.compat.accelerate import OLD_FORWARD, execute_on_cpu
from hmc_patches.compat.transformers import APPLY_GATE, EXPERTS_IMPLEMENTATION, selecting
from hmc_patches.core import probe
from hmc_patches.core.state import (
    PATCH,
    Patch,
    Probed,
    UnsupportedError,
    check_quantized,
    patch_of,
    require_readable,
)
from hmc_patches.core.swap import has_forward_override
from hmc_patches.core.weights import quantization_of
from hmc_patches.families import presets
from hmc_patches.families.moe import EXPERTS
from hmc_patches.families.specs import Stock
from hmc_patches.modules import expert_calls
from hmc_patches.modules.expert_calls import (
    IMPLEMENTATION,
    SELECTED,
    activation_of,
    names_of,
    operands_of,
    run,
)

_LAYOUT_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
_EXPERTS, _HIDDEN, _WIDTH = 3, 16, 12  # of the probe
_PROBE_SIZES = {"num_experts": _EXPERTS, "hidden_dim": _HIDDEN, "hidden_size": _HIDDEN}
_PROBE_SIZES |= {"intermediate_dim": _WIDTH, "intermediate_size": _WIDTH}


def _uses_interface(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in (*_LAYOUT_FLAGS, "config"))


def recognises(module: nn.Module) -> bool:
    name = type(module).__name__
    return name in EXPERTS or _uses_interface(module) or (name.endswith("Experts") and "Shared" not in name)


def unsupported_reason(module: nn.Module) -> str | None:
    """Why the kernel cannot serve this module as it is now. That can change after patching."""
    if is_replaced(module):
        return "another library has replaced its forward"
    patch = patch_of(module) or Patch("auto", type(module).__name__)  # it may only be planned yet
    tensors = [] if quantization_of(module) else [getattr(module, name) for name in names_of(module)]
    return expert_calls.unsupported_reason(module, patch, tensors)


def _probe(module: Any, name: str) -> None:
    projected = 2 * _WIDTH if module.has_gate else _WIDTH
    each = [(projected, _HIDDEN), (_HIDDEN, _WIDTH), (projected,), (_HIDDEN,)]
    shapes = dict(zip(names_of(module), each, strict=False))

    def draw(name: str, _: Tensor) -> Tensor:
        return probe.random(_EXPERTS, *shapes[name][:: -1 if module.is_transposed else 1], scale=0.25)

    small = probe.randomized(module, draw)
    vars(small).update({size: value for size, value in _PROBE_SIZES.items() if size in vars(small)})
    # Tokens of every size, so that any limit or cap is reached.
    x = probe.random(32, _HIDDEN, scale=torch.logspace(-1, 2.5, 32, dtype=torch.float32)[:, None])
    inputs = (x, torch.rand(32, _EXPERTS).topk(2).indices, probe.random(32, 2))

    def stock() -> list[Tensor]:
        small.config = selecting(module.config, EXPERTS_IMPLEMENTATION, "eager")
        return [small.forward(*inputs)]

    probe.compare(
        small, stock, lambda: [run(small, Patch("reference", name), operands_of(small), *inputs)], inputs
    )
    # A class may dispatch through an interface of its own, as quantized experts do, and never reach ours.
    small.config = selecting(module.config, EXPERTS_IMPLEMENTATION, IMPLEMENTATION)
    setattr(small, PATCH, Patch("reference", name))
    small.forward(*inputs)


def plan(module: Any, backend: str, probed: Probed) -> Patch[str]:
    name, previous = type(module).__name__, patch_of(module)
    if quantization := quantization_of(module):
        config = previous.stock_config if previous else vars(module).get("config")
        return check_quantized(quantization, backend, detail=name, stock_config=config)
    row = EXPERTS.get(name, presets.PLAIN)
    if isinstance(row, Stock):
        raise UnsupportedError(row.reason)
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    require_readable(tensors.items())
    if not _uses_interface(module):
        raise UnsupportedError(f"{name} does not use the experts interface of {probe.version()}")
    if not hasattr(module, APPLY_GATE):
        raise UnsupportedError(f"it {compat.lacking('transformers', APPLY_GATE)}")
    unknown = f"unknown layout with {probe.version()}"
    if set(tensors) != set(names_of(module)):
        raise UnsupportedError(f"{unknown}: it holds {sorted(tensors)}, not {sorted(names_of(module))}")
    if any(tensors[stack].ndim != 3 for stack in names_of(module)[:2]):
        raise UnsupportedError(f"{unknown}: its weights are not stacks of matrices")
    if is_replaced(module):
        raise UnsupportedError("another library has replaced its forward")
    with probe.probing():
        key = (type(module), activation_of(module, name), *(getattr(module, flag) for flag in _LAYOUT_FLAGS))
    probe.once(probed, key, _probe, module, name)
    return Patch(backend, name, previous.stock_config if previous else module.config)


def select(module: nn.Module, probed: Probed | None = None) -> Patch[str] | str | None:
    """For `experts_implementation="hmc_hf"`. It changes no config, so another can be set afterwards.

    None for a module that is patched, or that does not ask for it.
    """
    asks = getattr(vars(module).get("config"), EXPERTS_IMPLEMENTATION, None) == IMPLEMENTATION
    if patch_of(module) or not (asks and _uses_interface(module)):
        return None
    if SELECTED not in vars(module):
        with ThreadPoolExecutor(1) as thread:  # out of reach of the hooks and modes of a step in progress
            try:
                vars(module)[SELECTED] = thread.submit(
                    plan, module, "auto", {} if probed is None else probed
                ).result()
            except UnsupportedError as error:
                vars(module)[SELECTED] = str(error)
    return vars(module)[SELECTED]


def is_replaced(module: nn.Module) -> bool:
    """A wrapper, such as expert parallelism's, still calls the interface; a foreign method does not."""
    return has_forward_override(module) and inspect.ismethod(vars(module).get(OLD_FORWARD, module.forward))


def install(module: Any, patch: Patch[str]) -> None:
    module.config = selecting(patch.stock_config, EXPERTS_IMPLEMENTATION, IMPLEMENTATION)
    execute_on_cpu(module, patch.backend in ("auto", "cpu"))


def remove(module: Any, patch: Patch[str]) -> None:
    module.config = patch.stock_config
    execute_on_cpu(module, False)
