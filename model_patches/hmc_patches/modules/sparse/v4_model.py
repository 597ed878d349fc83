"""DeepSeek-V4's model: a window of indices in place of its mask of tokens by tokens, and packed examples."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, masking_utils

from hmc_patches.compat.transformers import mask_arguments
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import by_name, globals_of, parameters_of, with_globals
from hmc_patches.core.state import Forward, Patch, needs_stock, patch_of, warn_stock
from hmc_patches.core.swap import has_forward_override, stock_class, unwrapped
from hmc_patches.modules.sparse.common import checked_offsets, has_our_keywords, other_implementation
from hmc_patches.modules.sparse.v4_packing import KEYWORD, PackedExamples

if TYPE_CHECKING:
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Model

MASK_FUNCTION = "create_sliding_window_causal_mask"


def is_window(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 3 and mask.dtype == torch.int32


def _window(positions: Tensor, size: int) -> Tensor:
    """[S, size]: the positions up to each of these, some of them negative."""
    return positions[:, None] + torch.arange(1 - size, 1, device=positions.device)


def sliding_window(stock: Forward, config: PreTrainedConfig, **call: Any) -> Any:
    """The keys that stock's mask would show each query: [B, S, window] int32, with -1 for none."""
    if other_implementation(config) or not getattr(config, "is_causal", True):
        return stock(config=config, **call)
    sliding = getattr(call["cache"], "is_sliding", ())
    custom, real, examples, queries, keys, query_offset, key_offset = mask_arguments(
        config, **call, layer_idx=sliding.index(True) if True in sliding else 0
    )
    if custom:
        return stock(config=config, **call)
    embeddings = call["inputs_embeds"]
    window = _window(
        torch.arange(queries, device=embeddings.device) + query_offset, min(config.sliding_window, keys)
    )
    seen = ((window >= key_offset) & (window < key_offset + keys)).expand(len(embeddings), -1, -1)
    places = window.clamp(0, key_offset + keys - 1)
    if real is not None:
        seen = seen & masking_utils.prepare_padding_mask(real, keys, key_offset)[:, places]
    if examples is not None:
        seen = seen & (examples[:, places] == examples[..., None])
    return torch.where(seen, window - key_offset, -1).int()


def _packed_call(model: "DeepseekV4Model", call: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which each packed example gets what it gets alone."""
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if tokens is None:
        return call
    if len(tokens) != 1:
        raise ValueError(
            f"with cu_seq_lens_q the examples lie end to end in one row, but there are {len(tokens)} rows"
        )
    if call.get("cache") is not None or call.get("past_key_values") is not None:
        raise ValueError(
            "a cache holds one sequence in each row, so it cannot go with cu_seq_lens_q: pad instead"
        )
    mask = call.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        raise ValueError(
            "cu_seq_lens_q cannot go with a mask that hides tokens: make any padding an example of its own"
        )
    length = tokens.shape[1]
    packing = PackedExamples.of(checked_offsets(call["cu_seq_lens_q"].to(tokens.device), length), length)
    numbers = torch.arange(length, device=tokens.device)
    window = _window(numbers, min(model.config.sliding_window, length))
    window = window.masked_fill(window < (numbers - packing.position)[:, None], -1).int()[None]
    positions = packing.position[None] if call.get("position_ids") is None else call["position_ids"]
    masks = {"sliding_attention": window, "compression": torch.arange(length + 1, device=tokens.device)[None]}
    return call | {"attention_mask": masks, "position_ids": positions, "use_cache": False, KEYWORD: packing}


def _is_patched(module: nn.Module | None) -> bool:
    """An absent module counts, and a wrapper counts if what it wraps does."""
    if module is None:
        return True
    if (inner := unwrapped(module)) is not module:
        return _is_patched(inner)
    return patch_of(module) is not None and not has_forward_override(module)


def _all_patched(model: "DeepseekV4Model") -> bool:
    for layer in model.layers:
        compressor = getattr(layer.self_attn, "compressor", None)
        if not all(
            _is_patched(part) for part in (layer.self_attn, compressor, getattr(compressor, "indexer", None))
        ):
            return False
    return True


def mask_functions(model: "DeepseekV4Model") -> dict[str, Forward]:
    """Those that its patched forward has in place of stock's."""
    stock = globals_of(stock_class(model))[MASK_FUNCTION]
    return {MASK_FUNCTION: functools.partial(sliding_window, stock)} if _all_patched(model) else {}


def build(stock: ModuleClass, patch: Patch) -> Forward:
    window = functools.partial(sliding_window, globals_of(stock)[MASK_FUNCTION])
    windowed, names = with_globals(stock.forward, {MASK_FUNCTION: window}), parameters_of(stock.forward)

    @functools.wraps(stock.forward)
    def forward(self: "DeepseekV4Model", *args: Any, **kwargs: Any) -> Any:
        packed = kwargs.get("cu_seq_lens_q") is not None
        if not _all_patched(self):
            leak = ", and packed examples see each other" if packed else ""
            warn_stock(self, f"a part of its attention is not patched, so it builds the dense mask{leak}")
            return stock.forward(self, *args, **kwargs)
        if packed:
            return windowed(self, **_packed_call(self, by_name(names, args, kwargs)))
        if needs_stock() and not has_our_keywords(args, kwargs):
            return stock.forward(self, *args, **kwargs)
        return windowed(self, *args, **kwargs)

    return forward
