"""Calls the expert kernel for a module: plain or quantized, with its adapters, whole or in stages."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hmc_kernels import Activation, _multicore
from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._low_rank import LowRank
from hmc_kernels._multicore.library import library_for
from hmc_kernels._ops.moe_ffn import run_experts
from hmc_kernels._packed import Packed
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import APPLY_GATE, EXPERTS_IMPLEMENTATION, implementation_of
from hmc_patches.core.children import kernel_unsupported_reason
from hmc_patches.core.state import (
    Patch,
    global_unsupported_reason,
    make,
    needs_stock,
    patch_of,
    warn,
    warn_stock,
)
from hmc_patches.core.swap import has_forward_override
from hmc_patches.core.weights import quantization_of, unquantized_class, values_of, weight_of, with_weights
from hmc_patches.families import presets
from hmc_patches.families.moe import EXPERTS
from hmc_patches.families.specs import resolve
from hmc_patches.modules.updates import pending

IMPLEMENTATION = "hmc_hf"


def names_of(module: Any) -> tuple[str, ...]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return (first, "down_proj", f"{first}_bias", "down_proj_bias")[: 4 if module.has_bias else 2]


def activation_of(module: Any, name: str) -> Activation:
    row: Any = EXPERTS.get(name, presets.PLAIN)
    return make(Activation, interleaved=not module.is_concatenated, **resolve(row.activation, module))


@repeatable
def _multiply(x: Tensor, indices: Tensor, weights: Tensor, *args: Any) -> Tensor:
    """Like stock, it computes in the weights' dtype and answers in the input's."""
    *parts, gate_up_bias, down_bias, dtype, activation, mxfp8, backend = args
    stacks, updates = [], []
    for weight, scales, block, transposed, *factors in (parts[:7], parts[7:]):
        stacks.append(
            (weight.mT if transposed else weight)
            if scales is None
            else Packed(weight, scales, block, transposed)
        )
        updates.append(None if factors[0] is None else LowRank(*factors))
    same = x.dtype == dtype
    y = run_experts(
        x if same else x.to(dtype),
        indices,
        weights,
        stacks[0],
        stacks[1],
        gate_up_bias,
        down_bias,
        activation,
        mxfp8,
        backend,
        (updates[0], updates[1]),
    )
    return y if same else y.to(x.dtype)


def _launch(
    module: Any,
    patch: Patch,
    tensors: Sequence[Any],
    updates: Sequence[Any],
    dtype: torch.dtype,
    *inputs: Tensor,
) -> Tensor:
    parts: list[Any] = []
    for stack, update in zip(tensors[:2], updates, strict=True):
        if isinstance(stack, Packed):
            parts += (stack.codes, stack.scales, stack.block, stack.transposed != module.is_transposed)
        else:
            parts += (stack, None, None, module.is_transposed)
        parts += (None, None, None) if update is None else (update.inward, update.outward, update.scale)
    biases = tensors[2:] or (None, None)
    return _multiply(
        *inputs, *parts, *biases, dtype, activation_of(module, patch.detail), patch.mxfp8, patch.backend
    )


def _updates(module: Any) -> Sequence[LowRank | None]:
    found = pending(module)
    return [found.get(name) for name in names_of(module)[:2]] if found else (None, None)


def _probed_class(module: Any, patch: Patch) -> Any:
    """The family's class, under any subclasses that the module has been given since."""
    return [cls for cls in type(module).__mro__ if cls.__name__ == patch.detail][-1]


def _has_other_gate(module: Any, patch: Patch) -> bool:
    probed = unquantized_class(module)
    if probed.__bases__[0] is not nn.Module:
        probed = _probed_class(module, patch)
    return APPLY_GATE in vars(module) or getattr(type(module), APPLY_GATE) is not getattr(probed, APPLY_GATE)


def unsupported_reason(module: Any, patch: Patch, tensors: Sequence[Tensor]) -> str | None:
    """Why the kernel cannot do this module's work. Quantized experts have no `tensors` to check."""
    if _has_other_gate(module, patch):
        return "its _apply_gate has been replaced"
    if vars(module).get("act_fn", functional.silu) is not functional.silu:
        return "its act_fn is a function that the fused kernel does not compute"
    if (function := own_children(module).get("act_fn")) is not None:
        name = type(function).__name__
        if name in presets.FUNCTIONS and (presets.FUNCTIONS[name] == "relu2") == module.has_gate:
            return f"the fused kernel computes no {name} {'with' if module.has_gate else 'without'} a gate"
    return kernel_unsupported_reason(module, names_of(module)[: len(tensors)], tensors)


def _declines(module: Any, patch: Patch, tensors: Sequence[Tensor]) -> bool:
    if reason := unsupported_reason(module, patch, tensors):
        warn_stock(module, reason)
    return reason is not None or needs_stock()


def _run_stock(module: Any, patch: Patch, tensors: Sequence[Tensor], *inputs: Tensor) -> Tensor:
    eager = inspect.unwrap(_probed_class(module, patch).forward)
    config = patch.stock_config or module.config
    stock = ALL_EXPERTS_FUNCTIONS.get_interface(getattr(config, EXPERTS_IMPLEMENTATION), eager)
    if quantization_of(module) or any(_updates(module)):
        module = with_weights(module, with_updates(module, dict(zip(names_of(module), tensors, strict=True))))
    return stock(module, *inputs)


