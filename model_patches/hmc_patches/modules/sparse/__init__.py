"""The `attention` kind: sends each attention, indexer and compressor to the code for its row."""

from typing import Any

from torch import nn

from hmc_patches.compat.torch import own_children
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.state import Forward, Patch, Probed
from hmc_patches.core.swap import inherited_row, swappable_row
from hmc_patches.families.architectures import SPARSE
from hmc_patches.families.specs import Indexer, LatentAttention, V4Part
from hmc_patches.modules.sparse import indexers, latent, v4

_SOURCES: dict[type, Any] = {Indexer: indexers, LatentAttention: latent, V4Part: v4}


def is_indexer(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Indexer")


def recognises(module: nn.Module) -> bool:
    name = type(module).__name__
    if not name.endswith("Attention") or isinstance(SPARSE.get(name), V4Part):
        return name in SPARSE or is_indexer(module)
    # A layer of the same class with no indexer is dense, unless it takes an earlier layer's picks.
    return own_children(module).get("indexer") is not None or (
        name in SPARSE and getattr(module, "skip_topk", False)
    )


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch:
    return _SOURCES[type(swappable_row(module, SPARSE))].plan(module, backend, probed)


def build(stock: ModuleClass, patch: Patch) -> Forward:
    return _SOURCES[type(SPARSE[stock.__name__])].build(stock, patch)


def remark(module: nn.Module, patch: Patch) -> str | None:
    return latent.remark(module) if isinstance(inherited_row(module, SPARSE), LatentAttention) else None
