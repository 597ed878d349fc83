"""Calls of hyper-connections, the indexer and sparse attention at real sizes, for `compiling`."""

import os
from functools import partial

import torch

from hmc_kernels import Mixing
from hmc_kernels._keys import Keys
from hmc_kernels._streams import Inputs, Outputs
from tests.gpu.interpreter import EVERYTHING

TOKENS = 8192


def boundary(
    kernels, hidden, n=4, dtype=torch.bfloat16, posts=True, parts=3, gain=True, shifted=False, **switches
):
    """With every stage, as it is by default, it holds all the code of pre, post and the last collapse."""
    x, y = torch.empty(TOKENS, n, hidden, dtype=dtype), torch.empty(TOKENS, hidden, dtype=dtype)
    mix, comb, mixes = torch.empty(TOKENS, n), torch.empty(TOKENS, n, n), sum([n, n, n * n][:parts])
    last = (y, mix if shifted else None, mix, comb) if posts else (None,) * 4
    parameters = (torch.empty(mixes, n * hidden), torch.empty(parts), torch.empty(mixes)) if parts else ()
    inputs = Inputs(x, *last, *parameters)._replace(gain=torch.empty(hidden) if gain else None)
    results = (x, mix, mix, comb, y, torch.empty(TOKENS, mixes + 1))
    present = (posts, parts, parts > 1, parts > 2, parts, parts)
    outputs = Outputs(*(tensor if there else None for tensor, there in zip(results, present, strict=True)))
    kernels.mhc(x, inputs, Mixing(**switches), outputs)
    kernels.mhc_backward(x, torch.empty(0), inputs, Mixing(**switches), outputs._replace(cache=None), inputs)


def keys_of(rows, width, dtype, slots=None, longest=None, queries=TOKENS):
    indices = slots and torch.empty(queries, slots, dtype=torch.int32)
    spans = torch.empty(queries, 3, dtype=torch.int64)
    return Keys(torch.empty(rows, width, dtype=dtype), spans, indices, longest or rows)


def indexer(kernels, entries, slots, heads=64, width=128, dtype=torch.bfloat16, queries=TOKENS):
    q, weights = torch.empty(queries, heads, width, dtype=dtype), torch.empty(queries, heads)
    keys = keys_of(entries, width, dtype, queries=queries)
    kernels.indexer(q, keys, weights, picks=torch.empty(queries, slots, dtype=torch.int32))
    kernels.indexer(q, keys, weights, largest=torch.empty(queries), mass=torch.empty(queries))


def attention(kernels, heads, width, slots, window=None, dtype=torch.bfloat16, shares=False):
    """With a window it is DeepSeek-V4's, which has sinks and compressed keys, and without one V3.2's."""
    q, log_sums = torch.empty(TOKENS, heads, width, dtype=dtype), torch.empty(TOKENS, heads)
    if window:
        parts = keys_of(TOKENS, width, dtype, longest=window), keys_of(TOKENS // 4, width, dtype, slots)
    else:
        parts = keys_of(TOKENS, width, dtype, slots)._replace(values=width - 64), None
    sinks = torch.empty(heads) if window else None
    kernels.mla(q, *parts, sinks, 0.05, q, log_sums)
    grads, means = (
        [keys and keys.rows for keys in parts],
        [None, torch.empty(TOKENS, slots) if shares else None],
    )
    kernels.mla_backward(
        q, q, q, q, log_sums, parts, sinks, 0.05, grads, means, torch.empty(heads if window else 0)
    )


CASES = {
    "V4's boundary": partial(boundary, hidden=4096),
    "V4's indexer": partial(indexer, entries=TOKENS // 4, slots=512),
    "V3.2's indexer": partial(indexer, entries=TOKENS, slots=2048),
    "V4's attention": partial(attention, heads=64, width=512, slots=512, window=128),
    "V3.2's attention": partial(attention, heads=128, width=576, slots=2048),
}
if os.environ.get(EVERYTHING):
    CASES |= {
        "pre": partial(boundary, hidden=4096, posts=False),
        "post": partial(boundary, hidden=4096, parts=0, gain=False),
        "the last collapse": partial(boundary, hidden=4096, posts=False, parts=1, gain=False),
        "a wide shifted boundary": partial(boundary, hidden=7168, shifted=True, dtype=torch.float16),
        "a boundary in float32": partial(boundary, hidden=1024, dtype=torch.float32),
        "the largest boundary": partial(boundary, hidden=16384, n=8),
        "a ragged boundary": partial(
            boundary, hidden=33, n=3, iterations=1, clamp_min=-1, clamp_max=1.0, round_before_gain=True
        ),
        "v4-mini's indexer": partial(indexer, entries=TOKENS // 4, slots=128, heads=16, width=64),
        "an indexer that decodes": partial(indexer, entries=TOKENS, slots=512, queries=1),
        "the widest indexer": partial(indexer, entries=99, slots=9, width=256),
        "an indexer in float32": partial(indexer, entries=99, slots=9, dtype=torch.float32),
        "a ragged indexer": partial(indexer, entries=7, slots=4, heads=3, width=24, dtype=torch.float16),
        "v4-mini's attention": partial(attention, heads=16, width=256, slots=128, window=128, shares=True),
        "wide attention": partial(
            attention, heads=128, width=512, slots=1024, window=128, dtype=torch.float16
        ),
        "attention with a long tail": partial(attention, heads=64, width=640, slots=64),
        "attention in float32": partial(attention, heads=64, width=576, slots=2048, dtype=torch.float32),
        "ragged attention": partial(attention, heads=3, width=24, slots=3, window=7, shares=True),
    }
