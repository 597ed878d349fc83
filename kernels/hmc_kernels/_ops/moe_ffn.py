"""The mixture-of-experts feed-forward operator."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, matmul_size, select
from hmc_kernels._layout import empty_gradient
from hmc_kernels._low_rank import LowRank, Updates, empty_factor_gradient
from hmc_kernels._ops.checks import FLOATS, QUANTIZABLE, check, check_rank, check_type
from hmc_kernels._ops.moe_checks import check_operands, check_stack
from hmc_kernels._ops.operator import Operator, compute_dtype, needs_gradient, require_kept
from hmc_kernels._options import Activation
from hmc_kernels._packed import ROWWISE, Packed, empty_mxfp8, from_layout

SWIGLU = Activation()


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SWIGLU,
    mxfp8: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Run each token through its experts, and sum the weighted results.

    x [T, H], indices and weights [T, K], gate_up [E, 2I, H], down [E, H, I] -> [T, H] in x's dtype.
    The optional biases are [E, 2I] and [E, H]. An activation without a gate has I in place of 2I.

    The stacks have x's dtype or float32, and may be transposed views: they are read where they lie. Under
    autocast, float32 stacks are multiplied in the autocast dtype. A token may name an expert twice. An index
    of E marks an unused slot, which adds nothing and gets a zero gradient, as does an expert with no tokens.
    T may be 0. Backward keeps the inputs and the projected rows [T * K, 2I].

    With `mxfp8`, both operands of every product, forward and backward, are rounded to E4M3 under ceil scales
    along the contracted axis, and the projected rows are kept in 8 bits. Rounding is straight-through.
    """
    check_rank("gate_up", gate_up, "E, 2I, H")
    check_rank("down", down, "E, H, I")
    return run_experts(
        x, indices, weights, gate_up, down, gate_up_bias, down_bias, activation, bool(mxfp8), backend
    )


def run_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    mxfp8: bool,
    backend: str,
    updates: Updates = (None, None),
) -> Tensor:
    """`moe_ffn`, in which either stack may be packed, and is then frozen, and may have a low-rank update.

    Updates are never rounded to MXFP8.
    """
    check_backend(backend)
    check_type("activation", activation, Activation)
    check_rank("x", x, "T, H", QUANTIZABLE if mxfp8 else FLOATS)
    (first, first_scales, first_layout), (second, second_scales, second_layout) = (
        _flatten(gate_up),
        _flatten(down),
    )
    dtype = compute_dtype(x, first if first_scales is None else second)
    cast = x if dtype == x.dtype else x.to(dtype)
    check_operands(cast, indices, weights, gate_up, down, gate_up_bias, down_bias, updates, activation)
    factors = [t for u in updates for t in ((None, None) if u is None else (u.inward, u.outward))]
    operands = (cast, indices, weights, first, second, gate_up_bias, down_bias, *factors)
    update_scales = [0.0 if update is None else float(update.scale) for update in updates]
    packing = (first_scales, second_scales, first_layout + second_layout, update_scales, mxfp8)
    y = _forward(*operands, *packing, needs_gradient(*operands), backend, activation)[0]
    return y if dtype == x.dtype else y.to(x.dtype)


def _flatten(stack: Tensor | Packed) -> tuple[Tensor, Tensor | None, list[int]]:
    if isinstance(stack, Packed):
        return stack.codes.detach() if stack.codes.requires_grad else stack.codes, stack.scales, stack.layout
    return stack, None, [0, 0, 0]


