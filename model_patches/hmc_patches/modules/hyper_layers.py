"""Decoder layers with hyper-connections.

Stock writes the post inline in the layer, so the layer's forward is restated. Only the boundary between its
two blocks is fused whole: the layer's output must exist for hooks, checkpointing and device boundaries.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import Cache

from hmc_kernels import mhc_boundary, mhc_post, mhc_pre
from hmc_patches.compat.torch import own_children
from hmc_patches.core import probe
from hmc_patches.core.children import can_fuse
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import parameters_of, require_parameters, restating
from hmc_patches.core.state import Forward, Patch, Probed, UnsupportedError, patch_of
from hmc_patches.core.swap import stock_class, unwrapped
from hmc_patches.families.architectures import MIXERS
from hmc_patches.modules import mixers, norms

#: The class of the layer's norms, the attribute that holds epsilon, and whether it rounds before the weight.
FusedNorm = tuple[type, str, bool]


class _BlockInput(NamedTuple):
    """A block's input, and what brings its output back to the streams."""

    x: Tensor
    streams: Tensor
    post: Tensor
    comb: Tensor | None


def _fusable(
    mixer: nn.Module, norm: Any, streams: Tensor, patch: Patch[FusedNorm | None]
) -> tuple[list[Tensor], dict[str, Any]] | None:
    """The kernel's parameters and options, where the layer may do the work of both modules."""
    own = patch_of(mixer)
    if own is None or patch.detail is None or not (can_fuse(mixer, streams) and can_fuse(norm, streams)):
        return None
    norm_class, epsilon, rounds = patch.detail
    if stock_class(norm) is not norm_class or (rounds and norm.weight.dtype != streams.dtype):
        return None
    mixing = mixers.mixing(mixer, own, rounds)
    if getattr(norm, epsilon) != mixing.norm_epsilon:
        return None
    return mixers.parameters(mixer, own), {"gain": norm.weight, "mixing": mixing, "backend": patch.backend}


def _enter(mixer: nn.Module, norm: nn.Module, streams: Tensor, patch: Patch[FusedNorm | None]) -> _BlockInput:
    if fusable := _fusable(mixer, norm, streams, patch):
        x, post, comb = mhc_pre(streams, *fusable[0], **fusable[1])
        return _BlockInput(x, streams, post, comb)
    post, *combs, h = mixer(streams)
    return _BlockInput(norm(h), streams, post, combs[0] if combs else None)


def _leave(block: _BlockInput, y: Tensor, patch: Patch[FusedNorm | None]) -> Tensor:
    return mhc_post(block.streams, block.comb, y, block.post, backend=patch.backend)


def _run(
    layer: Any,
    patch: Patch[FusedNorm | None],
    streams: Tensor,
    attend: Callable[[Tensor], Any],
    **mlp: object,
) -> tuple[Tensor, Tensor | None]:
    """The new streams, and the last of the attention's results."""
    block = _enter(layer.attn_hc, layer.input_layernorm, streams, patch)
    y, *others = attend(block.x)
    mixer, norm = layer.ffn_hc, layer.post_attention_layernorm
    if fusable := _fusable(mixer, norm, streams, patch):
        streams, _, post, comb, x = mhc_boundary(
            streams, block.comb, y, block.post, *fusable[0], **fusable[1]
        )
        block = _BlockInput(x, streams, post, comb)
    else:
        block = _enter(mixer, norm, _leave(block, y, patch), patch)
    return _leave(block, layer.mlp(block.x, **mlp), patch), others[-1]


def build(stock: ModuleClass, patch: Patch[FusedNorm | None]) -> Forward:
    form = MIXERS[stock.__name__].form

    def with_token_ids(
        self: Any,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: object = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        position_embeddings: object = None,
        **kwargs: object,
    ) -> Tensor:
        kwargs |= {"attention_mask": attention_mask, "cache": cache}
        kwargs |= {"position_ids": position_ids, "position_embeddings": position_embeddings}
        return _run(
            self,
            patch,
            hidden_states,
            lambda x: self.self_attn(hidden_states=x, **kwargs),
            input_ids=input_ids,
        )[0]

    def with_shared_picks(
        self: Any,
        hidden_states: Tensor,
        attention_mask: object = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = False,
        position_embeddings: object = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        kwargs |= {"attention_mask": attention_mask, "cache": cache}
        if form == "glm5_next" and self.block_type == "linear_attention":
            return _run(
                self, patch, hidden_states, lambda x: (self.self_attn(hidden_states=x, **kwargs), None)
            )
        kwargs |= {"position_ids": position_ids, "position_embeddings": position_embeddings}
        kwargs |= {"use_cache": use_cache, "prev_topk_indices": prev_topk_indices}
        return _run(self, patch, hidden_states, lambda x: self.self_attn(hidden_states=x, **kwargs))

    return restating(stock, with_token_ids if form == "deepseek_v4" else with_shared_picks)


class _Block(nn.Module):
    """Stands for a block in the probe. Its result depends on every argument, and on its name."""

    def __init__(self, extra_results: int) -> None:
        super().__init__()
        self.extra_results = extra_results

    def forward(self, hidden_states: Tensor, **kwargs: float) -> Tensor | tuple[Tensor, ...]:
        y = (hidden_states + sum(value * len(name) for name, value in kwargs.items())).sin()
        return (y, *(y + i for i in range(1, self.extra_results + 1))) if self.extra_results else y


def _probe(layer: Any, patch: Patch[FusedNorm | None]) -> None:
    stock, linear = stock_class(layer), getattr(layer, "block_type", None) == "linear_attention"
    attention = _Block(0 if linear else 1 if MIXERS[stock.__name__].form == "deepseek_v4" else 2)
    children = {"self_attn": attention, "mlp": _Block(0)}
    for name in ("attn_hc", "ffn_hc"):
        children[name] = mixers.randomized(unwrapped(getattr(layer, name)))
    for name in ("input_layernorm", "post_attention_layernorm"):
        children[name] = probe.randomized(
            unwrapped(getattr(layer, name)), lambda *_: probe.random(mixers.PROBE_HIDDEN)
        )
    if unknown := set(own_children(layer)) - set(children):
        raise probe.changed(f"it has a {min(unknown)}, which we do not know")
    small, x = probe.randomized(layer, probe.draw_like, children), mixers.probe_streams(children["attn_hc"])
    arguments = {name: 0.1 * (i + 1) for i, name in enumerate(parameters_of(stock.forward)[1:])}

    def results(forward: Forward) -> list[Tensor]:
        found = forward(small, x, **arguments)
        return [t for t in found if t is not None] if isinstance(found, tuple) else [found]

    # Mixers and norms are probed by themselves, so here both sides call stock's.
    ours = build(stock, Patch("reference", patch.detail))
    probe.compare(small, lambda: results(stock.forward), lambda: results(ours), [x])


def _norm_variant(layer: Any, probed: Probed) -> FusedNorm | None:
    norm = unwrapped(layer.input_layernorm)
    try:
        epsilon, offset, rounds = norms.plan(norm, "reference", probed).detail
    except UnsupportedError:
        return None
    return None if offset else (stock_class(norm), epsilon, rounds)


def plan(layer: Any, backend: str, probed: Probed) -> Patch[FusedNorm | None]:
    stock = stock_class(layer)
    with probe.probing():
        patch = Patch(backend, _norm_variant(layer, probed))
    require_parameters(stock, parameters_of(build(stock, patch)))
    probe.once(probed, (stock, getattr(layer, "block_type", None)), _probe, layer, patch)
    return patch
