"""The operands of hyper-connections, as every backend gets them.

All the public forms are one operator, whose stages run where their operands are present: the last block's
post, the next mixes with the collapse, and a norm.
"""

from typing import Any, NamedTuple


class Inputs(NamedTuple):
    """Tensors, or None for what is absent. Their gradients come in the same order."""

    x: Any  # [T, n, D]
    y: Any = None  # [T, D]: the last block's output
    last_pre: Any = None  # [T, n]: the collapse uses this, and is then called shifted
    last_post: Any = None  # [T, n]
    last_comb: Any = None  # [T, n, n]; without it, the identity
    phi: Any = None  # [n or 2n or 2n + n * n, n * D]
    alpha: Any = None  # one value for each of phi's parts
    bias: Any = None
    gain: Any = None  # [D]


class Outputs(NamedTuple):
    x_out: Any  # [T, n, D], after the post
    pre: Any
    post: Any
    comb: Any
    out: Any  # [T, D]: the collapse, or its norm
    cache: Any = None  # [T, mixes + 1]: phi times the streams, and their inverse RMS
