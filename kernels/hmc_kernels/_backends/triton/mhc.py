"""Hyper-connections, forward: the post with the projection, the mixes, and the collapse with its norm."""

import torch
import triton
import triton.language as tl

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.mhc_backward import mhc_backward
from hmc_kernels._backends.triton.mhc_mixes import mix
from hmc_kernels._backends.triton.mhc_streams import (
    SPAN,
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
    unsupported_reason,
)
from hmc_kernels._backends.triton.numbers import INTERPRETED, dot, rounded, store, widen
from hmc_kernels._ops.mhc import Mhc, MhcBackward, MhcOutputs


@triton.jit
def _pinned(x):
    """Keeps the compiler from computing float32 `x` a second time in the layout of a product's operand."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1)
    return x


@triton.jit(do_not_specialize=["tokens"])
def _post_and_project(
    inputs, tokens, x_out, sums, squares,
    SIZES: tl.constexpr, MIXING: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Either or both, over one span of columns."""
    N: tl.constexpr = SIZES.streams
    HIDDEN: tl.constexpr = SIZES.hidden
    token, there = own_tokens(tokens, TOKENS)
    if inputs.y is not None:
        mixes = load_last_mixes(inputs, token, there, N)
    projected = tl.full((TOKENS, SIZES.lanes), 0, tl.float32)
    square = tl.full((TOKENS, COLUMNS), 0, tl.float32)
    start, end = own_span(HIDDEN)
    for first in range(start, end, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        place, live = token * (N * HIDDEN) + column, there & (column < HIDDEN)
        streams = load_each(inputs.x + place, live, N, HIDDEN)
        if inputs.y is not None:
            y = widen(tl.load(inputs.y + token * HIDDEN + column, live, 0.0))
            streams = post(streams, y, mixes, x_out.dtype.element_ty)
            store_each(x_out + place, streams, live, HIDDEN)
        if inputs.phi is not None:
            for i in tl.static_range(N):
                square += streams[i] * streams[i]
                phi = tl.trans(load_phi(inputs.phi, column, i, SIZES))
                projected = dot(_pinned(streams[i]), phi, projected, tl.constexpr(SIZES.precision))
    if inputs.phi is not None:
        row = token * tl.num_programs(1) + tl.program_id(1)
        tl.store(sums + row * SIZES.lanes + tl.arange(0, SIZES.lanes)[None, :], projected, there)
        tl.store(squares + row, tl.sum(square, 1, keep_dims=True), there)


@triton.jit(do_not_specialize=["tokens"])
def _collapse_and_norm(
    inputs, tokens, mixed, cache, out,
    SIZES: tl.constexpr, MIXING: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    HIDDEN: tl.constexpr = SIZES.hidden
    token, there = own_tokens(tokens, TOKENS)
    column = tl.arange(0, COLUMNS)[None, :]
    live = there & (column < HIDDEN)
    streams = load_each(mixed + token * (SIZES.streams * HIDDEN) + column, live, SIZES.streams, HIDDEN)
    h = collapse(streams, collapse_weights(inputs, cache, token, there, SIZES, MIXING), inputs)
    if inputs.gain is not None:
        h *= inverse_rms_of(tl.sum(h * h, 1, keep_dims=True), HIDDEN, MIXING)
        if MIXING.round_before_gain:
            h = rounded(h, out.dtype.element_ty)
        h *= tl.load(inputs.gain + column, column < HIDDEN, 0.0)
    store(out + token * HIDDEN + column, h, live)


def mhc(call: Mhc, out: MhcOutputs) -> None:
    inputs, outputs, mixing = inputs_of(call), Outputs(**vars(out)), call.mixing
    x, sizes = inputs.x, sizes_of(inputs)
    spans, sums, squares = triton.cdiv(sizes.hidden, SPAN.value), None, None
    if sizes.mixes:
        sums = x.new_empty(len(x), spans, sizes.lanes, dtype=torch.float32)
        squares = sums.new_empty(len(x), spans)
    tokens = 64 if launch.properties(x.device).capability >= 90 else 32  # before, operands are in registers
    tiles = span_tiles(inputs, tokens, 32, 4) if sizes.mixes else span_tiles(inputs, 32, 64, 8)
    run_on_tiles(_post_and_project, inputs, mixing, tiles, spans, outputs.x_out, sums, squares)
    if sizes.mixes:
        run_on_tiles(mix, inputs, mixing, {"TOKENS": token_tile(inputs, 16)}, 1, sums, squares, outputs)
        mixed = inputs.x if inputs.y is None else outputs.x_out
        run_on_tiles(
            _collapse_and_norm, inputs, mixing, row_tiles(inputs), 1, mixed, outputs.cache, outputs.out
        )


KERNELS = {
    Mhc.name: DeviceKernel(mhc, unsupported_reason),
    MhcBackward.name: DeviceKernel(mhc_backward, unsupported_reason),
}
