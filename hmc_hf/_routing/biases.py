"""The gates' selection biases as trained state: kept in float32, and saved with an adapter."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.distributed.utils import is_dtensor
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from hmc_patches.core.copies import Members, make_subclass
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.swap import set_class
from hmc_patches.routing.blocks import find_blocks

#: How the keys of selection biases end.
BIAS_NAMES = (".e_score_correction_bias", ".expert_bias")


def has_biases(keys: Collection[str]) -> bool:
    return any(key.endswith(BIAS_NAMES) for key in keys)


def biases_of(model: nn.Module) -> dict[str, Tensor]:
    """By their keys in the state dict."""
    held = {id(getattr(*place)) for block in find_blocks(model) for place in block.selection_biases()}
    return {key: x for key, x in model.state_dict(keep_vars=True).items() if id(x) in held}


def whole(bias: Tensor) -> Tensor:
    return (bias.full_tensor() if is_dtensor(bias) else bias).detach().cpu()  # type: ignore[attr-defined]


def like(bias: Tensor, values: Tensor) -> Tensor:
    """These values, which every process has, placed and sharded as the bias is."""
    values = values.to(bias.device, bias.dtype).view(bias.shape)
    if not is_dtensor(bias):
        return values
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(values, bias.device_mesh, bias.placements, src_data_rank=None)  # type: ignore[attr-defined]


def widen(model: nn.Module) -> None:
    """In 16 bits, a bias near 1 would not feel a step of 0.001."""
    narrow = {key: bias for key, bias in biases_of(model).items() if bias.element_size() < 4}
    if sharded := [key for key, bias in narrow.items() if is_dtensor(bias)]:
        raise ValueError(f"{sharded[0]} is sharded in 16 bits, which lose small updates: load it in float32")
    for bias in narrow.values():
        bias.requires_grad_(False).data = bias.data.float()


def _saving_members(stock: Any) -> Members:
    @functools.wraps(stock.save_pretrained)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        call = by_name(parameters_of(stock.save_pretrained), args, kwargs)
        given = call.get("state_dict") or {}
        # PEFT saves those of the gates that it has copied.
        own = {key: x for key, x in biases_of(self).items() if "modules_to_save" not in key}
        biases = {key: whole(given.get(key, x)) for key, x in own.items() if "original_module" not in key}
        stock.save_pretrained(self, *args, **kwargs)
        if not call.get("is_main_process", True):
            return
        for name in call.get("selected_adapters") or self.peft_config:
            folder = Path(call["save_directory"], "" if name == "default" else name)
            if call.get("safe_serialization", True):
                with safe_open(path := folder / ADAPTER_SAFE_WEIGHTS_NAME, "pt") as file:
                    metadata = file.metadata()
                save_file({key: x.clone() for key, x in load_file(path).items()} | biases, path, metadata)
            else:
                torch.save(torch.load(folder / ADAPTER_WEIGHTS_NAME) | biases, folder / ADAPTER_WEIGHTS_NAME)

    return {"save_pretrained": save_pretrained, "_hmc_saves_biases": True}


def save_with_adapters(model: nn.Module) -> None:
    """From now on, PEFT's `save_pretrained` adds them to the adapter's file, from which PEFT loads them."""
    for module in model.modules():
        is_peft = any(cls.__name__ == "PeftModel" for cls in type(module).__mro__)  # peft is slow to import
        if is_peft and not hasattr(type(module), "_hmc_saves_biases"):
            set_class(module, make_subclass(type(module), _saving_members))
