"""The kinds of module that can be patched, and how each is found, planned, installed and removed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hmc_kernels._backends import Matmul
from hmc_patches import dense_attention, experts, gates, linears, norms
from hmc_patches.state import Patch, UnsupportedError, unreadable
from hmc_patches.swap import is_foreign, swap, unswap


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


def _swapped(name: str, option: str, source: Any, matmul: Matmul | None = None) -> Kind:
    def obstacle(module: Any) -> str | None:
        if is_foreign(module):
            return "another library has replaced or wrapped its forward"
        return unreadable("weight", module.weight) if source in (norms, linears) else None

    def install(module: nn.Module, patch: Patch) -> None:
        swap(module, source.build, patch)

    return Kind(name, option, source.recognises, source.plan, install, obstacle=obstacle, matmul=matmul)


def _unfused(name: str, option: str, recognises: Callable[[nn.Module], bool]) -> Kind:
    def plan(module: nn.Module, backend: str, probed: dict[Any, Any]) -> Patch:
        raise UnsupportedError("this version of hmc_hf has no kernel for it")

    return Kind(name, option, recognises, plan)


def _is_hyper_connection(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("HyperConnection", "HyperHead", "GatedResidual"))


def _is_sparse_attention(module: nn.Module) -> bool:
    name = type(module).__name__
    indexed = any(type(child).__name__.endswith("Indexer") for child in module.children())
    return name == "DeepseekV4Attention" or (name.endswith("Attention") and indexed)


KINDS = (
    _swapped("gate", "gates", gates),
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
    _unfused("hyper_connection", "hyper_connections", _is_hyper_connection),
    _unfused("attention", "attention", _is_sparse_attention),
    replace(_swapped("dense_attention", "dense", dense_attention, "many"), remark=dense_attention.remark),
    _swapped("norm", "dense", norms),
    _swapped("linear", "dense", linears, "few"),
)


def find(model: nn.Module) -> list[tuple[str, nn.Module, Kind]]:
    """Every module of a known kind, with its name."""
    kinds = (
        (name, module, next((k for k in KINDS if k.recognises(module)), None))
        for name, module in model.named_modules()
    )
    return [(name, module, kind) for name, module, kind in kinds if kind]
