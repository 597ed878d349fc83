"""The kinds of module that can be patched, and how each is found, planned, installed and removed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from torch import nn

from hmc_kernels._interface import Matmul
from hmc_patches import decoding
from hmc_patches.core.state import KIND, Patch, Probed, tensor_unsupported_reason
from hmc_patches.core.swap import has_forward_override, swap, unswap
from hmc_patches.core.weights import quantization_of
from hmc_patches.modules import (
    dense_attention,
    experts,
    gates,
    hyper_connections,
    linear_attention,
    linears,
    loss,
    norms,
    sigmoid_gates,
    sparse,
)


@dataclass(frozen=True)
class Kind:
    """
    Attributes:
        option: The argument of `patch_model` that asks for it.
        plan: Checks a module without changing it, or raises `UnsupportedError`. It is given the backend,
            and a dictionary in which to remember its probes.
        unsupported_reason: Why a patched module would run stock's code if it were called now.
        matmul: The most rows for which it multiplies matrices, as `choose` in `hmc_kernels` takes them.
        remark: What part of a patched module stays stock.
    """

    name: str
    option: str
    recognises: Callable[[nn.Module], bool]
    plan: Callable[[nn.Module, str, Probed], Patch]
    install: Callable[[nn.Module, Patch], None] = lambda module, patch: None
    remove: Callable[[nn.Module, Patch], None] = lambda module, patch: unswap(module)
    unsupported_reason: Callable[[nn.Module], str | None] = lambda module: None
    matmul: Matmul | None = None
    remark: Callable[[nn.Module, Patch], str | None] = lambda module, patch: None


def _swapped(
    name: str,
    option: str,
    source: ModuleType,
    matmul: Matmul | None = None,
    own_reason: Callable[[Any], str | None] = lambda module: None,
) -> Kind:
    def unsupported_reason(module: nn.Module) -> str | None:
        if has_forward_override(module):
            return "another library has replaced or wrapped its forward"
        return own_reason(module)

    def install(module: nn.Module, patch: Patch) -> None:
        if not quantization_of(module):
            swap(module, source.build, patch)

    return Kind(
        name,
        option,
        source.recognises,
        source.plan,
        install,
        unsupported_reason=unsupported_reason,
        matmul=matmul,
    )


def _weight_unsupported_reason(module: Any) -> str | None:
    return None if quantization_of(module) else tensor_unsupported_reason("weight", module.weight)


def _install_model(model: nn.Module, patch: Patch) -> None:
    swap(model, decoding.build if patch.decoding else loss.build, patch)


def _remove_model(model: nn.Module, patch: Patch) -> None:
    decoding.forget(model)
    unswap(model)


#: The whole model, which computes the loss, and whose forward is a decoding step.
LOSS = Kind(
    "loss",
    "loss",
    loss.recognises,
    loss.plan,
    _install_model,
    _remove_model,
    loss.unsupported_reason,
    remark=loss.remark,
)
LINEAR = _swapped("linear", "dense", linears, "few", _weight_unsupported_reason)
KINDS = (
    _swapped("gate", "gates", gates, None, gates.unsupported_reason),
    Kind(
        "experts",
        "experts",
        experts.recognises,
        experts.plan,
        experts.install,
        experts.remove,
        experts.unsupported_reason,
        "many",
    ),
    _swapped(
        "hyper_connection", "hyper_connections", hyper_connections, None, hyper_connections.unsupported_reason
    ),
    replace(_swapped("attention", "attention", sparse), remark=sparse.remark),
    replace(
        _swapped(
            "linear_attention",
            "linear_attention",
            linear_attention,
            None,
            linear_attention.unsupported_reason,
        ),
        remark=linear_attention.remark,
    ),
    LOSS,
    _swapped("shared_expert", "dense", sigmoid_gates),
    replace(_swapped("dense_attention", "dense", dense_attention, "many"), remark=dense_attention.remark),
    _swapped("norm", "dense", norms, None, _weight_unsupported_reason),
    LINEAR,
)


def _kind_of(module: nn.Module) -> Kind | None:
    known = vars(module).get(KIND)
    return next((kind for kind in KINDS if (kind.name == known if known else kind.recognises(module))), None)


def find(model: nn.Module) -> list[tuple[str, nn.Module, Kind]]:
    """Every module of a known kind, with its name."""
    return [(name, module, kind) for name, module in model.named_modules() if (kind := _kind_of(module))]
