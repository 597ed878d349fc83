"""RMSNorm."""

from typing import Any

import torch
import triton
import triton.language as tl

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch, numbers
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._backends.triton.rowwise import dense_rows, row_tiles, too_wide
from hmc_kernels._core.strides import as_rows
from hmc_kernels._ops.rms_norm import NormCall, Normed, NormGradients, RmsNorm, RmsNormBackward


@triton.jit
def inverse_rms(x, epsilon, WIDTH: tl.constexpr):
    """Of float32 rows that are 0 beyond their WIDTH."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)


@triton.jit(do_not_specialize=["count"])
def _normalize(
    y, kept, x, weight, count, epsilon, offset,
    WIDTH: tl.constexpr, ROUNDS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    rows, row_mask = span(tl.program_id(0).to(tl.int64) * ROWS, count, None, ROWS, 1)
    columns, mask = span(0, WIDTH, None, SIZE, 1)
    values = read(x, 0, None, rows, row_mask, 0, WIDTH, None, SIZE, tl.float32)
    scale = inverse_rms(values, epsilon, WIDTH)
    if kept is not None:
        tl.store(kept + rows[:, None], scale, row_mask[:, None])
    normed = values * scale
    if ROUNDS:
        normed = numbers.rounded(normed, x.data.dtype.element_ty)
    gain = numbers.widen(tl.load(weight + columns, mask, 0.0)) + offset
    write(y, 0, rows, row_mask, columns, mask, normed * gain[None, :])


@triton.jit(do_not_specialize=["count"])
def _normalize_backward(
    grad_x, sums, x, weight, grad_y, count, epsilon, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """A program takes its turn of the rows, and leaves its share of the weight's gradient in `sums`."""
    columns, mask = span(0, WIDTH, None, SIZE, 1)
    gain = numbers.widen(tl.load(weight + columns, mask, 0.0))[None, :] + offset
    total = tl.full((ROWS, SIZE), 0, tl.float32)
    for tile in range(tl.program_id(0), (count + (ROWS - 1)) // ROWS, tl.num_programs(0)):
        rows, row_mask = span(tl.cast(tile, tl.int64) * ROWS, count, None, ROWS, 1)
        values = read(x, 0, None, rows, row_mask, 0, WIDTH, None, SIZE, tl.float32)
        grad = read(grad_y, 0, None, rows, row_mask, 0, WIDTH, None, SIZE, tl.float32)
        scale = tl.where(row_mask[:, None], inverse_rms(values, epsilon, WIDTH), 0.0)
        normed, gained = values * scale, grad * gain
        along = tl.sum(gained * normed, 1, keep_dims=True) / WIDTH
        write(grad_x, 0, rows, row_mask, columns, mask, scale * (gained - normed * along))
        total += grad * normed
    tl.store(sums + tl.program_id(0).to(tl.int64) * WIDTH + columns, tl.sum(total, 0), mask)


def rms_norm(call: RmsNorm, out: Normed) -> None:
    x, y, norm = dense_rows(call.x), as_rows(out.y), call.norm
    (count, width), tiles = x.shape, row_tiles(x, x.shape[1])
    launch.launch(
        _normalize,
        (triton.cdiv(count, tiles["ROWS"]),),
        *(describe(y), out.inverse_rms, describe(x), call.weight.contiguous(), count),
        *(float(norm.epsilon), float(norm.weight_offset)),
        **{"WIDTH": width, "ROUNDS": norm.round_before_weight, **tiles},
    )


def rms_norm_backward(call: RmsNormBackward, out: NormGradients) -> None:
    x, grad, grad_x, norm = dense_rows(call.x), dense_rows(call.grad_y), as_rows(out.grad_x), call.norm
    (count, width), tiles = x.shape, row_tiles(x, x.shape[1])
    programs = min(triton.cdiv(count, tiles["ROWS"]), 4 * launch.properties(x.device).processors)
    sums = x.new_empty(programs, width, dtype=torch.float32)
    launch.launch(
        _normalize_backward,
        (programs,),
        *(describe(grad_x), sums, describe(x), call.weight.contiguous(), describe(grad), count),
        *(float(norm.epsilon), float(norm.weight_offset)),
        **{"WIDTH": width, **tiles},
    )
    out.grad_weight.copy_(sums.sum(0))


def _unsupported_reason(call: NormCall[Any], out: object) -> str | None:
    return too_wide(call.x.shape[-1])


KERNELS = {
    RmsNorm.name: DeviceKernel(rms_norm, _unsupported_reason),
    RmsNormBackward.name: DeviceKernel(rms_norm_backward, _unsupported_reason),
}
