"""Experts, through transformers' `ExpertsInterface`.

The interface reads its choice from the module's config on every call. So, unlike a new class, it also reaches
a module whose forward accelerate or expert parallelism has already wrapped.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from hmc_kernels import Activation
from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._low_rank import LowRank
from hmc_kernels._ops.moe_ffn import run_experts
from hmc_kernels._packed import Packed
from hmc_patches import formulas, probe
from hmc_patches.families import EXPERTS
from hmc_patches.packed.weights import packing_of, twin, unpacked_class, weight_of
from hmc_patches.rows import Stock, resolve
from hmc_patches.state import (
    PATCH,
    UPDATES,
    Patch,
    UnsupportedError,
    make,
    packed_patch,
    patch_of,
    unreadable,
    warn_stock,
)
from hmc_patches.swap import is_foreign, kernel_obstacle

IMPLEMENTATION = "hmc_hf"
_LAYOUT_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
_PROBE_SIZES = {
    "num_experts": 3,
    "hidden_dim": 16,
    "hidden_size": 16,
    "intermediate_dim": 12,
    "intermediate_size": 12,
}


def register() -> None:
    ExpertsInterface.register(IMPLEMENTATION, _forward)


def _uses_interface(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in (*_LAYOUT_FLAGS, "config"))


def recognises(module: nn.Module) -> bool:
    name = type(module).__name__
    return name in EXPERTS or _uses_interface(module) or (name.endswith("Experts") and "Shared" not in name)


def _names(module: Any) -> tuple[str, ...]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return (first, "down_proj", f"{first}_bias", "down_proj_bias")[: 4 if module.has_bias else 2]


def _activation(module: Any, name: str) -> Activation:
    row: Any = EXPERTS.get(name, formulas.PLAIN)
    return make(Activation, interleaved=not module.is_concatenated, **resolve(row.activation, module))


def obstacle(module: nn.Module) -> str | None:
    """Why the kernel cannot serve this module as it is now. That can change after patching."""
    if is_replaced(module):
        return "another library has replaced its forward"
    if packing_of(module):
        return None
    names = _names(module)
    return kernel_obstacle(module, names, [getattr(module, name) for name in names])


@repeatable
def _multiply(x: Tensor, indices: Tensor, weights: Tensor, *args: Any) -> Tensor:
    """Like stock, it computes in the weights' dtype and answers in the input's."""
    *parts, gate_up_bias, down_bias, dtype, activation, mxfp8, backend = args
    stacks, updates = [], []
    for weight, scales, block, turned, *factors in (parts[:7], parts[7:]):
        stacks.append(
            (weight.mT if turned else weight) if scales is None else Packed(weight, scales, block, turned)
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
    for stack, update in zip(tensors, updates, strict=False):
        if isinstance(stack, Packed):
            parts += (stack.codes, stack.scales, stack.block, stack.transposed != module.is_transposed)
        else:
            parts += (stack, None, None, module.is_transposed)
        parts += (None, None, None) if update is None else (update.inward, update.outward, update.scale)
    biases = tensors[2:] or (None, None)
    return _multiply(
        *inputs, *parts, *biases, dtype, _activation(module, patch.detail), patch.mxfp8, patch.backend
    )


def _updates(module: Any) -> Sequence[LowRank | None]:
    pending = vars(module).get(UPDATES)
    return [pending.get(name) for name in _names(module)[:2]] if pending else (None, None)


def _run(module: Any, patch: Patch, tensors: list[Tensor], *inputs: Tensor) -> Tensor:
    return _launch(module, patch, tensors, _updates(module), tensors[0].dtype, *inputs)


def _packed_operands(module: Any) -> tuple[Patch, list[Any]]:
    patch = patch_of(module) or Patch("auto", unpacked_class(module).__name__)
    return patch, [weight_of(module, name, module.compute_dtype) for name in _names(module)]


def run_packed(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward of packed experts."""
    inputs = (hidden_states, top_k_index, top_k_weights)
    return _launch(self, *_packed_operands(self), _updates(self), self.compute_dtype, *inputs)


