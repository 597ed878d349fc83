"""Layers of linear attention: their projections are called as they are, and one operator does the rest."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.utils.deprecation import deprecate_kwarg

from hmc_kernels import Recurrence
from hmc_kernels._interface import LinearAttention, next_conv_state
from hmc_patches.compat.transformers import has_kernel_package, without_fallback_notices
from hmc_patches.core import probe
from hmc_patches.core.children import can_fuse
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import require_parameters, restating
from hmc_patches.core.state import (
    Forward,
    Patch,
    Probed,
    UnsupportedError,
    is_fused,
    make,
    tensor_unsupported_reason,
    warn_stock,
)
from hmc_patches.core.swap import base_layer_of, stock_class, swappable_row, unwrapped
from hmc_patches.families.architectures import RECURRENT
from hmc_patches.modules.sparse.common import checked_offsets

_PROBE_HIDDEN, _PROBE_TOKENS = 8, 6
_SILU = ("silu", "swish")
#: Runs a call that has no states yet, on a layer's part of a cache.
Scan = Callable[[LinearAttention, Any, int, str], Tensor]
_has_kernel_package = torch.compiler.assume_constant_result(has_kernel_package)


def recognises(module: nn.Module) -> bool:
    name = type(module).__name__
    return name in RECURRENT or name.endswith(("GatedDeltaNet", "DeltaAttention", "Mamba2Mixer"))


def _delta_operands(layer: Any, mixed: Tensor, gate: Tensor, b: Tensor, a: Tensor) -> dict[str, Any]:
    log_decay = -layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)
    return {"x": mixed, "gate": gate, "beta": b.sigmoid(), "log_decay": log_decay}


def _qwen3_5(layer: Any, x: Tensor) -> dict[str, Any]:
    return _delta_operands(
        layer, layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    )


def _qwen3_next(layer: Any, x: Tensor) -> dict[str, Any]:
    q, k, v, gate, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return _delta_operands(
        layer, torch.cat([part.flatten(2) for part in (q, k, v)], 2), gate.flatten(2), b, a
    )


def _forget(gate: Any, x: Tensor) -> Tensor:
    """Kimi's spells softplus out, which keeps four more tensors and has no gradient above 88."""
    spelled_out = hasattr(gate, "f_a_proj") and getattr(gate, "safe_gate_lower_bound", None) is None
    if not (spelled_out and can_fuse(gate, x, "forget_gate")):
        return gate(x)
    steps = functional.softplus(gate.f_b_proj(gate.f_a_proj(x)).float() + gate.dt_bias.float())
    return steps.unflatten(2, (gate.num_heads, -1)) * -gate.A_log.float().exp().view(-1, 1)


def _kimi(layer: Any, x: Tensor) -> dict[str, Any]:
    return {
        "x": torch.cat((layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)), 2),
        "log_decay": _forget(layer.forget_gate, x),
        "beta": layer.b_proj(x).sigmoid(),
        "gate": layer.g_proj(x) if hasattr(layer, "g_proj") else layer.g_b_proj(layer.g_a_proj(x)),
    }


def _mamba2(layer: Any, x: Tensor, limited: int) -> dict[str, Any]:
    """transformers limits the time step only of those first tokens that it takes in chunks."""
    gate, mixed, steps = layer.in_proj(x).split([layer.intermediate_size, layer.conv_dim, layer.num_heads], 2)
    steps = functional.softplus(steps + layer.dt_bias.to(steps.dtype))
    if limited and tuple(layer.time_step_limit) != (0, torch.inf):
        steps = torch.cat((steps[:, :limited].clamp(*layer.time_step_limit), steps[:, limited:]), 1)
    log_decay = -layer.A_log.float().exp() * steps.float()
    return {"x": mixed, "gate": gate, "beta": steps, "log_decay": log_decay, "skip": layer.D}


_DELTA_FORMS = {"qwen3_5": _qwen3_5, "qwen3_next": _qwen3_next, "kimi": _kimi}


def _ends(form: str) -> tuple[str, str]:
    """The names of the norm and of the last projection."""
    return ("o_norm", "o_proj") if form == "kimi" else ("norm", "out_proj")


def _recurrence(layer: Any, form: str, norm: Any) -> Recurrence:
    if form == "mamba2":
        rule, heads, width = form, layer.n_groups, layer.ssm_state_size
    elif form == "kimi":
        rule, heads, width = "delta", layer.num_heads, layer.head_dim
    else:
        rule, heads, width = "delta", layer.num_k_heads, layer.head_k_dim
    gate = "sigmoid" if getattr(norm, "activation", None) == "sigmoid" else "silu"
    epsilon = 0.0 if norm is None else norm.variance_epsilon
    return make(Recurrence, rule=rule, key_heads=heads, key_width=width, gate_function=gate, epsilon=epsilon)


