"""Calls the expert kernel for a module: plain or quantized, with its adapters, whole or in stages."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hmc_kernels import Activation
from hmc_kernels._interface import (
    LoRAWeights,
    MoeFfn,
    QuantizedWeight,
    apply_and_bind,
    compute_dtype,
    dequantize,
    launch_bound,
    library_for,
    multicore,
    not_compiled,
)
from hmc_patches.compat.torch import own_children, own_parameters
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
from hmc_patches.core.weights import (
    quantization_of,
    stacks_on_disk,
    unquantized_class,
    weight_of,
    with_weights,
)
from hmc_patches.families import presets
from hmc_patches.families.moe import EXPERTS
from hmc_patches.families.specs import resolve
from hmc_patches.modules.pending_lora import pending

IMPLEMENTATION = "hmc_hf"
#: Of experts that are not patched, but whose config names that implementation: a `Patch`, or why not.
SELECTED = "_hmc_selected"


def names_of(module: Any) -> tuple[str, ...]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return (first, "down_proj", f"{first}_bias", "down_proj_bias")[: 4 if module.has_bias else 2]


def activation_of(module: Any, name: str) -> Activation:
    row: Any = EXPERTS.get(name, presets.PLAIN)
    return make(Activation, interleaved=not module.is_concatenated, **resolve(row.activation, module))


class Operands(NamedTuple):
    """The module's own. `tensors` are those of `names_of`, and `dtype` is the one that it computes in."""

    tensors: Sequence[Any]
    adapters: Sequence[LoRAWeights | None]
    dtype: torch.dtype

    @property
    def is_cpu(self) -> bool:
        first = self.tensors[0]
        return (first if isinstance(first, Tensor) else first.qdata).is_cpu

    def cpu(self) -> "Operands":
        """Moving a model takes biases and adapters along, and leaves stacks on disk."""
        adapters = [a and LoRAWeights(a.lora_a.cpu(), a.lora_b.cpu(), a.scale) for a in self.adapters]
        return Operands([*self.tensors[:2], *(bias.cpu() for bias in self.tensors[2:])], adapters, self.dtype)


def operands_of(module: Any) -> Operands:
    """Read once for each call: a parametrization builds its tensor on each read."""
    names, found = names_of(module), pending(module)
    adapters = [found.get(name) for name in names[:2]] if found else (None, None)
    if quantization_of(module):
        dtype = module.compute_dtype
        return Operands([weight_of(module, name, dtype) for name in names], adapters, dtype)
    tensors = [getattr(module, name) for name in names]
    return Operands(tensors, adapters, tensors[0].dtype)


def _call(module: Any, patch: Patch, own: Operands, x: Tensor, indices: Tensor, weights: Tensor) -> MoeFfn:
    """Like stock, it computes in the weights' dtype."""
    (gate_up, down, *biases), (gate_up_adapter, down_adapter), x = own.tensors, own.adapters, x.to(own.dtype)
    gate_up_bias, down_bias = biases or (None, None)
    return MoeFfn(
        x=x.to(compute_dtype(x, gate_up)),
        indices=indices,
        weights=weights,
        gate_up=gate_up.mT if module.is_transposed else gate_up,
        down=down.mT if module.is_transposed else down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        gate_up_adapter=gate_up_adapter,
        down_adapter=down_adapter,
        activation=activation_of(module, patch.detail),
        mxfp8=patch.mxfp8,
        int8_activations=patch.int8_activations and not patch.mxfp8,
    )


