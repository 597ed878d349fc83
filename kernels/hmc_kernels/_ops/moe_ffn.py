"""The mixture-of-experts feed-forward operator."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, matmul_size, select
from hmc_kernels._layout import empty_gradient
from hmc_kernels._ops.checks import FLOATS, INTEGERS, QUANTIZABLE, check, check_packed, check_rank, check_type
from hmc_kernels._ops.operator import Operator, compute_dtype, needs_gradient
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
) -> Tensor:
    """`moe_ffn`, in which either stack may also be packed, and is then frozen."""
    check_backend(backend)
    check_type("activation", activation, Activation)
    check_rank("x", x, "T, H", QUANTIZABLE if mxfp8 else FLOATS)
    (first, first_scales, first_layout), (second, second_scales, second_layout) = (
        _flatten(gate_up),
        _flatten(down),
    )
    dtype = compute_dtype(x, first if first_scales is None else second)
    cast = x if dtype == x.dtype else x.to(dtype)
    _check(cast, indices, weights, gate_up, down, gate_up_bias, down_bias, activation)
    operands = (cast, indices, weights, first, second, gate_up_bias, down_bias)
    packing = (first_scales, second_scales, first_layout + second_layout, mxfp8)
    y = _forward(*operands, *packing, needs_gradient(*operands), backend, activation)[0]
    return y if dtype == x.dtype else y.to(x.dtype)


def _flatten(stack: Tensor | Packed) -> tuple[Tensor, Tensor | None, list[int]]:
    if isinstance(stack, Packed):
        return stack.codes.detach() if stack.codes.requires_grad else stack.codes, stack.scales, stack.layout
    return stack, None, [0, 0, 0]


def _unflatten(args: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """An operator's operands with their stacks whole again, and its arguments from `mxfp8` on."""
    operands, (gate_up_scales, down_scales, layouts) = list(args[:_COUNT]), args[_COUNT : _COUNT + 3]
    if gate_up_scales is not None:
        operands[3] = from_layout(operands[3], gate_up_scales, layouts[:3])
    if down_scales is not None:
        operands[4] = from_layout(operands[4], down_scales, layouts[3:])
    return operands, args[_COUNT + 3 :]


def _check_stack(
    name: str,
    stack: Tensor | Packed,
    letters: str,
    shape: tuple[int, ...],
    x: Tensor,
    dtypes: tuple[torch.dtype, ...],
) -> None:
    if not isinstance(stack, Packed):
        return check(name, stack, letters, shape, x, dtypes)
    check_packed(name, stack, x)
    if stack.shape != shape:
        raise ValueError(f"{name} has shape {list(stack.shape)}, but must be [{letters}] = {list(shape)}")


def _check(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> None:
    stored = (x.dtype, torch.float32)
    check_rank("indices", indices, "T, K", INTEGERS)
    (tokens, hidden), top_k, (experts, _, width) = x.shape, indices.shape[1], down.shape
    if 0 in (hidden, top_k, experts, width):
        raise ValueError(f"only T may be 0, but H, K, E, I are {hidden}, {top_k}, {experts}, {width}")
    projected, letters = activation._inputs * width, "2I" if activation._inputs == 2 else "I"
    check("indices", indices, "T, K", (tokens, top_k), x, INTEGERS)
    check("weights", weights, "T, K", (tokens, top_k), x, FLOATS if x.dtype == torch.float64 else FLOATS[:3])
    _check_stack("down", down, "E, H, I", (experts, hidden, width), x, stored)
    _check_stack("gate_up", gate_up, f"E, {letters}, H", (experts, projected, hidden), x, stored)
    if gate_up_bias is not None:
        check("gate_up_bias", gate_up_bias, f"E, {letters}", (experts, projected), x, stored)
    if down_bias is not None:
        check("down_bias", down_bias, "E, H", (experts, hidden), x, stored)


def _select(backend: str, operands: list[Any], mxfp8: bool) -> ModuleType:
    """Where values are decoded or rounded on the way in, no matmul would repay doing that in torch."""
    x, indices, _, gate_up, down = operands[:5]
    coded = mxfp8 or isinstance(gate_up, Packed) or isinstance(down, Packed)
    return select(backend, x, None if coded else matmul_size(indices.numel(), gate_up.shape[0]))


def _empty_kept(operands: list[Any], mxfp8: bool) -> list[Tensor]:
    """Room for the projected rows, which are all that backward needs: their values, or codes and scales."""
    x, shape = operands[0], (operands[1].numel(), operands[3].shape[1])
    return empty_mxfp8(x, shape, ROWWISE) if mxfp8 else [x.new_empty(shape)]


def _whole(kept: list[Tensor]) -> Tensor | Packed | None:
    return Packed(kept[0], kept[1], ROWWISE) if len(kept) == 2 else next(iter(kept), None)


def _run(*args: Any) -> list[Tensor]:
    operands, (mxfp8, keep, backend, activation) = _unflatten(args)
    kept = _empty_kept(operands, mxfp8) if keep else []
    return [_select(backend, operands, mxfp8).moe_ffn(*operands, mxfp8, _whole(kept), activation), *kept]


def _fake(*args: Any) -> list[Tensor]:
    operands, (mxfp8, keep, _, _) = _unflatten(args)
    return [operands[0].new_empty(operands[0].shape), *(_empty_kept(operands, mxfp8) if keep else [])]


def _run_backward(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
    operands, (mxfp8, wanted, backend, activation) = _unflatten(args)
    _check(*operands, activation)  # type: ignore[call-arg]  # parameters can be replaced between the two passes
    x, indices, _, gate_up = operands[:4]
    projected: Any = _whole(kept)
    _check_stack("the kept rows", projected, "T * K, 2I", (indices.numel(), gate_up.shape[1]), x, (x.dtype,))
    chosen = _select(backend, operands, mxfp8)
    grads = _empty_gradients(operands, wanted, chosen.new_empty)
    chosen.moe_ffn_backward(grad, projected, *operands, mxfp8, activation, grads)
    return [tensor for tensor in grads if tensor is not None]


def _fake_backward(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
    operands, (_, wanted, _, _) = _unflatten(args)
    return [tensor for tensor in _empty_gradients(operands, wanted, Tensor.new_empty) if tensor is not None]


def _empty_gradients(
    operands: list[Tensor], wanted: list[bool], new_empty: Callable[..., Tensor]
) -> list[Tensor | None]:
    return [
        None
        if not needed
        else empty_gradient(tensor, new_empty)
        if tensor.ndim == 3
        else tensor.new_empty(tensor.shape)
        for tensor, needed in zip(operands, wanted, strict=True)
    ]


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> None:
    *tensors, layouts, mxfp8, _, backend, activation = args
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *outputs[1:])
    ctx.settings = (layouts, mxfp8, backend, activation)


def _differentiate(ctx: Any, output_grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if output_grads[0] is None:
        return ()
    saved, (layouts, mxfp8, backend, activation) = ctx.saved_tensors, ctx.settings
    tensors, kept = saved[: _COUNT + 2], list(saved[_COUNT + 2 :])
    wanted = list(ctx.needs_input_grad[:_COUNT])
    grads = iter(_backward(output_grads[0], kept, *tensors, layouts, mxfp8, wanted, backend, activation))
    return tuple(next(grads) if needed else None for needed in wanted)


_COUNT = 7  # of the operands that come before the scales
_OPERANDS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? gate_up_scales, Tensor? down_scales, int[] layouts, bool mxfp8"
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
