"""Calls of hyper-connections, the indexer and sparse attention at real sizes, for `compiling`."""

import os
from functools import partial

import torch

from hmc_kernels import Mixing
from hmc_kernels._core.keys import Keys
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.indexer import Indexer, Picks
from hmc_kernels._ops.mhc import Mhc, MhcBackward
from hmc_kernels._ops.mla import Mla, MlaBackward, MlaGradients
from tests.gpu.interpreter import EVERYTHING

TOKENS = 8192


def boundary(
    gpu, hidden, n=4, dtype=torch.bfloat16, posts=True, parts=3, gain=True, shifted=False, **switches
):
    """With every stage, as it is by default, it holds all the code of pre, post and the last collapse."""
    x, y = torch.empty(TOKENS, n, hidden, dtype=dtype), torch.empty(TOKENS, hidden, dtype=dtype)
    mix, comb, mixes = torch.empty(TOKENS, n), torch.empty(TOKENS, n, n), sum([n, n, n * n][:parts])
    call = Mhc(x=x, gain=torch.empty(hidden) if gain else None, mixing=Mixing(**switches))
    if posts:
        call.y, call.last_pre, call.last_post, call.last_comb = y, mix if shifted else None, mix, comb
    if parts:
        call.phi, call.alpha, call.bias = (
            torch.empty(mixes, n * hidden),
            torch.empty(parts),
            torch.empty(mixes),
        )
    out = gpu.run(call)
    grads = {f"grad_{name}": grad for name, grad in vars(out).items() if name != "cache"}
    gpu.run(MhcBackward(**vars(call), mixed=x, cache=out.cache, **grads), needs=["phi"])


def keys_of(rows, width, dtype, slots=None, longest=None, queries=TOKENS):
    indices = slots and torch.empty(queries, slots, dtype=torch.int32)
    spans = torch.empty(queries, 3, dtype=torch.int64)
    return Keys(torch.empty(rows, width, dtype=dtype), spans, indices, longest or rows)


def indexer(gpu, entries, slots, heads=64, width=128, dtype=torch.bfloat16, queries=TOKENS):
    q, weights = torch.empty(queries, heads, width, dtype=dtype), torch.empty(queries, heads)
    call = Indexer(q=q, keys=keys_of(entries, width, dtype, queries=queries), weights=weights)
    gpu.run(call, Picks(picks=torch.empty(queries, slots, dtype=torch.int32)))
    gpu.run(call, Picks(largest=torch.empty(queries), mass=torch.empty(queries)))


def attention(gpu, heads, width, slots, window=None, dtype=torch.bfloat16, shares=False, queries=TOKENS):
    """With a window it is DeepSeek-V4's, which has sinks and compressed keys, and without one V3.2's."""
    q, keys = torch.empty(queries, heads, width, dtype=dtype), partial(keys_of, queries=queries)
    call = Mla(q=q, original=keys(TOKENS, width, dtype, slots)._replace(values=width - 64), scale=0.05)
    if window:
        call.original = keys(TOKENS, width, dtype, longest=window)
        call.compressed, call.sinks = keys(TOKENS // 4, width, dtype, slots), torch.empty(heads)
    out = gpu.run(call, Attended(out=q, log_sums=torch.empty(queries, heads)))
    if queries == 1:
        return
    grads = MlaGradients(
        grad_q=q,
        grad_original=call.original.rows,
        grad_compressed=call.compressed and call.compressed.rows,
        grad_sinks=call.sinks,
        compressed_shares=torch.empty(TOKENS, slots) if shares else None,
    )
    gpu.run(MlaBackward(**vars(call), forward=out, grad_out=q), grads)


CASES = {
    "V4's boundary": partial(boundary, hidden=4096),
    "V4's indexer": partial(indexer, entries=TOKENS // 4, slots=512),
    "V3.2's indexer": partial(indexer, entries=TOKENS, slots=2048),
    "V4's attention": partial(attention, heads=64, width=512, slots=512, window=128),
    "V4's attention, decoding": partial(attention, heads=64, width=512, slots=512, window=128, queries=1),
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
