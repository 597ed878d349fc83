"""The gate: one launch for each pass, in which a program holds all the experts of a few tokens."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.matrices import DTYPES, describe
from hmc_kernels._backends.triton.route_scores import choose, scores_of, softmax_terms
from hmc_kernels._ops.route import Route, RouteBackward, RouteGradients, Routes
from hmc_kernels._reference.common import check_ids

_MOST_EXPERTS = 8192


@triton.jit
def _load(matrix, token, column, mask, other):
    at = token[:, None] * matrix.row_stride + column.to(tl.int64) * matrix.column_stride
    return tl.where(mask, numbers.widen(tl.load(matrix.data + at, mask, 0.0)), other)


@triton.jit
def _divisor(picked, ROUTING: tl.constexpr):
    """Also where the sum is below its floor. A NaN stays."""
    total = tl.sum(picked, 1, keep_dims=True) + ROUTING.epsilon
    floored = total < ROUTING.min_sum
    return tl.where(floored, ROUTING.min_sum, total), floored


@triton.jit
def _weigh(picked, ROUTING: tl.constexpr):
    if ROUTING.normalize:
        picked = picked / _divisor(picked, ROUTING)[0]
    return picked * ROUTING.scale


@triton.jit(do_not_specialize=["tokens"])
def _route(
    weights, indices, logits, bias, vision_bias, vision_mask, tokens,
    EXPERTS: tl.constexpr, ROUTING: tl.constexpr, CHOICE: tl.constexpr,
    TOKENS: tl.constexpr, GROUPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each of the GROUPS has LANES, of which the last may be padding. CHOICE is the dtype of score + bias."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    lane = tl.arange(0, GROUPS * LANES)[None, :]
    SIZE: tl.constexpr = EXPERTS // ROUTING.groups if GROUPS > 1 else EXPERTS
    expert = lane if SIZE == LANES else lane // LANES * SIZE + lane % LANES
    real, present = (lane % LANES < SIZE) & (expert < EXPERTS), (token < tokens)[:, None]
    z = _load(logits, token, expert, present & real, -float("inf"))
    top, mass = softmax_terms(z, ROUTING)
    scores = scores_of(z, top, mass, ROUTING, tl.float32)
    if ROUTING.select_on_logits:
        choice = z
    elif ROUTING.round_scores:
        choice = scores_of(z, top, mass, ROUTING, logits.data.dtype.element_ty)
    else:
        choice = scores
    steering = 0.0 if bias is None else numbers.widen(tl.load(bias + expert, real, 0.0))
    if vision_mask is not None:
        seen = tl.load(vision_mask + token[:, None], present, 0) != 0
        steering = tl.where(seen, numbers.widen(tl.load(vision_bias + expert, real, 0.0)), steering)
    slot = choose(numbers.rounded(choice + steering, CHOICE), real, ROUTING, CHOICE, GROUPS, LANES)
    at, chosen = token[:, None] * ROUTING.top_k + slot, present & (slot >= 0)
    numbers.store(weights + at, _weigh(tl.where(slot >= 0, scores, 0.0), ROUTING), chosen)
    tl.store(indices + at, expert, chosen)


@triton.jit(do_not_specialize=["tokens", "vocabulary"])
def _look_up(
    weights, indices, logits, table, token_ids, tokens, vocabulary,
    EXPERTS: tl.constexpr, ROUTING: tl.constexpr,
    TOKENS: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    lane, slot = tl.arange(0, LANES)[None, :], tl.arange(0, SLOTS)[None, :]
    present = (token < tokens)[:, None]
    used = present & (slot < ROUTING.top_k)
    word = tl.load(token_ids + token[:, None], present, 0).to(tl.int64)
    known = (word >= 0) & (word < vocabulary)
    tl.device_assert(known, "token id is out of range of the hash_table")
    at = word * table.row_stride + slot.to(tl.int64) * table.column_stride
    expert = tl.load(table.data + at, used & known, 0)
    valid = (expert >= 0) & (expert < EXPERTS)
    tl.device_assert(valid, "hash_table's expert id is out of range")
    expert = tl.where(valid, expert, 0)
    top, mass = softmax_terms(_load(logits, token, lane, present & (lane < EXPERTS), -float("inf")), ROUTING)
    picked = scores_of(_load(logits, token, expert, used, -float("inf")), top, mass, ROUTING, tl.float32)
    at = token[:, None] * ROUTING.top_k + slot
    numbers.store(weights + at, _weigh(picked, ROUTING), used)
    tl.store(indices + at, expert, used)


@triton.jit(do_not_specialize=["tokens"])
def _route_backward(
    out, grad, logits, indices, tokens,
    EXPERTS: tl.constexpr, ROUTING: tl.constexpr,
    TOKENS: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    lane, slot = tl.arange(0, LANES)[None, :], tl.arange(0, SLOTS)[None, :]
    present = (token < tokens)[:, None]
    used, real = present & (slot < ROUTING.top_k), present & (lane < EXPERTS)
    z = _load(logits, token, lane, real, -float("inf"))
    top, mass = softmax_terms(z, ROUTING)
    expert = tl.load(indices + token[:, None] * ROUTING.top_k + slot, used, -1).to(tl.int32)
    by_slot = _load(grad, token, slot, used, 0.0) * ROUTING.scale
    if ROUTING.normalize:
        picked = _load(logits, token, expert, (expert >= 0) & (expert < EXPERTS), -float("inf"))
        picked = scores_of(picked, top, mass, ROUTING, tl.float32)
        divisor, floored = _divisor(picked, ROUTING)
        # Dividing twice, because the divisor's square can underflow.
        shared = tl.where(floored, 0.0, tl.sum(by_slot * (picked / divisor), 1, keep_dims=True))
        by_slot = (by_slot - shared) / divisor
    total = tl.full((TOKENS, LANES), 0, tl.float32)
    for place in range(ROUTING.top_k):  # a token may name an expert twice
        named = tl.sum(tl.where(slot == place, expert, 0), 1, keep_dims=True)
        total += tl.where(
            lane == named, tl.sum(tl.where(slot == place, by_slot, 0.0), 1, keep_dims=True), 0.0
        )
    scores = scores_of(z, top, mass, ROUTING, tl.float32)
    if ROUTING.score == "softmax":
        total = (total - tl.sum(total * scores, 1, keep_dims=True)) * scores
    elif ROUTING.score == "sigmoid":
        total = total * scores * tl.sigmoid(-z)
    else:
        total = tl.where(scores == 0, 0.0, total * (tl.sigmoid(z) / (2 * scores)))
    numbers.store(out + token[:, None] * EXPERTS + lane, total, real)


def _launch(kernel: Any, logits: Tensor, lanes: int, *args: Any, **constants: Any) -> None:
    """Four warps take about a thousand logits."""
    together = max(1, (8192 if launch.properties(logits.device).interpreted else 1024) // lanes)
    grid, warps = (triton.cdiv(len(logits), together),), 4 if lanes <= 2048 else 16
    launch.launch(kernel, grid, *args, EXPERTS=logits.shape[1], TOKENS=together, num_warps=warps, **constants)


def route(call: Route, out: Routes) -> None:
    logits, routing, table, (tokens, experts) = call.logits, call.routing, call.hash_table, call.logits.shape
    first = (out.weights, out.indices, describe(logits))
    if table is not None and call.token_ids is not None:
        if logits.is_cpu:  # the interpreter skips a kernel's assertions
            check_ids("token id", call.token_ids, len(table))
            check_ids("hash_table's expert id", table[call.token_ids], experts)
        lanes, slots = triton.next_power_of_2(experts), triton.next_power_of_2(routing.top_k)
        rest = (describe(table), call.token_ids.contiguous(), tokens, len(table))
        sizes = {"LANES": lanes, "SLOTS": slots}
        _launch(_look_up, logits, lanes, *first, *rest, ROUTING=routing, **sizes, **launch.WITH_ASSERTIONS)
        return
    vision_bias, vision_mask = call.vision_bias, call.vision_mask
    if vision_bias is None or vision_mask is None:
        vision_bias = vision_mask = None
    steering = [t if t is None else t.contiguous() for t in (call.bias, vision_bias, vision_mask)]
    narrow = routing.round_scores and all(
        t is None or t.dtype == logits.dtype for t in (call.bias, vision_bias)
    )
    groups = routing.groups if routing._kept_groups < routing.groups else 1
    groups, lanes = triton.next_power_of_2(groups), triton.next_power_of_2(experts // groups)
    constants = {"CHOICE": DTYPES[logits.dtype] if narrow else tl.float32, "GROUPS": groups, "LANES": lanes}
    _launch(_route, logits, groups * lanes, *first, *steering, tokens, ROUTING=routing, **constants)


def route_backward(call: RouteBackward, out: RouteGradients) -> None:
    logits, routing = call.logits, call.routing
    lanes, slots = triton.next_power_of_2(logits.shape[1]), triton.next_power_of_2(routing.top_k)
    args = (out.grad_logits, describe(call.grad_weights), describe(logits), call.indices.contiguous())
    _launch(_route_backward, logits, lanes, *args, len(logits), ROUTING=routing, LANES=lanes, SLOTS=slots)


def unsupported_reason(call: Route | RouteBackward, out: object) -> str | None:
    if (experts := call.logits.shape[1]) > _MOST_EXPERTS:
        return f"its kernel takes at most {_MOST_EXPERTS} experts, not {experts}"
    return None


KERNELS = {
    Route.name: DeviceKernel(route, unsupported_reason),
    RouteBackward.name: DeviceKernel(route_backward, unsupported_reason),
}
