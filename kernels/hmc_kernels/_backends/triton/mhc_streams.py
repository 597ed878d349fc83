"""What the kernels of hyper-connections share.

The streams of a tile are a tuple of [tokens, columns] tiles, and their weights a tuple of [tokens, 1]
columns. Mixing them is then plain arithmetic in each thread's registers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import precision, tile_size
from hmc_kernels._backends.triton.numbers import rounded, store, widen
from hmc_kernels._core.records import map_tensors
from hmc_kernels._ops.mhc import Mhc, MhcBackward
from hmc_kernels._options import Mixing

_MOST_STREAMS, _MOST_HIDDEN = 8, 16384
#: The columns that one program goes through. As it is fixed, a token's sums do not depend on the batch.
SPAN = tl.constexpr(512)


class Inputs(NamedTuple):
    """The call's tensors or their gradients, as a tuple, which a kernel can take. Any may be None but x."""

    x: Any
    y: Any
    last_pre: Any
    last_post: Any
    last_comb: Any
    phi: Any
    alpha: Any
    bias: Any
    gain: Any


class Outputs(NamedTuple):
    """`MhcOutputs` or their gradients, likewise."""

    x_out: Any
    pre: Any
    post: Any
    comb: Any
    out: Any
    cache: Any = None


@dataclass(frozen=True)
class Sizes:
    """
    Attributes:
        mixes: The rows of phi.
        parts: How many of pre, post and comb they are for.
        lanes: A tile's width that covers `mixes`.
        precision: Of products with phi, which is float32 and is not to be rounded to 16 bits.
    """

    streams: int
    hidden: int
    mixes: int
    parts: int
    lanes: int
    precision: str


def sizes_of(inputs: Inputs) -> Sizes:
    mixes, parts = (0, 0) if inputs.phi is None else (len(inputs.phi), len(inputs.alpha))
    products = precision(torch.float32) if inputs.x.dtype == torch.float32 else "bf16x3"
    return Sizes(inputs.x.shape[1], inputs.x.shape[2], mixes, parts, tile_size(mixes, 128), products)


def unsupported_reason(call: Mhc | MhcBackward, out: object) -> str | None:
    _, streams, hidden = call.x.shape
    if streams > _MOST_STREAMS:
        return f"its kernel holds at most {_MOST_STREAMS} streams in registers, not {streams}"
    if hidden > _MOST_HIDDEN:
        return f"its kernel holds at most {_MOST_HIDDEN} values of a stream in registers, not {hidden}"
    return None


def inputs_of(call: Mhc | MhcBackward) -> Inputs:
    return map_tensors(torch.Tensor.contiguous, Inputs(*(getattr(call, name) for name in Inputs._fields)))


def run_on_tiles(
    kernel: Any, inputs: Inputs, mixing: Mixing, tiles: dict[str, int], spans: int, *args: Any
) -> None:
    """With a program for each tile of tokens and each of `spans`."""
    grid = (triton.cdiv(len(inputs.x), tiles["TOKENS"]), spans)
    launch.launch(kernel, grid, inputs, len(inputs.x), *args, SIZES=sizes_of(inputs), MIXING=mixing, **tiles)


def token_tile(inputs: Inputs, size: int) -> int:
    """Each program costs the interpreter time."""
    return tile_size(len(inputs.x), 128, 1) if launch.properties(inputs.x.device).interpreted else size


def span_tiles(inputs: Inputs, tokens: int, columns: int, warps: int) -> dict[str, int]:
    """For kernels that go through a `SPAN` of columns. The sizes given are for four streams of 16 bits."""
    _, streams, hidden = inputs.x.shape
    if launch.properties(inputs.x.device).interpreted:
        tokens, columns = max(token_tile(inputs, tokens), 16), tile_size(hidden, 256)
    elif streams > 4 or inputs.x.dtype == torch.float32:
        tokens, columns = 32, columns // 2
    return {"TOKENS": tokens, "COLUMNS": columns, "num_warps": warps, "num_stages": 1}


