"""PEFT's LoRA on expert stacks, as low-rank products inside the expert kernel.

PEFT wraps the experts once for each stack, and its wrapper builds the whole updated stack on every call. Ours
is a subclass that hands over the factors instead. A wrapper may be made after the model was patched, so torch
tells us whenever a module is given a `base_layer`. Wrappers of modules that are not ours stay as they are.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from hmc_kernels._low_rank import LowRank
from hmc_kernels._versions import VersionError, shortfall
from hmc_patches import expert_calls, expert_shards, linear_adapters
from hmc_patches.packed.weights import packing_of, stored
from hmc_patches.state import UPDATES, patch_of, unreadable, warn
from hmc_patches.swap import namesake, set_class

PEFT = "0.22"
_STOCK = "_hmc_wrapper"


def _require_peft() -> None:
    if problem := shortfall("peft", PEFT):
        raise VersionError(f"an adapter on a patched model {problem}")


def check(model: nn.Module) -> None:
    """Call it before changing a model that may have adapters already."""
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        _require_peft()


def _innermost(module: nn.Module) -> Any:
    while (inner := module._modules.get("base_layer")) is not None:
        module = inner
    return module


def _is_packed(wrapper: Any) -> bool:
    packing = packing_of(wrapper.get_base_layer())
    return packing is not None and getattr(wrapper, "parameter_name", "weight") in packing.blocks


def _update(wrapper: Any, adapters: list[str]) -> LowRank | str:
    """The sum of these adapters, or why the kernel cannot take it."""
    base, count = wrapper.get_base_layer(), wrapper.num_experts
    if not expert_calls.reaches_kernel(base):
        return "another library has replaced or wrapped their forward"
    inward, outward = [], []
    for adapter in adapters:
        a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        rank = a.shape[0] // count
        a, b = expert_shards.local(base, a), expert_shards.local(base, b)
        if reason := unreadable("lora_A", a) or unreadable("lora_B", b):
            return reason
        inward.append(a.unflatten(0, (-1, rank)))
        outward.append(b.unflatten(1, (rank, -1)))
    scales = [wrapper.scaling[adapter] for adapter in adapters]
    if len(adapters) == 1:
        return LowRank(inward[0], outward[0].permute(2, 1, 0), scales[0])
    scaled = [scale * factor for scale, factor in zip(scales, inward, strict=True)]
    return LowRank(torch.cat(scaled, 1), torch.cat(outward, 1).permute(2, 1, 0), 1.0)


@functools.cache
def _subclass(stock: Any) -> type:
    _require_peft()

    def merge(self: Any, *args: Any, **kwargs: Any) -> None:
        if _is_packed(self):
            raise ValueError(
                "an adapter cannot be merged into packed weights, which have no bits to hold it: "
                "call model.dequantize() first, and hmc_hf.quantize_model after the merge if you like"
            )
        stock.merge(self, *args, **kwargs)

    def get_param(self: Any) -> Tensor:
        """PEFT takes an adapter's shape and dtype from this, so it stands for the values, not the codes."""
        base = self.get_base_layer()
        if not _is_packed(self) or len((packed := stored(base, self.parameter_name)).shape) != 3:
            return stock.get_param(self)
        return torch.zeros((), dtype=base.compute_dtype, device=packed.codes.device).expand(packed.shape)

    def update_layer(self: Any, *args: Any, **kwargs: Any) -> None:
        stock.update_layer(self, *args, **kwargs)
        expert_shards.shard_adapters(self)

    @contextlib.contextmanager
    def activate(self: Any, active: list[str]) -> Iterator[None]:
        base, adapters = self.get_base_layer(), [adapter for adapter in active if adapter in self.lora_A]
        update = _update(self, adapters) if adapters and self._param_ndim == 3 else None
        if not isinstance(update, LowRank):
            if update is not None:
                warn(
                    f"PEFT builds the whole updated {self.parameter_name} of {type(base).__name__}: {update}"
                )
            with stock._activate_lora(self, active):
                yield
            return
        before = getattr(base, UPDATES, None)
        setattr(base, UPDATES, {**(before or {}), self.parameter_name: update})
        try:
            yield
        finally:
            setattr(base, UPDATES, before)

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = None if args or kwargs else linear_adapters.run(self, x)
        return stock.forward(self, x, *args, **kwargs) if out is None else out

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (stock,), self.__getstate__()

    members = {"merge": merge, "__reduce_ex__": reduce, _STOCK: stock}
    if stock.__name__ == "ParamWrapper":
        members |= {"get_param": get_param, "update_layer": update_layer, "_activate_lora": activate}
    else:
        members["forward"] = forward
    return namesake(stock, members)


def _rebuild(stock: type) -> nn.Module:
    return object.__new__(_subclass(stock))


def _settle(wrapper: nn.Module, base: nn.Module) -> bool:
    """Gives a wrapper the class that suits what it wraps. Returns whether that is ours, around experts."""
    stock = vars(type(wrapper)).get(_STOCK, type(wrapper))
    if stock.__module__ != "peft.tuners.lora.layer" or stock.__name__ not in ("ParamWrapper", "Linear"):
        return False
    patch = patch_of(base)
    stacks = stock.__name__ == "ParamWrapper" and patch is not None and patch.stock_config is not None
    linear = stock.__name__ == "Linear" and patch is not None
    set_class(wrapper, _subclass(stock) if stacks or linear or packing_of(base) else stock)
    return stacks


def _on_registration(module: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and child is not None:
        _settle(module, _innermost(child))


def register() -> None:
    register_module_module_registration_hook(_on_registration)


def refresh(model: nn.Module) -> None:
    """For the wrappers that were there before the model was patched, unpatched or quantized."""
    for module in model.modules():
        if "base_layer" in module._modules and _settle(module, _innermost(module)):
            expert_shards.shard_adapters(module)
