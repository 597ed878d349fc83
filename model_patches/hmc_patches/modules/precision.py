"""Which linear layers and experts keep high precision, in MXFP8 training and in a quantized model alike."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hmc_patches.compat.torch import own_children, own_parameters
from hmc_patches.compat.transformers import kept_in_float32
from hmc_patches.core.weights import quantization_of
from hmc_patches.families.architectures import MIXERS, SPARSE
from hmc_patches.families.specs import LatentAttention, Layer
from hmc_patches.modules import experts, gates, hyper_connections

_GATE_NAMES = ("gate", "router", "router_gate", "shared_expert_gate")
_HEAD_NAMES = ("lm_head", "score", "classifier")


def is_eligible(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or experts.recognises(module)


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a glob for the end of a name, from a dot on."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def check_patterns(option: str, patterns: object) -> tuple[str, ...]:
    if isinstance(patterns, str):
        return (patterns,)
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(
        isinstance(p, str) for p in patterns
    ):
        raise TypeError(f"{option} must be a list of module names, not {patterns!r}")
    return tuple(patterns)


def asked_to_keep(model: nn.Module, name: str, skip: Sequence[str]) -> str | None:
    """Why the user or transformers wants this module, or one around it, as it is."""
    parts = name.split(".")
    names = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    for patterns, reason in (
        (kept_in_float32(model), "transformers asks for that"),
        (skip, "it was named to be skipped"),
    ):
        if any(_matches(one, pattern) for one in names for pattern in patterns):
            return reason
    return None


def _tower_configs(model: nn.Module) -> set[type]:
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    return {
        type(getattr(config, name))
        for config in configs
        for name in config.sub_configs
        if name.startswith(("vision", "audio"))
    }


def high_precision(model: nn.Module, skip: Sequence[str]) -> dict[str, str]:
    """The reason for each eligible module that stays as it is, by name.

    What is named in `skip` must exist.
    """
    with_heads: list[Any] = [m for m in model.modules() if hasattr(type(m), "get_output_embeddings")]
    heads = {id(module.get_output_embeddings()) for module in with_heads}
    embedded = {
        id(own_parameters(m).get("weight")) for m in model.modules() if isinstance(m, nn.Embedding)
    } - {id(None)}
    towers = _tower_configs(model)

    def own_reason(name: str, module: nn.Module, parent: nn.Module | None) -> str | None:
        last = name.rpartition(".")[2]
        if isinstance(module, PreTrainedModel) and type(module.config) in towers:
            return "it belongs to a vision or audio tower"
        if gates.recognises(module) or last in _GATE_NAMES:
            return "it belongs to a gate"
        if "Indexer" in type(module).__name__:
            return "it belongs to an indexer"
        if hyper_connections.recognises(module) and not isinstance(MIXERS.get(type(module).__name__), Layer):
            return "it belongs to a hyper-connection"
        if id(module) in heads or last in _HEAD_NAMES or id(own_parameters(module).get("weight")) in embedded:
            return "it is an output head"
        if parent is not None and "base_layer" in own_children(parent) and last != "base_layer":
            return "it belongs to an adapter"
        return asked_to_keep(model, name, skip)

    modules = dict(model.named_modules())
    for pattern in skip:
        if not any(_matches(name, pattern) for name in modules):
            raise ValueError(
                f"no module matches {pattern!r}: name modules as model.named_modules() does, "
                "in full or by their end, as in 'o_proj' or 'layers.0'"
            )
    reasons: dict[str, str] = {}
    for name, module in modules.items():  # parents come first
        above = name.rpartition(".")[0]
        if reason := reasons.get(above) or own_reason(name, module, modules[above] if name else None):
            reasons[name] = reason
    return {name: reason for name, reason in reasons.items() if is_eligible(modules[name])}


def not_for_training(model: nn.Module, skip: Sequence[str]) -> dict[str, str]:
    """`high_precision`, and the modules whose products are not ours to quantize."""
    reasons = high_precision(model, skip)
    for name, module in model.named_modules():
        if isinstance(SPARSE.get(type(module).__name__), LatentAttention):
            for child in ("kv_b_proj", "kv_b_proj.base_layer"):
                reasons[f"{name}.{child}".lstrip(".")] = "sparse attention multiplies by parts of its weight"
        elif is_eligible(module) and quantization_of(module):
            reasons[name] = "its weights are packed and frozen"
        elif is_eligible(module) and any(weight.dtype == torch.float64 for weight in module.parameters()):
            reasons.setdefault(name, "its weights are float64")
    return reasons
