"""Hyper-connections' backward pass. Between its kernels pass a few numbers for each token, and no stream.

Sums over tokens and over columns are left in parts and added up afterwards, so no result depends on timing.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.mhc_mixes import mix_backward
from hmc_kernels._backends.triton.mhc_streams import (
    SPAN,
    Inputs,
    Outputs,
    collapse,
    collapse_weights,
    inputs_of,
    inverse_rms_of,
    load_each,
    load_last_mixes,
    load_phi,
    own_span,
    own_tokens,
    post,
    row_tiles,
    run_on_tiles,
    sizes_of,
    span_tiles,
    store_each,
    token_tile,
    weigh,
)
from hmc_kernels._backends.triton.numbers import dot, store, widen
from hmc_kernels._core.records import map_tensors
from hmc_kernels._ops.mhc import MhcBackward, MhcGradients
from hmc_kernels._options import Mixing


class Work(NamedTuple):
    """Float32, with a row for each token."""

    weights: Any  # [n]: the gradient of the collapse's weights
    # [2]: the gradient of h is the first times gain times that of the norm, less the second times h
    norm: Any
    projected: Any  # [lanes]: the gradient of phi times the streams
    shrink: Any  # through their RMS, the streams' gradient loses this times the streams
    comb: Any  # [n, n]: the gradient of comb's logits
    trail: Any  # [iterations - 1, n, n]


@triton.jit(do_not_specialize=["tokens"])
def _collapse_backward(
    inputs, tokens, mixed, cache, grad_out, work,
    SIZES: tl.constexpr, MIXING: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = SIZES.streams
    HIDDEN: tl.constexpr = SIZES.hidden
    token, there = own_tokens(tokens, TOKENS)
    column = tl.arange(0, COLUMNS)[None, :]
    live = there & (column < HIDDEN)
    grad = widen(tl.load(grad_out + token * HIDDEN + column, live, 0.0))
    streams = load_each(mixed + token * (N * HIDDEN) + column, live, N, HIDDEN)
    if inputs.gain is not None:
        grad *= tl.load(inputs.gain + column, column < HIDDEN, 0.0)
        h = collapse(streams, collapse_weights(inputs, cache, token, there, SIZES, MIXING), inputs)
        scale = inverse_rms_of(tl.sum(h * h, 1, keep_dims=True), HIDDEN, MIXING)
        pull = tl.sum(grad * h, 1, keep_dims=True) / HIDDEN * scale * scale * scale
        store_each(work.norm + 2 * token, (scale, pull), there, 1)
        grad = scale * grad - pull * h
    for i in tl.static_range(N):
        tl.store(work.weights + token * N + i, tl.sum(grad * streams[i], 1, keep_dims=True), there)


@triton.jit
def _add_dots(totals, lefts, rights):
    """Each of `totals` gains the product of a left row with a right row, in the order of a matrix's cells."""
    added = ()
    for i in tl.static_range(len(lefts)):
        for j in tl.static_range(len(rights)):
            added += (totals[i * len(rights) + j] + tl.sum(lefts[i] * rights[j], 1, keep_dims=True),)
    return added