def _on_multicore(
    module: Any, patch: Patch, tensors: list[Tensor], inputs: Sequence[Tensor], group: Any = None
) -> Tensor | None:
    x, indices, weights = inputs
    if library_for(patch.backend, x) is None:
        return None
    stacks = [stack.mT if module.is_transposed else stack for stack in tensors[:2]]
    plain = len(tensors) == 2 and not patch.mxfp8 and not any(_updates(module))
    settings = (activation_of(module, patch.detail), patch.backend, group)
    y = _multicore.experts(x.to(stacks[0].dtype), indices, weights, stacks, plain, *settings)
    return None if y is None else y.to(x.dtype)


def across_ranks(module: Any, group: Any, *inputs: Tensor) -> Tensor | None:
    """The whole expert-parallel layer in one kernel, where there is one."""
    patch = patch_of(module)
    if patch is None or quantization_of(module) or library_for(patch.backend, inputs[0]) is None:
        return None
    return _on_multicore(module, patch, [getattr(module, name) for name in names_of(module)], inputs, group)


def run(module: Any, patch: Patch, tensors: list[Tensor], *inputs: Tensor) -> Tensor:
    if (y := _on_multicore(module, patch, tensors, inputs)) is not None:
        return y
    return _launch(module, patch, tensors, _updates(module), tensors[0].dtype, *inputs)


def _quantized_operands(module: Any) -> tuple[Patch, list[Any]]:
    patch = patch_of(module) or Patch("auto", unquantized_class(module).__name__)
    return patch, [weight_of(module, name, module.compute_dtype) for name in names_of(module)]


def run_quantized(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward of quantized experts."""
    inputs = (hidden_states, top_k_index, top_k_weights)
    patch, tensors = _quantized_operands(self)
    if _declines(self, patch, ()):
        values = [values_of(self, name, self.compute_dtype) for name in names_of(self)]
        return _run_stock(self, patch, values, *inputs)
    return _launch(self, patch, tensors, _updates(self), self.compute_dtype, *inputs)


def with_updates(module: Any, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
    """These stacks with their adapters added, for transformers' own code."""
    updated = dict(stacks)
    for name, update in pending(module).items():
        if update is None:
            continue
        stack = stacks[name] if name in stacks else getattr(module, name)
        transposed = getattr(module, "is_transposed", False)
        updated[name] = update.added_to(stack.mT).mT if transposed else update.added_to(stack)
    return updated


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    patch = patch_of(self)
    if patch is None:
        raise RuntimeError(
            f"select the {IMPLEMENTATION!r} experts implementation with hmc_hf.patch_model(model)"
        )
    # Read once: a parametrization builds them on each read.
    tensors = [getattr(self, name) for name in names_of(self)]
    run_on = _run_stock if _declines(self, patch, tensors) else run
    return run_on(self, patch, tensors, hidden_states, top_k_index, top_k_weights)


def reaches_kernel(module: Any) -> bool:
    """Whether a call of the module is sure to come to us."""
    if has_forward_override(module) and implementation_of(module) is None:
        return False
    config = vars(module).get("config")
    return (
        quantization_of(module) is not None or getattr(config, EXPERTS_IMPLEMENTATION, None) == IMPLEMENTATION
    )


def _split(whole: Any, sizes: list[int]) -> Sequence[Any]:
    """By expert. A gradient for the whole then costs one copy, where slices would cost one each."""
    if isinstance(whole, Packed):
        parts = zip(whole.codes.split(sizes), whole.scales.split(sizes), strict=True)
        return [Packed(codes, scales, whole.block, whole.transposed) for codes, scales in parts]
    if isinstance(whole, LowRank):
        parts = zip(whole.inward.split(sizes), whole.outward.permute(2, 1, 0).split(sizes, 2), strict=True)
        return [LowRank(inward, outward.permute(2, 1, 0), whole.scale) for inward, outward in parts]
    return [None] * len(sizes) if whole is None else whole.split(sizes)


def in_stages(module: Any, sizes: list[int]) -> list[Callable[..., Tensor]] | str:
    """A forward for each run of this many experts, or why there is none."""
    quantization, patch = quantization_of(module), patch_of(module)
    if quantization is not None:
        if quantization.unsupported_reason:
            return quantization.unsupported_reason
        (patch, tensors), dtype = _quantized_operands(module), module.compute_dtype
    elif patch is None:
        return "they are not patched"
    else:
        tensors = [getattr(module, name) for name in names_of(module)]
        dtype = tensors[0].dtype
    if reason := unsupported_reason(module, patch, () if quantization else tensors):
        return reason
    # It may hold on one rank only, and all must make the same transfers.
    if reason := global_unsupported_reason():
        warn(f"{reason}, but under expert parallelism it does not reach inside {type(module).__name__}")
    stages = zip(*(_split(whole, sizes) for whole in (*tensors, *_updates(module))), strict=True)
    return [functools.partial(_launch, module, patch, stage[:-2], stage[-2:], dtype) for stage in stages]