def _starts(x: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """Where packed examples start, from either form in which transformers takes that."""
    batch, tokens = x.shape[:2]
    if (examples := arguments.get("seq_idx")) is not None:
        if examples.shape != (batch, tokens):
            raise ValueError(
                f"seq_idx has shape {list(examples.shape)}, but must be [B, T] = {[batch, tokens]}"
            )
    elif (offsets := arguments.get("cu_seq_lens_q")) is not None:
        offsets = checked_offsets(offsets, batch * tokens)
        numbers = torch.arange(batch * tokens, device=offsets.device)
        examples = torch.searchsorted(offsets, numbers, right=True).view(batch, tokens)
    else:
        return None
    return (examples.diff(dim=1, prepend=examples[:, :1]) != 0).to(x.device)


def _in_chunks(cache: Any, index: int, tokens: int) -> int:
    """How many tokens come before those after each of which the cache wants a state."""
    if cache is None:
        return tokens
    if tokens == 1 and cache.get_recurrent_state(index) is not None:
        return 0
    return max(0, tokens - cache.get_recurrent_states_to_keep(index))


def _scan(call: LinearAttention, cache: Any, index: int, backend: str) -> Tensor:
    if cache is None:
        return call.apply(backend).y
    tokens, width = call.x.shape[1], call.conv_weight.shape[1]
    state, conv_state = cache.get_recurrent_state(index), cache.get_conv_state(index)
    if state is not None:  # the cache is about to overwrite what backward would read
        state = state.to(torch.promote_types(call.x.dtype, torch.float32), copy=torch.is_grad_enabled())
        conv_state = conv_state.clone()
    ends = range(max(1, _in_chunks(cache, index, tokens)), tokens + 1)
    cache.update_conv_state(call.x.mT, index, conv_kernel_size=width)
    outputs, states = [], []
    for start, end in zip((0, *ends), ends, strict=False):
        piece = call if len(ends) == 1 else call.tokens(slice(start, end))
        out = replace(piece, state=state, conv_state=conv_state, returns_state=True).apply(backend)
        outputs.append(out.y)
        states.append(state := out.final_state)
        conv_state = next_conv_state(piece.x, conv_state, width) if end < tokens else None
    cache.update_recurrent_state(states if len(states) > 1 else state, index)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def run(
    layer: Any,
    patch: Patch[str],
    x: Tensor,
    cache: Any,
    mask: Tensor | None,
    arguments: Mapping[str, Any],
    in_chunks: int | None = None,
    scan: Scan = _scan,
) -> Tensor:
    form, dtype = patch.detail, x.dtype
    if mask is not None:
        x = (x * mask[:, :, None]).to(dtype)
    if form == "mamba2":
        in_chunks = _in_chunks(cache, layer.layer_idx, x.shape[1]) if in_chunks is None else in_chunks
        operands = _mamba2(layer, x, in_chunks)
        operands["mask"] = None if mask is None else mask.bool()
    else:
        operands = _DELTA_FORMS[form](layer, x)
    norm, project = (getattr(layer, name) for name in _ends(form))
    fuses, gate = can_fuse(norm, x, "gated_norm"), operands.pop("gate")
    call = LinearAttention(
        **operands,
        conv_weight=layer.conv1d.weight[:, 0],
        conv_bias=layer.conv1d.bias,
        gate=gate if fuses else None,
        norm_weight=norm.weight if fuses else None,
        starts=_starts(x, arguments),
        recurrence=_recurrence(layer, form, norm if fuses else None),
    )
    backend = patch.backend if is_fused(call.name, patch.backend, call.x) else "reference"  # and no warning
    y = scan(call, cache, layer.layer_idx, backend)
    if not fuses:  # it is given the shapes that stock gives it
        shapes = {"mamba2": y.shape, "kimi": (*y.shape[:2], -1, call.norm_width)}
        shape = shapes.get(form, (-1, call.norm_width))
        y = norm(y.reshape(shape), gate.reshape(shape)).reshape(y.shape)
    return project(y.to(dtype) if form == "mamba2" else y)


def _package(form: str) -> str:
    return "mamba_ssm" if form == "mamba2" else "fla"


def unsupported_reason(layer: Any) -> str | None:
    tensors = (*layer.named_parameters(recurse=False), ("conv1d.weight", layer.conv1d.weight))
    return next(filter(None, (tensor_unsupported_reason(*named) for named in tensors)), None)


def remark(layer: Any, patch: Patch[str]) -> str | None:
    package, device = _package(patch.detail), layer.conv1d.weight.device.type
    return (
        f"transformers' own code runs, on {package}'s kernels"
        if has_kernel_package(package, device)
        else None
    )


def _is_faster(patch: Patch[str], x: Tensor, cache: Any) -> bool:
    """For one new token, stock's few operators beat the reference's."""
    if not x.numel() or _has_kernel_package(_package(patch.detail), x.device.type):
        return False
    return x.shape[1] > 1 or cache is None or is_fused(LinearAttention.name, patch.backend, x)


def build(stock: ModuleClass, patch: Patch[str]) -> Forward:
    @force_accelerate_hooks("conv1d")
    def fused(self: nn.Module, x: Tensor, cache: Any, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
        return run(self, patch, x, cache, mask, kwargs)

    @deprecate_kwarg("cache_params", "5.40.0", new_name="cache")
    def forward(
        self: nn.Module, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        if reason := unsupported_reason(self):
            warn_stock(self, reason)
        elif _is_faster(patch, hidden_states, cache):
            return fused(self, hidden_states, cache, attention_mask, kwargs)
        return stock.forward(self, hidden_states, cache, attention_mask, **kwargs)

    return restating(stock, forward)


def _stand_in(module: Any, form: str) -> Any:
    """It has the module's heads and widths, but narrow inputs and no last projection."""

    def linear(name: str, like: Any) -> nn.Module:
        inputs = like.in_features if name in ("f_b_proj", "g_b_proj") else _PROBE_HIDDEN
        return probe.randomized(nn.Linear(inputs, like.out_features, device="meta"), probe.draw_like)

    def draw(name: str, tensor: Tensor) -> Tensor:
        if name in ("A_log", "dt_bias"):  # a slow decay, so that the state shows
            return (0.3 * torch.randn(tensor.shape, dtype=torch.float32) - 1).requires_grad_()
        return probe.draw_like(name, tensor)

    def narrowed(parent: nn.Module) -> Any:
        children = {
            name: linear(name, base_layer_of(child)) if "proj" in name else narrowed(unwrapped(child))
            for name, child in parent.named_children()
        }
        return probe.randomized(parent, draw, children)

    small = narrowed(module)
    setattr(small, _ends(form)[1], last := nn.Identity())
    vars(last).update(weight=None, bias=None)  # Mamba-2 offers them to a kernel that a CPU does not have
    small.layer_idx, small.chunk_size = 0, 4
    return small


def _probe(module: nn.Module, form: str) -> None:
    small, x = _stand_in(module, form), probe.random(2, _PROBE_TOKENS, _PROBE_HIDDEN)
    mask = torch.arange(_PROBE_TOKENS) >= torch.tensor([[0], [2]])

    def outputs(forward: Forward) -> list[Tensor]:
        (cache := DynamicCache()).layers.append(layer := LinearAttentionLayer())
        with torch.no_grad():
            steps = [forward(piece, cache, None) for piece in x.split([2, 1, _PROBE_TOKENS - 3], 1)]
        states = (layer.conv_states[0], layer.recurrent_states[0], layer.get_seq_length()[None].float())
        return [y.flatten(1) if y.ndim > 1 else y for y in (forward(x, None, mask), *steps, *states)]

    ours = functools.partial(run, small, Patch("reference", form), arguments={})
    with without_fallback_notices():
        probe.compare(small, lambda: outputs(small.forward), lambda: outputs(ours), [x])


def plan(module: Any, backend: str, probed: Probed) -> Patch[str]:
    stock, form = stock_class(module), swappable_row(module, RECURRENT).form
    require_parameters(stock, ["hidden_states", "cache", "attention_mask", "kwargs"])
    with probe.probing():
        if reason := unsupported_reason(module):
            raise UnsupportedError(reason)
        norm = unwrapped(getattr(module, _ends(form)[0]))
        if module.activation not in _SILU:
            raise UnsupportedError(f"its convolution is followed by {module.activation}, and not by SiLU")
        switches = [
            (name, value)
            for part in (module, norm, getattr(module, "forget_gate", norm))
            for name, value in vars(part).items()
            if isinstance(value, int | float | str | tuple) and name not in ("layer_idx", "training")
        ]
    probe.once(probed, (stock, *switches), _probe, module, form)
    return Patch(backend, form)