@triton.jit
def _project_back(
    phi, projected, grad_x, token, there, start, end, SIZES: tl.constexpr, COLUMNS: tl.constexpr
):
    """Leaves the projection's share in this program's part of `grad_x`, which stays in the cache.

    In one loop with the rest, all the arithmetic would take the product's layout, and its registers spill.
    """
    N: tl.constexpr = SIZES.streams
    grad = tl.load(projected + token * SIZES.lanes + tl.arange(0, SIZES.lanes)[None, :], there, 0.0)
    for step in range(N * ((end - start + COLUMNS - 1) // COLUMNS)):
        stream, column = step % N, start + step // N * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        share = dot(grad, load_phi(phi, column, stream, SIZES), None, tl.constexpr(SIZES.precision))
        store(grad_x + (token * N + stream) * SIZES.hidden + column, share, there & (column < SIZES.hidden))
    tl.debug_barrier()


@triton.jit(do_not_specialize=["tokens"])
def _streams_backward(
    inputs, tokens, cache, given, work, grads,
    SIZES: tl.constexpr, MIXING: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Over one span of columns. The new streams are computed again, which is cheaper than reading them.

    The gradient of the gain has a row for each tile of tokens, and those of the last mixes one for each span.
    """
    N: tl.constexpr = SIZES.streams
    HIDDEN: tl.constexpr = SIZES.hidden
    token, there = own_tokens(tokens, TOKENS)
    start, end = own_span(HIDDEN)
    if inputs.phi is not None:
        _project_back(inputs.phi, work.projected, grads.x, token, there, start, end, SIZES, COLUMNS)
        weights = collapse_weights(inputs, cache, token, there, SIZES, MIXING)
        shrink = tl.load(work.shrink + token, there, 0.0)
    if inputs.y is not None:
        mixes = load_last_mixes(inputs, token, there, N)
        grad_mixes = ()  # type: tuple
        for _ in tl.static_range(len(mixes)):
            grad_mixes += (tl.full((TOKENS, 1), 0, tl.float32),)
    if inputs.gain is not None:
        scale, pull = load_each(work.norm + 2 * token, there, 2, 1)
    for first in range(start, end, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        place, live = token * (N * HIDDEN) + column, there & (column < HIDDEN)
        streams = load_each(inputs.x + place, live, N, HIDDEN)
        if inputs.y is not None:
            y = widen(tl.load(inputs.y + token * HIDDEN + column, live, 0.0))
        if given.x_out is not None:
            grad = load_each(given.x_out + place, live, N, HIDDEN)
        if inputs.phi is not None:
            grad_h = widen(tl.load(given.out + token * HIDDEN + column, live, 0.0))
            shares = load_each(grads.x + place, live, N, HIDDEN)
            mixed = streams if inputs.y is None else post(streams, y, mixes, inputs.x.dtype.element_ty)
            if inputs.gain is not None:
                h, scaled = collapse(mixed, weights, inputs), grad_h * scale
                grad_h = scaled * tl.load(inputs.gain + column, column < HIDDEN, 0.0) - pull * h
                grad_gain = tl.sum(scaled * h, 0, keep_dims=True)
                tl.store(
                    grads.gain + tl.program_id(0).to(tl.int64) * HIDDEN + column, grad_gain, column < HIDDEN
                )
            summed = ()  # type: tuple
            for j in tl.static_range(N):
                own = shares[j] + weights[j] * grad_h - shrink * mixed[j]
                summed += (own if given.x_out is None else own + grad[j],)
            grad = summed
        if inputs.y is not None:
            store(grads.y + token * HIDDEN + column, weigh(grad, mixes, 0, 1), live)
            grad_mixes = _add_dots(grad_mixes, (y,) if inputs.last_comb is None else (y,) + streams, grad)  # noqa: RUF005
        for i in tl.static_range(N):
            result = grad[i] if inputs.last_comb is None else weigh(grad, mixes, N + i * N, 1)
            store(grads.x + place + i * HIDDEN, result, live)
    row = tl.program_id(1).to(tl.int64) * tokens + token
    if inputs.y is not None:
        store_each(grads.last_post + row * N, grad_mixes[:N], there, 1)
    if inputs.last_comb is not None:
        store_each(grads.last_comb + row * (N * N), grad_mixes[N:], there, 1)


@triton.jit(do_not_specialize=["tokens"])
def _phi_backward(
    mixed, tokens, projected, parts, SIZES: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
):
    WIDTH: tl.constexpr = SIZES.streams * SIZES.hidden
    column, lane = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SIZES.lanes)
    total = tl.full((COLUMNS, SIZES.lanes), 0, tl.float32)
    for first in range(tl.program_id(1) * TOKENS, tokens, tl.num_programs(1) * TOKENS):
        token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        flat = tl.load(
            mixed + token * WIDTH + column[None, :], (token < tokens) & (column < WIDTH)[None, :], 0.0
        )
        grad = tl.load(projected + token * SIZES.lanes + lane[None, :], token < tokens, 0.0)
        total = dot(tl.trans(widen(flat)), grad, total, tl.constexpr(SIZES.precision))
    place = (tl.program_id(1).to(tl.int64) * SIZES.mixes + lane[None, :]) * WIDTH + column[:, None]
    tl.store(parts + place, total, (column < WIDTH)[:, None] & (lane < SIZES.mixes)[None, :])


def _parts_of(grad: Tensor | None, count: int) -> Any:
    return None if grad is None else grad.new_empty(count, *grad.shape)


def _pre_backward(
    mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> Work:
    """All that comes before the gradient of the streams."""
    sizes, (tokens, n, hidden) = sizes_of(inputs), mixed.shape
    cells = 0 if given.comb is None else n * n
    widths = (n, 2, sizes.lanes, 1, cells, (mixing.iterations - 1) * cells)
    work = Work(*(cache.new_empty(tokens, width) for width in widths))
    if inputs.last_pre is not None:
        work = work._replace(weights=grads.last_pre)
    run_on_tiles(_collapse_backward, inputs, mixing, row_tiles(inputs), 1, mixed, cache, given.out, work)
    size = token_tile(inputs, 16)
    bias, alpha = (_parts_of(grad, triton.cdiv(tokens, size)) for grad in (grads.bias, grads.alpha))
    run_on_tiles(mix_backward, inputs, mixing, {"TOKENS": size}, 1, cache, given, work, bias, alpha)
    torch.sum(bias, 0, out=grads.bias)
    torch.sum(alpha, 0, out=grads.alpha)
    if grads.phi is not None:
        columns = 1024 if launch.properties(mixed.device).interpreted else 128
        parts = _parts_of(grads.phi, min(triton.cdiv(tokens, 256), 8))
        tiles = {"SIZES": sizes, "TOKENS": max(token_tile(inputs, 32), 16), "COLUMNS": columns}
        grid = (triton.cdiv(n * hidden, columns), len(parts))
        launch.launch(_phi_backward, grid, mixed, tokens, work.projected, parts, **tiles)
        torch.sum(parts, 0, out=grads.phi)
    return work._replace(comb=None, trail=None)


def mhc_backward(call: MhcBackward, out: MhcGradients) -> None:
    inputs, mixing, work = inputs_of(call), call.mixing, None
    given = Outputs(
        x_out=call.grad_x_out, pre=call.grad_pre, post=call.grad_post, comb=call.grad_comb, out=call.grad_out
    )
    given, cache = map_tensors(Tensor.contiguous, (given, call.cache))
    grads = Inputs(*(getattr(out, f"grad_{name}") for name in Inputs._fields))
    tokens, _, hidden = inputs.x.shape
    if inputs.phi is not None:
        assert cache is not None
        given = given if given.out is not None else given._replace(out=inputs.x.new_zeros(tokens, hidden))
        work = _pre_backward(call.mixed.contiguous(), cache, inputs, mixing, given, grads)
    elif given.x_out is None:
        given = given._replace(x_out=torch.zeros_like(inputs.x))
    tiles, spans = span_tiles(inputs, 32, 64, 8), triton.cdiv(hidden, SPAN.value)
    counts = {"last_post": spans, "last_comb": spans, "gain": triton.cdiv(tokens, tiles["TOKENS"])}
    parts = {name: _parts_of(getattr(grads, name), count) for name, count in counts.items()}
    run_on_tiles(_streams_backward, inputs, mixing, tiles, spans, cache, given, work, grads._replace(**parts))
    for name, part in parts.items():
        if part is not None:
            torch.sum(part, 0, out=getattr(grads, name))
