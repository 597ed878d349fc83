"""PEFT's LoRA on expert stacks, as low-rank products inside the expert kernel.

PEFT wraps the experts once for each stack, and its wrapper builds the whole updated stack on every call. Ours
is a subclass that hands over the factors instead. A wrapper may be made after the model was patched, so torch
tells us whenever a module is given a `base_layer`, and likewise when a tuner is given a quantized model.
Wrappers of modules that are not ours stay as they are.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from hmc_kernels._interface import LoRAWeights, VersionError, shortfall
from hmc_patches import compat
from hmc_patches.compat.peft import WRAPPERS, adapts_a_stack, check_forward_args
from hmc_patches.compat.torch import own_children
from hmc_patches.core.copies import Members, make_subclass
from hmc_patches.core.state import patch_of, tensor_unsupported_reason, warn
from hmc_patches.core.swap import base_layer_of, set_class
from hmc_patches.core.weights import quantization_of, stacks_on_disk, stored
from hmc_patches.modules import expert_calls, expert_shards, linear_adapters, pending_lora
from hmc_patches.quantized import tuners

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

PEFT = "0.22"
_STOCK = "_hmc_wrapper"
#: PEFT's own way puts a parametrization on the module for the length of a call, so such calls take turns.
_PARAMETRIZING = threading.RLock()


def _require_peft() -> None:
    if reason := shortfall("peft", PEFT):
        raise VersionError(f"an adapter on a patched model {reason}")
    compat.require("an adapter on a patched model", WRAPPERS)


def check(model: nn.Module) -> None:
    """Call it before changing a model that may have adapters already."""
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        _require_peft()


def _lora_weights(wrapper: "LoraLayer", adapters: list[str]) -> LoRAWeights | str:
    """The sum of these adapters, or why the kernel cannot take it."""
    base, count = wrapper.get_base_layer(), wrapper.num_experts
    if not expert_calls.reaches_kernel(base):
        return "another library has replaced or wrapped their forward"
    lora_a, lora_b = [], []
    for adapter in adapters:
        a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        rank = a.shape[0] // count
        a, b = expert_shards.local(base, a), expert_shards.local(base, b)
        if reason := tensor_unsupported_reason("lora_A", a) or tensor_unsupported_reason("lora_B", b):
            return reason
        lora_a.append(a.unflatten(0, (-1, rank)))
        lora_b.append(b.unflatten(1, (rank, -1)))
    scales = [wrapper.scaling[adapter] for adapter in adapters]
    if len(adapters) == 1:
        return LoRAWeights(lora_a[0], lora_b[0].permute(2, 1, 0), scales[0])
    scaled = [scale * factor for scale, factor in zip(scales, lora_a, strict=True)]
    return LoRAWeights(torch.cat(scaled, 1), torch.cat(lora_b, 1).permute(2, 1, 0), 1.0)


def _parameter_members(stock: type["LoraLayer"]) -> Members:
    def get_param(self: "LoraLayer") -> Tensor:
        """PEFT takes an adapter's shape and dtype from this, so it stands for the values, not `qdata`."""
        base = self.get_base_layer()
        if self.parameter_name not in getattr(quantization_of(base), "blocks", ()):
            return stock.get_param(self)
        quantized = stored(base, self.parameter_name)
        return torch.zeros((), dtype=base.compute_dtype, device=quantized.qdata.device).expand(
            quantized.shape
        )

    def update_layer(self: "LoraLayer", *args: object, **kwargs: object) -> None:
        stock.update_layer(self, *args, **kwargs)
        expert_shards.shard_adapters(self)

    def forward(self: "LoraLayer", x: Tensor, *args: object, **kwargs: object) -> Any:
        base, name = self.get_base_layer(), self.parameter_name
        adapters = [adapter for adapter in self.active_adapters if adapter in self.lora_A]
        if self.disable_adapters or self.merged or not adapters:
            return pending_lora.call_with(base, name, None, lambda: stock.forward(self, x, *args, **kwargs))
        lora = _lora_weights(self, adapters) if adapts_a_stack(self) else None
        if isinstance(lora, LoRAWeights):
            check_forward_args(self, x, *args, **kwargs)
            kwargs.pop("adapter_names", None)
            return pending_lora.call_with(base, name, lora, lambda: self.base_layer(x, *args, **kwargs))
        if name in stacks_on_disk(base):
            raise ValueError(
                f"an adapter on {name} needs our kernel under max_resident, which it does not reach: "
                "patch the model with experts=True, and leave the forward of its experts alone"
            )
        if lora is not None:
            warn(f"PEFT builds the whole updated {name} of {type(base).__name__}: {lora}")
        with _PARAMETRIZING:
            return stock.forward(self, x, *args, **kwargs)

    return {"get_param": get_param, "update_layer": update_layer, "forward": forward}


def _linear_members(stock: type["LoraLayer"]) -> Members:
    def forward(self: "LoraLayer", x: Tensor, *args: object, **kwargs: object) -> Tensor:
        out = None if args or kwargs else linear_adapters.run(self, x)
        return stock.forward(self, x, *args, **kwargs) if out is None else out

    return {"forward": forward}


def _lora_members(stock: type) -> Callable[[type["LoraLayer"]], Members] | None:
    kinds = {"ParamWrapper": _parameter_members, "Linear": _linear_members}
    return kinds.get(stock.__name__) if stock.__module__ == "peft.tuners.lora.layer" else None


def wrapper_members(stock: type["LoraLayer"]) -> Members:
    _require_peft()

    def merge(self: "LoraLayer", *args: object, **kwargs: object) -> None:
        tuners.check_merge(self)
        stock.merge(self, *args, **kwargs)

    return (make(stock) if (make := _lora_members(stock)) else {}) | {"merge": merge, _STOCK: stock}


def update_class(wrapper: nn.Module, base: nn.Module) -> bool:
    """Gives a wrapper the class that suits what it wraps. Returns whether that is ours, around experts."""
    stock = vars(type(wrapper)).get(_STOCK, type(wrapper))
    if not stock.__module__.startswith("peft."):
        return False
    patch, members = patch_of(base), _lora_members(stock)
    set_class(
        wrapper,
        make_subclass(stock, wrapper_members)
        if (patch and members) or quantization_of(base) or stacks_on_disk(base)
        else stock,
    )
    return members is _parameter_members and patch is not None and patch.stock_config is not None


def _on_registration(module: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "base_layer":
        update_class(module, base_layer_of(child))
    elif name in ("model", "original_module") and type(module).__module__.startswith("peft."):
        is_ours = name == "model" and any(map(patch_of, child.modules())) and tuners.needs_care(child)
        if not (is_ours or tuners.has_quantized(child)):
            return
        _require_peft()
        if name == "original_module":  # as with prompt tuning, where no tuner has checked the config
            tuners.refuse("modules_to_save", f"a {type(child).__name__}")
        if hasattr(type(module), "inject_adapter"):
            tuners.check_from_now_on(module)


@functools.cache
def watch_wrappers() -> None:
    """PEFT has no hook of its own, and torch's is for the whole process."""
    register_module_module_registration_hook(_on_registration)


def refresh(model: nn.Module) -> None:
    """For the wrappers that were there before the model was patched, unpatched or quantized."""
    for module in model.modules():
        if "base_layer" in own_children(module) and update_class(module, base_layer_of(module)):
            expert_shards.shard_adapters(module)