def with_updates(module: Any, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
    """These stacks with their adapters added, for transformers' own code."""
    updated = dict(stacks)
    for name, update in (vars(module).get(UPDATES) or {}).items():
        stack = stacks[name] if name in stacks else getattr(module, name)
        turned = getattr(module, "is_transposed", False)
        updated[name] = update.added_to(stack.mT).mT if turned else update.added_to(stack)
    return updated


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    patch = patch_of(self)
    if patch is None:
        raise RuntimeError(
            f"select the {IMPLEMENTATION!r} experts implementation with hmc_hf.patch_model(model)"
        )
    tensors = [
        getattr(self, name) for name in _names(self)
    ]  # once: a parametrization builds them on each read
    if reason := kernel_obstacle(self, _names(self), tensors):
        warn_stock(self, reason)
        eager = inspect.unwrap(type(self).forward)
        stock = ALL_EXPERTS_FUNCTIONS.get_interface(patch.stock_config._experts_implementation, eager)
        module = twin(self, updated) if (updated := with_updates(self, {})) else self
        return stock(module, hidden_states, top_k_index, top_k_weights)
    return _run(self, patch, tensors, hidden_states, top_k_index, top_k_weights)


def reaches_kernel(module: Any) -> bool:
    """Whether a call of the module comes to us."""
    if is_replaced(module):
        return False
    config = vars(module).get("config")
    return (
        packing_of(module) is not None or getattr(config, "_experts_implementation", None) == IMPLEMENTATION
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
    packing, patch = packing_of(module), patch_of(module)
    if packing is not None:
        if packing.obstacle:
            return packing.obstacle
        (patch, tensors), dtype = _packed_operands(module), module.compute_dtype
    elif patch is None:
        return "they are not patched"
    else:
        tensors = [getattr(module, name) for name in _names(module)]
        if reason := kernel_obstacle(module, _names(module), tensors):
            return reason
        dtype = tensors[0].dtype
    stages = zip(*(_split(whole, sizes) for whole in (*tensors, *_updates(module))), strict=True)
    return [functools.partial(_launch, module, patch, stage[:-2], stage[-2:], dtype) for stage in stages]


def _with_implementation(config: Any, implementation: str) -> Any:
    """A copy, because models may share a config."""
    config = copy.copy(config)
    config._experts_implementation_internal = (
        implementation  # the public setter would reach shared sub-configs
    )
    return config


def _probe(module: Any, name: str) -> None:
    experts, hidden, width = (
        _PROBE_SIZES[size] for size in ("num_experts", "hidden_dim", "intermediate_dim")
    )
    projected = 2 * width if module.has_gate else width
    shapes = dict(
        zip(_names(module), [(projected, hidden), (hidden, width), (projected,), (hidden,)], strict=False)
    )

    def draw(name: str, _: Tensor) -> Tensor:
        return probe.random(experts, *shapes[name][:: -1 if module.is_transposed else 1], scale=0.25)

    small = probe.stand_in(module, draw)
    vars(small).update({size: value for size, value in _PROBE_SIZES.items() if size in vars(small)})
    # Tokens of every size, so that any limit or cap is reached.
    x = probe.random(32, hidden, scale=torch.logspace(-1, 2.5, 32, dtype=torch.float32)[:, None])
    inputs = (x, torch.rand(32, experts).topk(2).indices, probe.random(32, 2))
    tensors = [getattr(small, tensor) for tensor in shapes]

    def stock() -> list[Tensor]:
        small.config = _with_implementation(module.config, "eager")
        return [small.forward(*inputs)]

    probe.compare(small, stock, lambda: [_run(small, Patch("reference", name), tensors, *inputs)], inputs)
    # A class may dispatch through an interface of its own, as quantized experts do, and never reach ours.
    small.config = _with_implementation(module.config, IMPLEMENTATION)
    setattr(small, PATCH, Patch("reference", name))
    small.forward(*inputs)


def plan(module: Any, backend: str, probed: dict[Any, Any]) -> Patch:
    name, previous = type(module).__name__, patch_of(module)
    if packing := packing_of(module):
        config = previous.stock_config if previous else vars(module).get("config")
        return packed_patch(packing, backend, detail=name, stock_config=config)
    row = EXPERTS.get(name, formulas.PLAIN)
    if isinstance(row, Stock):
        raise UnsupportedError(row.reason)
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    for item in tensors.items():
        if reason := unreadable(*item):
            raise UnsupportedError(reason)
    if not _uses_interface(module):
        raise UnsupportedError(f"{name} does not use the experts interface of {probe.version()}")
    if set(tensors) != set(_names(module)):
        raise UnsupportedError(
            f"unknown layout with {probe.version()}: it holds {sorted(tensors)}, not {sorted(_names(module))}"
        )
    if any(tensors[stack].ndim != 3 for stack in _names(module)[:2]):
        raise UnsupportedError(
            f"unknown layout with {probe.version()}: its weights are not stacks of matrices"
        )
    if is_replaced(module):
        raise UnsupportedError("another library has replaced its forward")
    with probe.probing():
        key = (type(module), _activation(module, name), *(getattr(module, flag) for flag in _LAYOUT_FLAGS))
        if key not in probed:
            _probe(module, name)
            probed[key] = True
    return Patch(backend, name, previous.stock_config if previous else module.config)


def is_replaced(module: nn.Module) -> bool:
    """A wrapper, such as expert parallelism's, still calls the interface; a foreign method does not."""
    return is_foreign(module) and inspect.ismethod(vars(module).get("_old_forward", module.forward))


def install(module: Any, patch: Patch) -> None:
    module.config = _with_implementation(patch.stock_config, IMPLEMENTATION)


def remove(module: Any, patch: Patch) -> None:
    module.config = patch.stock_config
