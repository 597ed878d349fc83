"""The two products whose tiles pass through the activation, or its gradient, before they are stored."""

import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.activation import gate_of, up_of
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._backends.triton.product import Product, product, zero_rest
from hmc_kernels._backends.triton.product_tiles import count_row_tiles, count_tiles, locate, place
from hmc_kernels._ops.moe_ffn import SWIGLU, Order
from hmc_kernels._options import Activation

_PIECE = tl.constexpr(2048)  # values that pass through the activation's gradient together


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _activate(total, GAP: tl.constexpr, ACTIVATION: tl.constexpr):
    if ACTIVATION.function == "relu2":
        u = numbers.widen(total)
        return tl.where(u < 0, 0.0, u * u)
    else:
        if GAP is None:
            g, u = total.reshape(total.shape[0], total.shape[1] // 2, 2).split()
        else:
            g, u = _halves(total)
        return gate_of(numbers.widen(g), ACTIVATION)[0] * up_of(numbers.widen(u), ACTIVATION)[0]


@triton.jit(do_not_specialize=["groups", "count"])
def _project(
    activated, saved, left, right, left_tma, right_tma, bias, lora_hidden, lora_b, sources,
    ends, groups, count,
    WIDTH: tl.constexpr, GAP: tl.constexpr, ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr, RANK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A tile holds the gate and the up columns of SIZE activated ones: GAP apart, or else alternating."""
    INPUTS: tl.constexpr = 1 if ACTIVATION.function == "relu2" else 2
    SIZE: tl.constexpr = TILES.columns // INPUTS
    RUN: tl.constexpr = INPUTS if GAP is None else 1
    COLUMN_TILES: tl.constexpr = (WIDTH + SIZE - 1) // SIZE
    row_tiles = count_tiles(ends, groups, count, TILES.rows)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), disable_licm=True):
        row_tile, column_tile = place(tile, row_tiles, COLUMN_TILES)
        group, first_row, end = locate(row_tile, ends, groups, count, TILES.rows)
        first = column_tile * (SIZE * RUN)
        total = product(
            left, right, left_tma, right_tma, bias, lora_hidden, lora_b, sources,
            group, first_row, end, first, WIDTH * RUN, GAP, DEPTH, RANK, TILES,
        )  # fmt: skip
        # Both passes activate the rounded values, so they agree on which side of a limit each one lies.
        rounded = numbers.narrow(total, activated.data.dtype.element_ty)
        rows = first_row + tl.arange(0, TILES.rows)
        if saved.data is not None:
            both, both_mask = span(first, WIDTH * RUN, GAP, TILES.columns, 1)
            write(saved, 0, rows, rows < end, both, both_mask, rounded)
        columns, mask = span(column_tile * SIZE, WIDTH, None, SIZE, 1)
        write(activated, 0, rows, rows < end, columns, mask, _activate(rounded, GAP, ACTIVATION))
    if saved.data is not None:
        zero_rest(saved, ends, groups, count, INPUTS * WIDTH)


@triton.jit
def _differentiate(
    grad, saved, grad_projected, weighted, weight, rows, row_mask, first,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Takes the activated rows' gradient through the activation. Returns its dots with those rows."""
    SIZE: tl.constexpr = grad.shape[1]
    dtype: tl.constexpr = saved.data.dtype.element_ty
    columns, mask = span(first, WIDTH, None, SIZE, 1)
    if ACTIVATION.function == "relu2":
        u = read(saved, 0, None, rows, row_mask, first, WIDTH, None, SIZE, tl.float32)
        u = tl.where(u < 0, 0.0, u)
        activated = u * u
        write(grad_projected, 0, rows, row_mask, columns, mask, 2 * weight * grad * u)
    else:
        if ACTIVATION.interleaved:
            pairs = read(saved, 0, None, rows, row_mask, 2 * first, 2 * WIDTH, None, 2 * SIZE, dtype)
            g, u = pairs.reshape(grad.shape[0], SIZE, 2).split()
        else:
            g = read(saved, 0, None, rows, row_mask, first, WIDTH, None, SIZE, dtype)
            u = read(saved, 0, None, rows, row_mask, first + WIDTH, 2 * WIDTH, None, SIZE, dtype)
        gate, gate_slope = gate_of(numbers.widen(g), ACTIVATION)
        up, up_slope = up_of(numbers.widen(u), ACTIVATION)
        activated = gate * up
        grad_g = numbers.narrow(grad * weight * up * gate_slope, dtype)
        grad_u = numbers.narrow(grad * weight * gate * up_slope, dtype)
        if ACTIVATION.interleaved:
            both, both_mask = span(2 * first, 2 * WIDTH, None, 2 * SIZE, 1)
            write(grad_projected, 0, rows, row_mask, both, both_mask, tl.interleave(grad_g, grad_u))
        else:
            write(grad_projected, 0, rows, row_mask, columns, mask, grad_g)
            write(grad_projected, 0, rows, row_mask, columns + WIDTH, mask, grad_u)
    if weighted.data is not None:
        write(weighted, 0, rows, row_mask, columns, mask, activated * weight)
    return tl.sum(grad * activated, 1)


@triton.jit
def _pieces(tile):
    """Each value needs several more beside it, for which a whole large tile would leave no registers."""
    if tile.numel <= _PIECE:
        return (tile,)
    else:
        left, right = _halves(tile)
        return _pieces(left) + _pieces(right)


@triton.jit(do_not_specialize=["groups", "count"])
def _project_backward(
    saved, grad_projected, weighted, dots, left, right, left_tma, right_tma, bias, lora_hidden, lora_b,
    sources, weights, slots, ends, groups, count,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr, RANK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = (WIDTH + TILES.columns - 1) // TILES.columns
    row_tiles = count_tiles(ends, groups, count, TILES.rows)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), disable_licm=True):
        row_tile, column_tile = place(tile, row_tiles, COLUMN_TILES)
        group, first_row, end = locate(row_tile, ends, groups, count, TILES.rows)
        first = column_tile * TILES.columns
        grad = product(
            left, right, left_tma, right_tma, bias, lora_hidden, lora_b, sources,
            group, first_row, end, first, WIDTH, None, DEPTH, RANK, TILES,
        )  # fmt: skip
        pieces, rows = _pieces(grad), first_row + tl.arange(0, TILES.rows)
        row_mask = rows < end
        weight, total = tl.load(weights + rows, row_mask, 0.0)[:, None], 0.0
        for piece in tl.static_range(len(pieces)):
            start = first + piece * (TILES.columns // len(pieces))
            total += _differentiate(
                pieces[piece], saved, grad_projected, weighted, weight, rows, row_mask, start,
                WIDTH, ACTIVATION,
            )  # fmt: skip
        if dots is not None:
            slot = tl.load(slots + rows, row_mask, 0).to(tl.int64)
            tl.store(dots + slot * COLUMN_TILES + column_tile, total, row_mask)


def project(
    activated: Tensor, saved: Tensor | None, terms: Product, order: Order, activation: Activation
) -> None:
    """Fills `activated` [R, I], and `saved` [R, 2I] with the product itself and zeros in the unused rows."""
    (count, width), groups, inputs = activated.shape, len(order.ends), activation._inputs
    gap = width if inputs == 2 and not activation.interleaved else None
    widest = 256 if terms.bias is None else 128  # a bias needs registers that the widest tile does not leave
    arguments, constants, tiles = terms.prepare(activated.dtype, count // groups, gap, widest)
    row_tiles = count_row_tiles(count, groups, tiles.rows)
    launch.launch(
        _project,
        (tiles.programs(row_tiles * triton.cdiv(inputs * width, tiles.columns), activated.device),),
        *(describe(activated), describe(saved), *arguments, order.ends, groups, count),
        **{"WIDTH": width, "GAP": gap, "ACTIVATION": activation, **constants},
    )


def project_backward(
    saved: Tensor,
    weighted: Tensor | None,
    with_dots: bool,
    terms: Product,
    order: Order,
    activation: Activation,
) -> tuple[Tensor, Tensor | None]:
    """From the product, which is the gradient of the activated rows before their weights, to that of `saved`.

    Fills `weighted` with the activated rows times their weights. The dots [slots, parts] sum to the gradient
    of the weights.
    """
    count, (groups, _, width) = len(saved), terms.right.shape
    # The end of a tile holds several values for each of the product's, so the tile is narrower. A limit takes
    # more, which sm_100 does not have left beside a weight that it decodes.
    is_plain, decodes = activation == SWIGLU, not isinstance(terms.right, Tensor)
    widest = 64 if decodes and not is_plain and launch.properties(saved.device).capability >= 100 else 128
    arguments, constants, tiles = terms.prepare(saved.dtype, count // groups, widest=widest, shares=is_plain)
    row_tiles, parts = count_row_tiles(count, groups, tiles.rows), triton.cdiv(width, tiles.columns)
    grad, dots = saved.new_empty(saved.shape), order.weights.new_empty(count, parts) if with_dots else None
    launch.launch(
        _project_backward,
        (tiles.programs(row_tiles * parts, saved.device),),
        *(describe(saved), describe(grad), describe(weighted), dots, *arguments),
        *(order.weights, order.slots, order.ends, groups, count),
        **{"WIDTH": width, "ACTIVATION": activation, **constants},
    )
    return grad, dots
