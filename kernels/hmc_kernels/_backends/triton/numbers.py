"""Arithmetic that is right both on a GPU and under Triton's interpreter.

The interpreter computes nonsense in bfloat16 and truncates when it narrows to it. So a kernel `widen`s what
it loads, computes in float32, and `narrow`s what it stores or hands to `dot`.
"""

import triton
import triton.language as tl

from hmc_kernels._backends.triton.launch import RELEASE

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
#: Before 3.6, Triton splits a float32 operand only into terms of TF32.
_SPLITS_INTO_BF16 = tl.constexpr(RELEASE >= (3, 6))


@triton.jit
def widen(x):
    """To float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to bfloat16, float16 or float32, with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """The float32 value that float32 `x` has once it is stored in `dtype`."""
    return widen(narrow(x, dtype))


@triton.jit
def convert(x, dtype: tl.constexpr):
    """From any of the three dtypes to any other."""
    if x.dtype == dtype:
        return x
    else:
        return narrow(widen(x), dtype)


@triton.jit
def store(pointers, x, mask):
    """Stores `x` in the pointers' dtype."""
    tl.store(pointers, convert(x, pointers.dtype.element_ty), mask)


@triton.jit
def _as_tf32(x):
    """A tensor core ignores the last 13 bits."""
    return (widen(x).to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@triton.jit
def dot(left, right, total, PRECISION: tl.constexpr):
    """left times right, which have one dtype, plus float32 `total` or None. See `launch.precision`."""
    if INTERPRETED and PRECISION == "tf32":
        return tl.dot(_as_tf32(left), _as_tf32(right), total)
    elif INTERPRETED:
        return tl.dot(widen(left), widen(right), total)
    elif not _SPLITS_INTO_BF16 and (PRECISION == "bf16x3" or PRECISION == "bf16x6"):
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:
        return tl.dot(left, right, total, input_precision=PRECISION)