def run(module: Any, patch: Patch, own: Operands, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    return _call(module, patch, own, x, indices, weights).apply(patch.backend).y.to(x.dtype)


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


def _run_stock(module: Any, patch: Patch, own: Operands, *inputs: Tensor) -> Tensor:
    eager = inspect.unwrap(_probed_class(module, patch).forward)
    chosen = getattr(patch.stock_config or module.config, EXPERTS_IMPLEMENTATION)
    stock = eager if chosen == IMPLEMENTATION else ALL_EXPERTS_FUNCTIONS.get_interface(chosen, eager)
    if quantization_of(module) or any(own.adapters):
        values = (t if isinstance(t, Tensor) else dequantize(t, own.dtype) for t in own.tensors)
        module = with_weights(module, with_adapters(module, dict(zip(names_of(module), values, strict=True))))
    return stock(module, *inputs)


def across_ranks(module: Any, group: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor | None:
    """The whole expert-parallel layer in one kernel, where there is one."""
    patch = patch_of(module)
    if patch is None or quantization_of(module) or library_for(patch.backend, x) is None:
        return None
    y = multicore.experts(
        _call(module, patch, operands_of(module), x, indices, weights), patch.backend, group
    )
    return None if y is None else y.to(x.dtype)


def _patch_of(module: Any) -> Patch | None:
    """Quantized experts run on the kernel whether or not they are patched."""
    patch = patch_of(module)
    return (
        Patch("auto", unquantized_class(module).__name__) if not patch and quantization_of(module) else patch
    )


def with_adapters(module: Any, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
    """These stacks with their adapters added, for transformers' own code."""
    adapted = dict(stacks)
    for name, lora in pending(module).items():
        if lora is None:
            continue
        stack = stacks[name] if name in stacks else getattr(module, name)
        transposed = getattr(module, "is_transposed", False)
        adapted[name] = lora.added_to(stack.mT).mT if transposed else lora.added_to(stack)
    return adapted


@not_compiled
def _select(module: Any) -> Patch | str | None:
    from hmc_patches.modules.experts import select  # whose probe calls `forward`

    return select(module)


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    inputs = hidden_states, top_k_index, top_k_weights
    patch: Any = _patch_of(self) or vars(self).get(SELECTED) or _select(self)
    if isinstance(patch, str):
        warn_stock(self, patch)
        return inspect.unwrap(type(self).forward)(self, *inputs)
    if torch.compiler.is_compiling() and stacks_on_disk(self):
        return _uncompiled_forward(self, *inputs)
    own, device = operands_of(self), hidden_states.device
    if not hidden_states.is_cpu and own.is_cpu:  # they run there, whatever device the rest is on
        own, inputs = own.cpu(), (hidden_states.cpu(), top_k_index.cpu(), top_k_weights.cpu())
    quantization = quantization_of(self)
    if reason := unsupported_reason(self, patch, () if quantization else own.tensors):
        warn_stock(self, reason)
    if reason or needs_stock():
        return _run_stock(self, patch, own, *inputs).to(device)
    operands = [*inputs, *(own_parameters(self).values() if quantization else own.tensors)]
    settings = (
        patch.backend,
        patch.mxfp8,
        patch.int8_activations,
        activation_of(self, patch.detail),
        quantization,
        own.dtype,
    )
    for adapter in own.adapters:
        operands += (None, None) if adapter is None else (adapter.lora_a, adapter.lora_b)
    guard = (*settings, self.is_transposed, *[adapter and adapter.scale for adapter in own.adapters])
    if out := launch_bound(MoeFfn, self, guard, *operands):
        return out.y.to(device)
    call = _call(self, patch, own, *inputs)
    if quantization or (y := multicore.experts(call, patch.backend)) is None:
        y = apply_and_bind(call, patch.backend, self, guard, *operands).y
    return y.to(device, hidden_states.dtype)


_uncompiled_forward = not_compiled(forward)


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
    if isinstance(whole, QuantizedWeight):
        return whole.split(sizes)
    if isinstance(whole, LoRAWeights):
        parts = zip(whole.lora_a.split(sizes), whole.lora_b.permute(2, 1, 0).split(sizes, 2), strict=True)
        return [LoRAWeights(lora_a, lora_b.permute(2, 1, 0), whole.scale) for lora_a, lora_b in parts]
    return [None] * len(sizes) if whole is None else whole.split(sizes)


def in_stages(module: Any, sizes: list[int]) -> list[Callable[..., Tensor]] | str:
    """A forward for each run of this many experts, or why there is none."""
    quantization, patch = quantization_of(module), _patch_of(module)
    if quantization and quantization.unsupported_reason:
        return quantization.unsupported_reason
    if patch is None:
        return "they are not patched"
    own = operands_of(module)
    if reason := unsupported_reason(module, patch, () if quantization else own.tensors):
        return reason
    # It may hold on one rank only, and all must make the same transfers.
    if reason := global_unsupported_reason():
        warn(f"{reason}, but under expert parallelism it does not reach inside {type(module).__name__}")
    tensors, adapters = (
        zip(*(_split(whole, sizes) for whole in part), strict=True) for part in (own.tensors, own.adapters)
    )
    return [
        functools.partial(run, module, patch, Operands(*stage, own.dtype))
        for stage in zip(tensors, adapters, strict=True)
    ]
