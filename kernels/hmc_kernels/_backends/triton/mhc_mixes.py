"""From the projection of the streams to pre, post and comb, and back. All of it is float32.

A program sees the same values as [tokens, mixes] and as [tokens, n, n]. It goes from one to the other through
memory, with a barrier between its stores and its loads.
"""

import triton
import triton.language as tl

from hmc_kernels._backends.triton.mhc_streams import SPAN, inverse_rms_of, own_tokens


@triton.jit
def _logits(inputs, row, there, mix, real, PART: tl.constexpr, SIZES: tl.constexpr):
    """`row` points into the cache."""
    normed = tl.load(row + mix, there & real, 0.0) * tl.load(row + SIZES.mixes, there, 0.0)
    return normed * tl.load(inputs.alpha + PART) + tl.load(inputs.bias + mix, real, 0.0)


@triton.jit
def _cells(N: tl.constexpr):
    """[1, n, n], padded: each cell's place in comb, and whether its row and its column exist."""
    lane = tl.arange(0, triton.next_power_of_2(N))
    source, target = lane[None, :, None], lane[None, None, :]
    return source * N + target, source < N, target < N


@triton.jit
def _start(logits, rows, columns, MIXING: tl.constexpr):
    """The softmax of each row, and the matrix with which Sinkhorn's iteration starts."""
    if MIXING.clamp_min is not None:
        logits = tl.where(logits < MIXING.clamp_min, MIXING.clamp_min, logits)
    if MIXING.clamp_max is not None:
        logits = tl.where(logits > MIXING.clamp_max, MIXING.clamp_max, logits)
    logits = tl.where(columns, logits, float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    shares = powers / tl.sum(powers, 2, keep_dims=True)
    return shares, tl.where(rows & columns, shares + MIXING.epsilon, 0.0)


@triton.jit
def _step(matrix, AXIS: tl.constexpr, addend):
    """Its result and its divisor. `addend` is epsilon, and 1 where there is only padding to divide."""
    divisor = tl.sum(matrix, AXIS, keep_dims=True) + addend
    return matrix / divisor, divisor


@triton.jit
def _step_backward(grad, result, divisor, AXIS: tl.constexpr):
    return (grad - tl.sum(grad * result, AXIS, keep_dims=True)) / divisor


@triton.jit(do_not_specialize=["tokens"])
def mix(
    inputs, tokens, sums, squares, outputs, SIZES: tl.constexpr, MIXING: tl.constexpr, TOKENS: tl.constexpr
):
    """`sums` and `squares` are the projection and the squares of the streams, for each span of columns."""
    N: tl.constexpr = SIZES.streams
    SPANS: tl.constexpr = (SIZES.hidden + SPAN - 1) // SPAN
    token, there = own_tokens(tokens, TOKENS)
    lane, row = tl.arange(0, SIZES.lanes)[None, :], outputs.cache + token * (SIZES.mixes + 1)
    projected, square = tl.full((TOKENS, SIZES.lanes), 0, tl.float32), tl.full((TOKENS, 1), 0, tl.float32)
    for span in range(SPANS):
        projected += tl.load(sums + (token * SPANS + span) * SIZES.lanes + lane, there, 0.0)
        square += tl.load(squares + token * SPANS + span, there, 0.0)
    tl.store(row + lane, projected, there & (lane < SIZES.mixes))
    tl.store(row + SIZES.mixes, inverse_rms_of(square, N * SIZES.hidden, MIXING), there)
    tl.debug_barrier()

    stream = tl.arange(0, triton.next_power_of_2(N))[None, :]
    place, real = token * N + stream, stream < N
    if outputs.pre is not None:
        gate = tl.sigmoid(_logits(inputs, row, there, stream, real, 0, SIZES))
        tl.store(outputs.pre + place, gate + MIXING.epsilon, there & real)
    if outputs.post is not None:
        gate = tl.sigmoid(_logits(inputs, row, there, N + stream, real, 1, SIZES))
        tl.store(outputs.post + place, gate * MIXING.post_scale + MIXING.post_epsilon, there & real)
    if outputs.comb is not None:
        cell, rows, columns = _cells(N)
        logits = _logits(inputs, row[:, :, None], there[:, :, None], 2 * N + cell, rows & columns, 2, SIZES)
        by_row, by_column = tl.where(rows, MIXING.epsilon, 1.0), tl.where(columns, MIXING.epsilon, 1.0)
        comb = _step(_start(logits, rows, columns, MIXING)[1], 1, by_column)[0]
        for _ in range(MIXING.iterations - 1):
            comb = _step(_step(comb, 2, by_row)[0], 1, by_column)[0]
        tl.store(outputs.comb + token[:, :, None] * (N * N) + cell, comb, there[:, :, None] & rows & columns)


@triton.jit
def _comb_backward(inputs, row, token, there, grad_comb, trail, SIZES: tl.constexpr, MIXING: tl.constexpr):
    """The gradient of comb's logits. The iteration runs again, and leaves each round's input in `trail`."""
    N: tl.constexpr = SIZES.streams
    ROUNDS: tl.constexpr = MIXING.iterations - 1
    cell, rows, columns = _cells(N)
    live, trail = there & rows & columns, trail + token * (ROUNDS * N * N) + cell
    logits = _logits(inputs, row, there, 2 * N + cell, rows & columns, 2, SIZES)
    by_row, by_column = tl.where(rows, MIXING.epsilon, 1.0), tl.where(columns, MIXING.epsilon, 1.0)
    shares, start = _start(logits, rows, columns, MIXING)
    first, first_divisor = _step(start, 1, by_column)
    comb = first
    for turn in range(ROUNDS):
        tl.store(trail + turn * (N * N), comb, live)
        comb = _step(_step(comb, 2, by_row)[0], 1, by_column)[0]
    tl.debug_barrier()
    grad = tl.load(grad_comb + token * (N * N) + cell, live, 0.0)
    for turn in range(ROUNDS - 1, -1, -1):
        half, row_divisor = _step(tl.load(trail + turn * (N * N), live, 0.0), 2, by_row)
        whole, column_divisor = _step(half, 1, by_column)
        grad = _step_backward(_step_backward(grad, whole, column_divisor, 1), half, row_divisor, 2)
    grad = _step_backward(grad, first, first_divisor, 1)
    grad = shares * (grad - tl.sum(grad * shares, 2, keep_dims=True))
    if MIXING.clamp_min is not None:
        grad = tl.where(logits < MIXING.clamp_min, 0.0, grad)
    if MIXING.clamp_max is not None:
        grad = tl.where(logits > MIXING.clamp_max, 0.0, grad)
    return grad, cell, live


@triton.jit(do_not_specialize=["tokens"])
def mix_backward(
    inputs, tokens, cache, given, work, grad_bias, grad_alpha,
    SIZES: tl.constexpr, MIXING: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Fills `work.projected` and `work.shrink`, and this program's row of the two gradients."""
    PARTS: tl.constexpr = SIZES.parts
    N: tl.constexpr = SIZES.streams
    token, there = own_tokens(tokens, TOKENS)
    lane, row = tl.arange(0, SIZES.lanes)[None, :], cache + token * (SIZES.mixes + 1)
    part, real = tl.minimum(lane // N, 2), lane < SIZES.mixes
    grad = tl.full((TOKENS, SIZES.lanes), 0, tl.float32)
    if inputs.last_pre is None:
        grad += tl.load(work.weights + token * N + lane, there & (part == 0), 0.0)
    if given.pre is not None:
        grad += tl.load(given.pre + token * N + lane, there & (part == 0), 0.0)
    if given.post is not None:
        grad += tl.load(given.post + token * N + lane - N, there & (part == 1), 0.0) * MIXING.post_scale
    inverse_rms, alpha = tl.load(row + SIZES.mixes, there, 0.0), tl.load(inputs.alpha + part, real, 0.0)
    normed = tl.load(row + lane, there & real, 0.0) * inverse_rms
    logits = normed * alpha + tl.load(inputs.bias + lane, real, 0.0)
    grad *= tl.sigmoid(logits) * tl.sigmoid(-logits)
    if given.comb is not None:
        deep = token[:, :, None]
        grad_comb, cell, live = _comb_backward(
            inputs, row[:, :, None], deep, there[:, :, None], given.comb, work.trail, SIZES, MIXING
        )
        tl.store(work.comb + deep * (N * N) + cell, grad_comb, live)
        tl.debug_barrier()
        grad += tl.load(work.comb + token * (N * N) + lane - 2 * N, there & real & (part == 2), 0.0)

    program, terms = tl.program_id(0).to(tl.int64), grad * normed
    tl.store(grad_bias + program * SIZES.mixes + lane, tl.sum(grad, 0, keep_dims=True), real)
    by_mix = tl.sum(terms, 0, keep_dims=True)
    for i in tl.static_range(PARTS):
        tl.store(grad_alpha + program * PARTS + i, tl.sum(tl.where(part == i, by_mix, 0.0)))
    tl.store(work.projected + token * SIZES.lanes + lane, grad * alpha * inverse_rms, there)
    shrink = inverse_rms * inverse_rms * tl.sum(terms * alpha, 1, keep_dims=True) / (N * SIZES.hidden)
    tl.store(work.shrink + token, shrink, there)