def row_tiles(inputs: Inputs) -> dict[str, int]:
    """For kernels that hold whole rows."""
    columns = triton.next_power_of_2(inputs.x.shape[2])
    tokens = token_tile(inputs, max(1024 // columns, 1))
    return {
        "TOKENS": min(tokens, 2**19 // columns),
        "COLUMNS": columns,
        "num_warps": tile_size(columns // 512, 16, 4),
    }


@triton.jit
def own_tokens(tokens, TOKENS: tl.constexpr):
    """[TOKENS, 1]: this program's tokens, and whether they exist."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return token, token < tokens


@triton.jit
def own_span(HIDDEN: tl.constexpr):
    start = tl.program_id(1) * SPAN
    return start, tl.minimum(start + SPAN, HIDDEN)


@triton.jit
def load_each(first, there, COUNT: tl.constexpr, STEP: tl.constexpr):
    loaded = ()  # type: tuple
    for i in tl.static_range(COUNT):
        loaded += (widen(tl.load(first + i * STEP, there, 0.0)),)
    return loaded


@triton.jit
def store_each(first, values, there, STEP: tl.constexpr):
    for i in tl.static_range(len(values)):
        store(first + i * STEP, values[i], there)


@triton.jit
def weigh(tiles, weights, FIRST: tl.constexpr, STEP: tl.constexpr):
    """The sum of `tiles`, each times one of `weights[FIRST::STEP]`."""
    total = weights[FIRST] * tiles[0]
    for i in tl.static_range(1, len(tiles)):
        total += weights[FIRST + i * STEP] * tiles[i]
    return total


@triton.jit
def load_last_mixes(inputs, token, there, N: tl.constexpr):
    """The last block's post, followed by its comb if it has one."""
    mixes = load_each(inputs.last_post + token * N, there, N, 1)
    if inputs.last_comb is not None:
        mixes += load_each(inputs.last_comb + token * (N * N), there, N * N, 1)
    return mixes


@triton.jit
def post(streams, y, mixes, dtype: tl.constexpr):
    """The new streams, as they are once they are stored."""
    N: tl.constexpr = len(streams)
    mixed = ()  # type: tuple
    for j in tl.static_range(N):
        kept = weigh(streams, mixes, N + j, N) if len(mixes) > N else streams[j]
        mixed += (rounded(kept + mixes[j] * y, dtype),)
    return mixed


@triton.jit
def collapse_weights(inputs, cache, token, there, SIZES: tl.constexpr, MIXING: tl.constexpr):
    N: tl.constexpr = SIZES.streams
    if inputs.last_pre is not None:
        weights = load_each(inputs.last_pre + token * N, there, N, 1)
    else:
        row, weights = cache + token * (SIZES.mixes + 1), ()
        inverse_rms, alpha = tl.load(row + SIZES.mixes, there, 0.0), tl.load(inputs.alpha)
        for i in tl.static_range(N):
            logit = tl.load(row + i, there, 0.0) * inverse_rms * alpha + tl.load(inputs.bias + i)
            weights += (tl.sigmoid(logit) + MIXING.epsilon,)
    return weights


@triton.jit
def collapse(streams, weights, inputs):
    """h, which is rounded unless it is shifted."""
    h = weigh(streams, weights, 0, 1)
    if inputs.last_pre is None:
        h = rounded(h, inputs.x.dtype.element_ty)
    return h


@triton.jit
def inverse_rms_of(squares, COUNT: tl.constexpr, MIXING: tl.constexpr):
    return 1 / tl.sqrt_rn(squares / COUNT + MIXING.norm_epsilon)


@triton.jit
def load_phi(phi, column, stream, SIZES: tl.constexpr):
    """[lanes, columns] of one stream's part."""
    lane = tl.arange(0, SIZES.lanes)[:, None]
    place = (lane * SIZES.streams + stream) * SIZES.hidden + column
    return tl.load(phi + place, (lane < SIZES.mixes) & (column < SIZES.hidden), 0.0)
