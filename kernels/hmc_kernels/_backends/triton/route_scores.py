"""The gate's scores, and its choice among them. A logit of minus infinity has a score of 0."""

import triton
import triton.language as tl

from hmc_kernels._backends.triton import numbers

_LOWEST = tl.constexpr(-(2**31) + 1)  # below the key of any number


@triton.jit
def softmax_terms(z, ROUTING: tl.constexpr):
    """Each row's largest logit and its sum of exponentials, if the scores need them."""
    if ROUTING.score == "softmax":
        top = tl.max(z, 1, keep_dims=True)
        return top, tl.sum(tl.exp(z - top), 1, keep_dims=True)
    else:
        return 0.0, 1.0


@triton.jit
def scores_of(z, top, mass, ROUTING: tl.constexpr, dtype: tl.constexpr):
    """In float32, with each step rounded as a gate that works in `dtype` rounds it."""
    if ROUTING.score == "softmax":
        scores = tl.exp(z - top) / mass
    elif ROUTING.score == "sigmoid":
        scores = tl.sigmoid(z)
    else:
        power = tl.exp(z)
        total = 1 + power
        # The quotient undoes the rounding of the sum, which would otherwise swallow a small power.
        softplus = tl.where(total == 1, power, tl.log(total) * (power / (total - 1)))
        scores = tl.sqrt_rn(numbers.rounded(tl.where(z > 20, z, softplus), dtype))
    return numbers.rounded(scores, dtype)


@triton.jit
def _places(values, real, COUNT: tl.constexpr):
    """Each value's place among its row's COUNT largest, or -1. NaN comes first, and ties in their order."""
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # as the values are ordered, with one zero
    keys = tl.where(real, tl.where(values == values, keys, 0x7FFFFFFF), _LOWEST)
    lane = tl.arange(0, values.shape[1])[None, :]
    places = tl.full(values.shape, -1, tl.int32)
    for place in range(COUNT):
        best = keys == tl.max(keys, 1, keep_dims=True)
        best = lane == tl.min(tl.where(best, lane, values.shape[1]), 1, keep_dims=True)
        places, keys = tl.where(best, place, places), tl.where(best, _LOWEST, keys)
    return places


@triton.jit
def choose(
    choice, real, ROUTING: tl.constexpr, CHOICE: tl.constexpr, GROUPS: tl.constexpr, LANES: tl.constexpr
):
    """choice [tokens, GROUPS * LANES] -> the slot that each expert takes, or -1."""
    if GROUPS > 1:
        TOKENS: tl.constexpr = choice.shape[0]
        runs = choice.reshape(TOKENS * GROUPS, LANES)
        inside = real.broadcast_to(TOKENS, GROUPS * LANES).reshape(TOKENS * GROUPS, LANES)
        ratings = tl.sum(tl.where(_places(runs, inside, ROUTING.group_top) >= 0, runs, 0.0), 1)
        ratings = numbers.rounded(ratings, CHOICE).reshape(TOKENS, GROUPS)
        kept = _places(ratings, tl.arange(0, GROUPS)[None, :] < ROUTING.groups, ROUTING.top_groups) >= 0
        fill = numbers.rounded(tl.full((1, 1), ROUTING.group_fill, tl.float32), CHOICE)
        choice = tl.where(kept.reshape(TOKENS * GROUPS, 1), runs, fill).reshape(TOKENS, GROUPS * LANES)
    return _places(choice, real, ROUTING.top_k)
