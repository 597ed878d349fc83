"""Plans the four parts of DeepSeek-V4's attention. They work together, so one probe covers them all."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedConfig

from hmc_patches import compat
from hmc_patches.compat.torch import CHILDREN, own_children
from hmc_patches.compat.transformers import WINDOWS
from hmc_patches.core import probe
from hmc_patches.core.copies import ModuleClass, shallow_clone
from hmc_patches.core.forwards import globals_of, parameters_of, require_names, require_parameters
from hmc_patches.core.state import Forward, Patch, Probed, UnsupportedError
from hmc_patches.core.swap import stock_class, swap
from hmc_patches.families.architectures import SPARSE
from hmc_patches.modules.sparse import v4_attention, v4_compression, v4_model

_BUILDS = {
    "model": v4_model.build,
    "attention": v4_attention.build,
    "compressor": v4_compression.build_compressor,
    "indexer": v4_compression.build_indexer,
}
_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}
_SMALL = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "q_lora_rank": 10,
    "o_groups": 2,
    "o_lora_rank": 6,
    "index_n_heads": 24,  # enough that no two scores are zero
    "index_topk": 2,
    "sliding_window": 5,
    "compress_rates": _RATES,
    "layer_types": ["sliding_attention", *_RATES],
    "num_hidden_layers": 1 + len(_RATES),  # a cache has only this many
}
_PROBE_TOKENS = 21


def build(stock: ModuleClass, patch: Patch) -> Forward:
    return _BUILDS[SPARSE[stock.__name__].part](stock, patch)


def _patched_clone(module: nn.Module) -> nn.Module:
    """It has the same parameters."""
    stock, children = type(module), own_children(module)
    clone = shallow_clone(
        module, stock, {CHILDREN: {name: child and _patched_clone(child) for name, child in children.items()}}
    )
    if stock.__name__ in SPARSE:
        require_parameters(stock, parameters_of(build(stock, Patch("reference"))))
        swap(clone, build, Patch("reference"))
    return clone


@torch.no_grad()
def _decoded(compressor: Any, config: PreTrainedConfig, x: torch.Tensor) -> torch.Tensor:
    """The entries after a prompt and two more tokens, of which only the second ends a group."""
    cache, ratio = DynamicCache(config=config), compressor.compress_rate
    for start, end in ((0, ratio - 2), (ratio - 2, ratio - 1), (ratio - 1, ratio)):
        part, counts = x[:, start:end], torch.arange(end + 1).expand(len(x), -1)
        entries, _ = compressor.forward(
            part, part[..., : config.q_lora_rank], counts[:, start:end], counts, cache
        )
    return entries


def _probe(stock: Mapping[str, Forward], config: PreTrainedConfig) -> None:
    config = probe.small_config(config, **_SMALL)
    x = probe.random(2, _PROBE_TOKENS, config.hidden_size)
    real = torch.arange(_PROBE_TOKENS) >= torch.tensor([[0], [3]])
    call = {"config": config, "inputs_embeds": x, "attention_mask": real, "cache": None, "position_ids": None}
    dense = {
        "compression": stock["create_compression_mask"](**call),
        "sliding_attention": stock[v4_model.MASK_FUNCTION](**call),
    }
    windowed = dense | {"sliding_attention": v4_model.sliding_window(stock[v4_model.MASK_FUNCTION], **call)}
    with torch.device("meta"):
        built = nn.ModuleList(
            stock["DeepseekV4Attention"](config, index) for index in range(len(config.layer_types))
        )
    layers, positions = probe.randomized(built, probe.draw_like), (real.cumsum(1) - 1).clamp(min=0)
    rotary = layers[1].compressor.rotary_emb
    tables = {name: rotary(x, position_ids=positions, layer_type=name) for name in ("main", "compress")}
    clones: Any = _patched_clone(layers)
    probe.compare(
        layers,
        lambda: [layer.forward(x, tables, positions, dense)[0] for layer in layers],
        lambda: [layer.forward(x, tables, positions, windowed)[0] for layer in clones],
        [x],
    )
    for pair in zip(layers[1:], clones[1:], strict=True):
        want, got = (_decoded(layer.compressor, config, x) for layer in pair)
        if got.shape != want.shape or not torch.allclose(got, want, 1e-3, 1e-4):
            raise probe.mismatch()


def plan(module: Any, backend: str, probed: Probed) -> Patch:
    stock = stock_class(module)
    if SPARSE[stock.__name__].part == "model":
        require_names(stock, v4_model.MASK_FUNCTION)
    if reason := compat.missing(WINDOWS):
        raise UnsupportedError(f"it {reason}")
    if _probe not in probed:
        try:
            with probe.probing():
                build(stock, Patch(backend))
                _probe(globals_of(stock), getattr(module, "config", None) or module.rotary_emb.config)
            probed[_probe] = None
        except UnsupportedError as error:
            probed[_probe] = str(error)
    if probed[_probe]:
        raise UnsupportedError(probed[_probe])
    return Patch(backend)
