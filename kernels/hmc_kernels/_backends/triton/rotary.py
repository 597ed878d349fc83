"""Rotary embeddings, in one launch each. A row is one head of one token, read where it lies."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.keys import unit_stride
from hmc_kernels._backends.triton.rms_norm import inverse_rms
from hmc_kernels._backends.triton.rowwise import row_tiles, too_wide
from hmc_kernels._ops.rotary import PairRotary, PairRotated, Rotary, Rotated


class Heads(NamedTuple):
    data: Tensor | None = None
    batch_stride: int = 0
    position_stride: int = 0
    head_stride: int = 0


def _heads(tensor: Tensor | None) -> Heads:
    """From [B, S, N, D], or from a table [B, S, R]. An axis of size 1 serves for any index."""
    if tensor is None:
        return Heads()
    tensor = unit_stride(tensor)
    sizes = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return Heads(tensor, *(stride if size > 1 else 0 for size, stride in sizes))


@triton.jit
def _rows(tile, tokens, positions, heads, ROWS: tl.constexpr):
    """The batch entry, the position and the head of each row of a tile, and whether it exists."""
    row = (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    token = row // heads
    return (token // positions, token % positions, row % heads), token < tokens


@triton.jit
def _at(operand, place, columns):
    batch, position, head = place
    start = batch * operand.batch_stride + position * operand.position_stride + head * operand.head_stride
    return operand.data + start + columns


@triton.jit
def _load(operand, place, columns, mask):
    return numbers.widen(tl.load(_at(operand, place, columns), mask, 0.0))


@triton.jit
def _rotate_tile(
    out, x, cos, sin, tile, tokens, positions, heads,
    WIDTH: tl.constexpr, HALF: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    place, there = _rows(tile, tokens, positions, heads, ROWS)
    if HALF > 0:
        first = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
        second, mask = first + HALF, there & (first < HALF)
        low, high = _load(x, place, first, mask), _load(x, place, second, mask)
        if TRANSPOSED:
            to_low, to_high = _load(sin, place, second, mask), -_load(sin, place, first, mask)
        else:
            to_low, to_high = -_load(sin, place, first, mask), _load(sin, place, second, mask)
        numbers.store(_at(out, place, first), low * _load(cos, place, first, mask) + high * to_low, mask)
        numbers.store(_at(out, place, second), high * _load(cos, place, second, mask) + low * to_high, mask)
    if WIDTH > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, triton.next_power_of_2(WIDTH - 2 * HALF))[None, :]
        kept = there & (rest < WIDTH)
        tl.store(_at(out, place, rest), tl.load(_at(x, place, rest), kept), kept)


@triton.jit(do_not_specialize=["tokens", "positions", "heads", "key_heads", "query_tiles"])
def _rotate(
    q_out, k_out, q, k, cos, sin, tokens, positions, heads, key_heads, query_tiles,
    WIDTH: tl.constexpr, HALF: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    if tile < query_tiles:
        _rotate_tile(q_out, q, cos, sin, tile, tokens, positions, heads, WIDTH, HALF, TRANSPOSED, ROWS)
    else:
        tile -= query_tiles
        _rotate_tile(k_out, k, cos, sin, tile, tokens, positions, key_heads, WIDTH, HALF, TRANSPOSED, ROWS)


@triton.jit
def _swapped(pairs):
    even, odd = pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()
    return tl.interleave(odd, even)


@triton.jit(do_not_specialize=["tokens", "positions", "heads"])
def _rotate_pairs(
    out, x, grad, cos, sin, tokens, positions, heads, sign, epsilon,
    WIDTH: tl.constexpr, PLAIN: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    place, there = _rows(tl.program_id(0), tokens, positions, heads, ROWS)
    lane = tl.arange(0, SIZE)[None, :]
    column = lane - PLAIN % 2  # so that each pair starts at an even lane
    mask, turned = there & (column >= 0) & (column < WIDTH), column >= PLAIN
    signed = _load(sin, place, column - PLAIN, mask & turned) * tl.where(lane % 2 == 0, -sign, sign)
    if grad.data is None:
        source = _load(x, place, column, mask)
        other = _swapped(source) * signed
    else:
        source = _load(grad, place, column, mask)
        other = _swapped(source * signed)
    result = tl.where(turned, source * _load(cos, place, column - PLAIN, mask & turned) + other, source)
    if epsilon is not None:
        values = source if grad.data is None else _load(x, place, column, mask)
        scale = inverse_rms(values, epsilon, WIDTH)
        if grad.data is not None:
            result -= values * (scale * scale * tl.sum(result * values, 1, keep_dims=True) / WIDTH)
        result *= scale
    numbers.store(_at(out, place, column), result, mask)


def rotary(call: Rotary, out: Rotated) -> None:
    (batch, heads, positions, width), key_heads = call.q.shape, call.k.shape[1]
    tiles, tokens = row_tiles(call.q, width), batch * positions
    counts = [triton.cdiv(tokens * each, tiles["ROWS"]) for each in (heads, key_heads)]
    operands = (_heads(x.transpose(1, 2)) for x in (out.q_out, out.k_out, call.q, call.k))
    launch.launch(
        _rotate,
        (sum(counts),),
        *(*operands, _heads(call.cos), _heads(call.sin), tokens, positions, heads, key_heads, counts[0]),
        **{"WIDTH": width, "HALF": call.cos.shape[2] // 2, "TRANSPOSED": call.transposed},
        ROWS=tiles["ROWS"],
    )


def pair_rotary(call: PairRotary, out: PairRotated) -> None:
    batch, positions, heads, width = out.out.shape
    plain, tokens = width - call.cos.shape[2], batch * positions
    tiles = row_tiles(out.out, width + plain % 2)
    launch.launch(
        _rotate_pairs,
        (triton.cdiv(tokens * heads, tiles["ROWS"]),),
        *(*map(_heads, (out.out, call.x, call.grad, call.cos, call.sin)), tokens, positions, heads),
        *(-1.0 if call.inverse else 1.0, None if call.epsilon is None else float(call.epsilon)),
        **{"WIDTH": width, "PLAIN": plain, **tiles},
    )


KERNELS = {
    Rotary.name: DeviceKernel(rotary, lambda call, out: too_wide(call.q.shape[3])),
    PairRotary.name: DeviceKernel(pair_rotary, lambda call, out: too_wide(out.out.shape[3])),
}
