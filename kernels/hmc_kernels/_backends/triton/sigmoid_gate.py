"""x * sigmoid(gate), with a gate for each value or for each row."""

import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.matrices import describe, read, span, write
from hmc_kernels._backends.triton.rowwise import dense_rows, row_tiles
from hmc_kernels._core.strides import as_rows
from hmc_kernels._ops.sigmoid_gate import Gated, GateGradients, SigmoidGate, SigmoidGateBackward


@triton.jit(do_not_specialize=["count"])
def _gate(
    out, grad_gate, x, gate, grad_y, count,
    WIDTH: tl.constexpr, BY_ROW: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """With `grad_y`, `out` is the gradient of x."""
    rows, row_mask = span(tl.program_id(0).to(tl.int64) * ROWS, count, None, ROWS, 1)
    total = tl.full((ROWS, 1), 0, tl.float32)
    for first in range(0, WIDTH, SIZE):
        columns, mask = span(first, WIDTH, None, SIZE, 1)
        if BY_ROW:
            logits = read(gate, 0, None, rows, row_mask, 0, 1, None, 1, tl.float32)
        else:
            logits = read(gate, 0, None, rows, row_mask, first, WIDTH, None, SIZE, tl.float32)
        share = tl.sigmoid(logits)
        values = read(x, 0, None, rows, row_mask, first, WIDTH, None, SIZE, tl.float32)
        if grad_y.data is None:
            write(out, 0, rows, row_mask, columns, mask, values * share)
        else:
            grad = read(grad_y, 0, None, rows, row_mask, first, WIDTH, None, SIZE, tl.float32) * share
            write(out, 0, rows, row_mask, columns, mask, grad)
            if BY_ROW:
                total += tl.sum(grad * values * (1 - share), 1, keep_dims=True)
            else:
                write(grad_gate, 0, rows, row_mask, columns, mask, grad * values * (1 - share))
    if BY_ROW and grad_y.data is not None:
        only, there = span(0, 1, None, 1, 1)
        write(grad_gate, 0, rows, row_mask, only, there, total)


def _run(
    call: SigmoidGate | SigmoidGateBackward,
    out: Tensor,
    grad_gate: Tensor | None = None,
    grad_y: Tensor | None = None,
) -> None:
    count, width = as_rows(out).shape
    tiles, operands = row_tiles(out, min(width, 2048)), (out, grad_gate, call.x, call.gate, grad_y)
    launch.launch(
        _gate,
        (triton.cdiv(count, tiles["ROWS"]),),
        *(*(describe(t if t is None else dense_rows(t)) for t in operands), count),
        **{"WIDTH": width, "BY_ROW": call.gate.shape[-1] == 1, **tiles},
    )


def sigmoid_gate(call: SigmoidGate, out: Gated) -> None:
    _run(call, out.y)


def sigmoid_gate_backward(call: SigmoidGateBackward, out: GateGradients) -> None:
    _run(call, out.grad_x, out.grad_gate, call.grad_y)


KERNELS = {
    SigmoidGate.name: DeviceKernel(sigmoid_gate),
    SigmoidGateBackward.name: DeviceKernel(sigmoid_gate_backward),
}