def _unflatten(args: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """An operator's operands with stacks and updates whole again, and its arguments from `mxfp8` on."""
    operands, factors = list(args[:_FIRST_FACTOR]), args[_FIRST_FACTOR:_COUNT]
    gate_up_scales, down_scales, layouts, update_scales = args[_COUNT : _COUNT + 4]
    if gate_up_scales is not None:
        operands[3] = from_layout(operands[3], gate_up_scales, layouts[:3])
    if down_scales is not None:
        operands[4] = from_layout(operands[4], down_scales, layouts[3:])
    parts = zip(factors[::2], factors[1::2], update_scales, strict=True)
    operands.append(tuple(None if part[0] is None else LowRank(*part) for part in parts))
    return operands, args[_COUNT + 4 :]


def _select(backend: str, operands: list[Any], mxfp8: bool) -> ModuleType:
    """Where values are decoded or rounded on the way in, no matmul would repay doing that in torch."""
    x, indices, _, gate_up, down = operands[:5]
    coded = mxfp8 or isinstance(gate_up, Packed) or isinstance(down, Packed)
    return select(backend, x, None if coded else matmul_size(indices.numel(), gate_up.shape[0]))


def _empty_kept(operands: list[Any], mxfp8: bool) -> list[Tensor]:
    """Room for all that backward needs: the projected rows, or their codes and scales, and narrow rows."""
    x, shape = operands[0], (operands[1].numel(), operands[3].shape[1])
    dtype = torch.promote_types(x.dtype, torch.float32)
    narrow = [x.new_empty(shape[0], update.inward.shape[1], dtype=dtype) for update in operands[-1] if update]
    return (empty_mxfp8(x, shape, ROWWISE) if mxfp8 else [x.new_empty(shape)]) + narrow


def _hand_out(kept: list[Tensor], updates: Updates) -> Any:
    """Gives each update its narrow rows, which come last, and returns the projected rows."""
    rest = list(kept)
    for update in filter(None, reversed(updates)):
        update.narrow = rest.pop() if rest else None
    return Packed(rest[0], rest[1], ROWWISE) if len(rest) == 2 else next(iter(rest), None)


def _run(*args: Any) -> list[Tensor]:
    operands, (mxfp8, keep, backend, activation) = _unflatten(args)
    kept = _empty_kept(operands, mxfp8) if keep else []
    projected = _hand_out(kept, operands[-1])
    return [_select(backend, operands, mxfp8).moe_ffn(*operands, mxfp8, projected, activation), *kept]


def _fake(*args: Any) -> list[Tensor]:
    operands, (mxfp8, keep, _, _) = _unflatten(args)
    return [operands[0].new_empty(operands[0].shape), *(_empty_kept(operands, mxfp8) if keep else [])]


def _run_backward(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
    operands, (mxfp8, wanted, backend, activation) = _unflatten(args)
    check_operands(*operands, activation)  # type: ignore[call-arg]  # parameters can be replaced between the passes
    x, indices, _, gate_up = operands[:4]
    projected, slots = _hand_out(kept, operands[-1]), indices.numel()
    check_stack("the kept rows", projected, "T * K, 2I", (slots, gate_up.shape[1]), x, (x.dtype,))
    for update in filter(None, operands[-1]):
        check("the narrow rows", update.narrow, "T * K, rank", (slots, update.inward.shape[1]), x, FLOATS[2:])
    chosen = _select(backend, operands, mxfp8)
    grads = _empty_gradients(args[:_COUNT], wanted, chosen.new_empty)
    chosen.moe_ffn_backward(grad, projected, *operands, mxfp8, activation, grads)
    return [tensor for tensor in grads if tensor is not None]


def _fake_backward(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
    _, (_, wanted, _, _) = _unflatten(args)
    return [grad for grad in _empty_gradients(args[:_COUNT], wanted, Tensor.new_empty) if grad is not None]


def _empty_gradients(
    tensors: tuple[Tensor, ...], wanted: list[bool], new_empty: Callable[..., Tensor]
) -> list[Tensor | None]:
    def empty(place: int, tensor: Tensor) -> Tensor:
        if place >= _FIRST_FACTOR:
            return empty_factor_gradient(tensor)
        return empty_gradient(tensor, new_empty) if tensor.ndim == 3 else tensor.new_empty(tensor.shape)

    return [empty(place, tensors[place]) if needed else None for place, needed in enumerate(wanted)]


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> None:
    *tensors, layouts, update_scales, mxfp8, _, backend, activation = args
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *outputs[1:])
    ctx.settings = (layouts, update_scales, mxfp8, backend, activation)


def _differentiate(ctx: Any, output_grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if output_grads[0] is None:
        return ()
    saved, (*settings, backend, activation) = ctx.saved_tensors, ctx.settings
    tensors, kept = saved[: _COUNT + 2], list(saved[_COUNT + 2 :])
    require_kept(kept, "moe_ffn")
    wanted = list(ctx.needs_input_grad[:_COUNT])
    grads = iter(_backward(output_grads[0], kept, *tensors, *settings, wanted, backend, activation))
    return tuple(next(grads) if needed else None for needed in wanted)


_FIRST_FACTOR, _COUNT = 7, 11  # of the operands that come before the scales
_OPERANDS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? gate_up_inward, Tensor? gate_up_outward, Tensor? down_inward, "
    "Tensor? down_outward, Tensor? gate_up_scales, Tensor? down_scales, int[] layouts, "
    "float[] update_scales, bool mxfp8"
)
_forward = Operator("moe_ffn", f"{_OPERANDS}, bool keep, str backend", Activation, "Tensor[]", _run, _fake)
_backward = Operator(
    "moe_ffn_backward",
    f"Tensor grad, Tensor[] kept, {_OPERANDS}, bool[] wanted, str backend",
    Activation,
    "Tensor[]",
    _run_backward,
    _fake_backward,
)
_forward.register_autograd(_save, _differentiate)
