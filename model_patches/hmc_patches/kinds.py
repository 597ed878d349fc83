"""The kinds of module that can be patched, and how each is found, planned, installed and removed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hmc_kernels._backends import Matmul
from hmc_patches.core.state import KIND, Patch, unreadable
from hmc_patches.core.swap import is_foreign, swap, unswap
from hmc_patches.core.weights import packing_of
from hmc_patches.modules import (
    dense_attention,
    experts,
    gates,
    hyper_connections,
    linears,
    loss,
    norms,
    sparse,
)


@dataclass(frozen=True)
class Kind:
    """
    Attributes:
        option: The argument of `patch_model` that asks for it.
        plan: Checks a module without changing it, or raises `UnsupportedError`. It is given the backend,
            and a dictionary in which to remember its probes.
        obstacle: Why a patched module would run stock's code if it were called now.
        matmul: The most rows for which it multiplies matrices, as `hmc_kernels._backends.choose` takes them.
        remark: What part of a patched module stays stock.
    """

    name: str
    option: str
    recognises: Callable[[nn.Module], bool]
    plan: Callable[[nn.Module, str, dict[Any, Any]], Patch]
    install: Callable[[nn.Module, Patch], None] = lambda module, patch: None
    remove: Callable[[nn.Module, Patch], None] = lambda module, patch: unswap(module)
    obstacle: Callable[[nn.Module], str | None] = lambda module: None
    matmul: Matmul | None = None
    remark: Callable[[nn.Module, Patch], str | None] = lambda module, patch: None


def _swapped(
    name: str,
    option: str,
    source: Any,
    matmul: Matmul | None = None,
    own_obstacle: Callable[[Any], str | None] = lambda module: None,
) -> Kind:
    def obstacle(module: nn.Module) -> str | None:
        return (
            "another library has replaced or wrapped its forward"
            if is_foreign(module)
            else own_obstacle(module)
        )

    def install(module: nn.Module, patch: Patch) -> None:
        if not packing_of(module):
            swap(module, source.build, patch)

    return Kind(name, option, source.recognises, source.plan, install, obstacle=obstacle, matmul=matmul)


def _unreadable_weight(module: Any) -> str | None:
    return None if packing_of(module) else unreadable("weight", module.weight)


LOSS = replace(_swapped("loss", "loss", loss), obstacle=loss.obstacle, remark=loss.remark)
LINEAR = _swapped("linear", "dense", linears, "few", _unreadable_weight)
KINDS = (
    _swapped("gate", "gates", gates, None, gates.obstacle),
    Kind(
        "experts",
        "experts",
        experts.recognises,
        experts.plan,
        experts.install,
        experts.remove,
        experts.obstacle,
        "many",
    ),
    _swapped("hyper_connection", "hyper_connections", hyper_connections, None, hyper_connections.obstacle),
    replace(_swapped("attention", "attention", sparse), remark=sparse.remark),
    LOSS,
    replace(_swapped("dense_attention", "dense", dense_attention, "many"), remark=dense_attention.remark),
    _swapped("norm", "dense", norms, None, _unreadable_weight),
    LINEAR,
)


def _kind_of(module: nn.Module) -> Kind | None:
    known = vars(module).get(KIND)
    return next((kind for kind in KINDS if (kind.name == known if known else kind.recognises(module))), None)


def find(model: nn.Module) -> list[tuple[str, nn.Module, Kind]]:
    """Every module of a known kind, with its name."""
    return [(name, module, kind) for name, module in model.named_modules() if (kind := _kind_of(module))]
