"""Attention over the cache, as stages: dense, latent, and latent over an indexer's picks.

The layer runs stock's own code, with its attention function replaced.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hmc_kernels._interface import EMPTY, Attended, Attention, Keys, Mla, NoStageError
from hmc_patches.compat.torch import BUFFERS, PARAMETERS
from hmc_patches.core import probe
from hmc_patches.core.copies import ModuleClass, shallow_clone
from hmc_patches.core.forwards import REGISTRY, AttentionRegistry, uses, with_globals
from hmc_patches.core.state import Forward, Patch
from hmc_patches.decoding import absorb
from hmc_patches.decoding.cache import Cached, KeysAndValues, RecordedCache
from hmc_patches.decoding.masks import Mask
from hmc_patches.decoding.step import Step
from hmc_patches.modules import dense_attention
from hmc_patches.modules.sparse import latent

_PROBE_KEYS = 6
#: The arguments with which each module's attention function has passed its probe.
_probed = WeakKeyDictionary[nn.Module, object]()


def attend_sparsely(
    cache: RecordedCache, q: Tensor, original: Keys, compressed: Keys | None, **options: Any
) -> Tensor:
    """q [B, Q, H, d] -> the same shape."""
    rows, sinks = q.flatten(0, 1), options.pop("sinks")
    call = Mla(q=rows, original=original, compressed=compressed, sinks=sinks, **options)
    out = Attended(out=EMPTY(rows), log_sums=EMPTY.wide(rows, *rows.shape[:2]))
    return cache.recorder.run(call, out).out.view(q.shape)


def cached_keys(
    keys: Cached, width: int, spans: Callable[[Step], object], indices: Tensor | None = None
) -> Keys:
    """Keys with one head, in the form of sparse attention."""
    cache, rows = keys.cache, keys.rows
    by_head = rows.columns(cache.recorder, cache.step, 0, width)
    if by_head.shape[1] != 1:
        raise NoStageError("its sparse attention has more than one head of keys")
    return Keys(
        rows.by_sequence(cache.recorder, by_head, width), cache.integers(spans), indices, by_head.shape[2]
    )


def _probe(function: Forward, module: Any, heads: int, scale: float, kwargs: dict[str, Any]) -> None:
    """Raises unless the function computes what our kernel does, on scores that would reach any cap."""
    sinks, groups = kwargs.get("s_aux"), getattr(module, "num_key_value_groups", 1)
    wide = {
        table: {name: x if x is None else x.float() for name, x in vars(module)[table].items()}
        for table in (PARAMETERS, BUFFERS)
    }
    small = shallow_clone(module, type(module), wide)
    sizes = torch.tensor([[1.0], [30.0]]) / abs(scale) / 3
    q, (k, v) = torch.randn(1, heads, 2, 8) * sizes, torch.randn(2, 1, heads // groups, _PROBE_KEYS, 8)
    seen = torch.tensor([[[0, 1, 1, 1, 1, 0], [1, 1, 0, 1, 1, 1]]]).bool()
    call = Attention(q=q, k=k, v=v, mask=seen, sinks=sinks, causal=False, scale=scale)
    call.reference(out := call.outputs(EMPTY, ()))
    mask = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)[:, None]
    want = function(small, q, k, v, mask, **kwargs | ({} if sinks is None else {"s_aux": sinks.float()}))[0]
    if not torch.allclose(out.out.transpose(1, 2), want, 1e-3, 1e-3):
        raise probe.changed("its attention function computes something else than our kernel does")


def _attend(
    function: Forward, module: Any, q: Tensor, k: Any, v: Any, mask: Any = None, **kwargs: Any
) -> Any:
    mask, original = kwargs.pop("attention_mask", mask), module.hmc_original
    if not (
        isinstance(k, Cached) and isinstance(v, Cached) and k.rows is v.rows and (k.part, v.part) == (0, 1)
    ):
        raise NoStageError("its attention does not read the keys and values that it has cached")
    cache, rows, recorder = k.cache, k.rows, k.cache.recorder
    scale, sinks = kwargs.get("scaling") or q.shape[3] ** -0.5, kwargs.get("s_aux")
    for name in ("dropout", "softcap", "position_bias"):
        if isinstance(value := kwargs.get(name), Tensor) or value:
            raise NoStageError(f"its attention has a {name}")
    # Eager and sdpa attention read no other tensor, such as the positions, and the probe would tell.
    options = {
        name: value for name, value in kwargs.items() if name == "s_aux" or not isinstance(value, Tensor)
    }
    key = (function, [(name, value) for name, value in options.items() if name != "s_aux"])
    if _probed.get(original) != key:
        with recorder.paused(), probe.probing(), torch.no_grad():
            _probe(function, module, q.shape[1], scale, options)
        _probed[original] = key

    is_latent, first = latent.EXPAND in vars(module), rows.widths[0]
    if is_latent:
        q = absorb.into_queries(recorder, original, q, rows.widths)
    if isinstance(mask, Picks):
        keys = cached_keys(
            k, sum(rows.widths), functools.partial(_whole_spans, rows), mask.places.flatten(0, 1)
        )
        out = attend_sparsely(
            cache, q.transpose(1, 2), keys._replace(values=first), None, sinks=sinks, scale=scale
        )
        out = out[..., :first]
    elif isinstance(mask, Mask) and mask in cache.masks:
        rows.mask = cache.masks[mask]
        edges = ((0, sum(rows.widths)), (0, first)) if is_latent else ((0, first), (first, sum(rows.widths)))
        k, v = (rows.columns(recorder, cache.step, *edge) for edge in edges)
        seen = rows.mask.use(recorder, cache.step, rows.window)
        call = Attention(q=q, k=k, v=v, mask=seen, sinks=sinks, causal=False, scale=scale)
        call.check()
        out = recorder.run(call, call.outputs(EMPTY, ())).out.transpose(1, 2)
    else:
        raise NoStageError("its attention has a mask of its own making")
    return absorb.into_values(recorder, original, out) if is_latent else out, None


def _whole_spans(rows: KeysAndValues, step: Step) -> list[tuple[int, int, int]]:
    capacity, read = rows.extent(step)
    return [(b * capacity, 0, read) for b in range(step.batch) for _ in range(step.queries)]


class Picks:
    """Stands for the mask that stock would build from them."""

    def __init__(self, config: object, topk_indices: Tensor, **_: object) -> None:
        self.places = topk_indices


def members(module: nn.Module, stock: ModuleClass, patch: Patch) -> tuple[Forward, dict[str, object]]:
    """The forward of the module's clone, and its further attributes."""
    changes: dict[str, object] = {"hmc_original": module}
    if uses(stock, latent.EXPAND):
        changes[latent.EXPAND] = lambda *cached: cached  # they travel in the places of the keys and values
    names = {REGISTRY: AttentionRegistry(stock, _attend), latent.MASK: Picks}
    rotary = dense_attention.fused_rotary(stock, patch.backend) if patch.detail is True else {}
    return with_globals(stock.forward, names | rotary), changes
