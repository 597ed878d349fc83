"""The experts' activation and its derivatives, on float32 tiles. A limit leaves a NaN as it is."""

import math

import triton
import triton.language as tl

#: GELU's tanh form is g * sigmoid(_LINEAR * g + _CUBIC * g³).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def capped(x, CAP: tl.constexpr):
    """CAP * tanh(x / CAP), and its slope. Near 0 a series takes over, because the difference cancels."""
    x = x * (1 / CAP)
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    tanh = tl.where(square < 1 / 25, series, 2 * _sigmoid(2 * x) - 1)
    return tanh * CAP, 1 - tanh * tanh


@triton.jit
def gate_of(g, ACTIVATION: tl.constexpr):
    """The gate's factor, and its slope."""
    if ACTIVATION.limit is not None and not ACTIVATION.limit_after:
        limited = g > ACTIVATION.limit
        g = tl.where(limited, ACTIVATION.limit, g)
    if ACTIVATION.function == "gelu_tanh":
        opening = _sigmoid(g * (g * g * _CUBIC + _LINEAR))
        gate = g * opening
        slope = opening + gate * (1 - opening) * (g * g * (3 * _CUBIC) + _LINEAR)
    else:
        opening = _sigmoid(g * ACTIVATION.alpha)
        slope = opening
        if ACTIVATION.gate_cap is not None:
            g, inner = capped(g, ACTIVATION.gate_cap)
            slope *= inner
        gate = g * opening
        slope += gate * (1 - opening) * ACTIVATION.alpha
    if ACTIVATION.limit is not None:
        if ACTIVATION.limit_after:
            limited = gate > ACTIVATION.limit
            gate = tl.where(limited, ACTIVATION.limit, gate)
        slope = tl.where(limited, 0.0, slope)
    return gate, slope


@triton.jit
def up_of(u, ACTIVATION: tl.constexpr):
    """The up factor, and its slope."""
    up, slope = u, 1.0
    if ACTIVATION.limit is not None:
        up = tl.where(
            u > ACTIVATION.limit, ACTIVATION.limit, tl.where(-u > ACTIVATION.limit, 0 - ACTIVATION.limit, u)
        )
    if ACTIVATION.up_cap is not None:
        up, slope = capped(up, ACTIVATION.up_cap)
    if ACTIVATION.limit is not None:
        slope = tl.where(tl.abs(u) > ACTIVATION.limit, 0.0, slope)
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return up, slope
