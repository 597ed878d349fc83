"""Sparse flash attention. Under `sparse_mode=3`, an index that the query cannot see is ignored.

Only the forward on A2 and A3 masks slots of -1.
"""

import torch

from .common import CHIPS, absent, check, chip, garbage, one_of, or_garbage, require
from .dispatch import emulates
from .sequences import Sequences, selected, unmasked

LATENT, ROPE = 512, 64
LARGE_COUNTS = range(1024, 8193, 1024)


def with_rope(sequences, query, key, query_rope, key_rope, key_heads, size):
    """Queries [T1, N, size + 64] and keys [T2, key heads, size + 64]."""
    heads = query.shape[-2]
    query = sequences.per_query("query", query, heads, size)
    query_rope = sequences.per_query("query_rope", query_rope, heads, ROPE)
    key = sequences.per_key("key", key, key_heads, size)
    key_rope = sequences.per_key("key_rope", key_rope, key_heads, ROPE)
    return torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)


def _operands(
    sequences, query, key, value, sparse_indices, query_rope, key_rope, sparse_block_size, attention_mode
):
    one_of("attention_mode", attention_mode, 2)
    one_of("sparse_block_size", sparse_block_size, 1)
    heads = query.shape[-2]
    require(heads <= 128, "at most 128 heads")
    require(chip() == "A5" or heads.bit_count() == 1, "the number of heads must be a power of two")
    queries, keys = with_rope(sequences, query, key, query_rope, key_rope, 1, LATENT)
    check("value", value, key.dtype, key.shape, contiguous=True)
    require(value.data_ptr() == key.data_ptr(), "key and value must be the same tensor")
    indices = sequences.per_query("sparse_indices", sparse_indices, 1, None, dtypes=torch.int32)
    return queries, keys[:, 0], indices[:, 0]


def _read(keys, mask):
    """A key that no query names is never read, so it may hold anything."""
    return keys.where(mask.any(0)[:, None], 0)


@emulates(*CHIPS)
def npu_sparse_flash_attention(
    query,
    key,
    scale_value,
    block_table,
    actual_seq_lengths_query,
    actual_seq_lengths_kv,
    layout_query,
    layout_kv,
    sparse_mode,
    pre_tokens,
    next_tokens,
    return_softmax_lse,
    sinks,
    **rest,
):
    absent(block_table=block_table)
    one_of("layout_kv", layout_kv, layout_query)
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    sequences = Sequences(query, key, layout_query, *lengths, sparse_mode, pre_tokens, next_tokens)
    queries, keys, indices = _operands(sequences, query, key, **rest)
    tokens, heads, _ = queries.shape
    if sinks is not None:
        require(chip() == "A5", "sinks fails on A2 and A3")
        check("sinks", sinks, torch.float32, (heads,))
    sink = queries.new_full((heads,), -torch.inf) if sinks is None else sinks.double()

    out = queries.new_zeros(tokens, heads, LATENT)
    maxima, sums = queries.new_zeros(2, tokens, heads)
    written = torch.zeros(tokens, 1, dtype=torch.bool)
    for rows, columns, visible in sequences:
        if chip() == "A5":
            mask, stray = unmasked(indices[rows], visible)
        else:
            mask, stray = selected(indices[rows], visible), torch.tensor([False])
        read = _read(keys[columns], mask)
        logits = (scale_value * queries[rows] @ read.T).where(mask[:, None], -torch.inf)
        maxima[rows] = logits.amax(-1).maximum(sink).float()
        powers = (logits - maxima[rows, :, None]).exp()
        sums[rows] = powers.sum(-1) + (sink - maxima[rows]).exp()
        out[rows] = powers @ read[:, :LATENT] / sums[rows, :, None]
        written[rows] = (mask.any(-1) & ~stray)[:, None]
    out = or_garbage(written[..., None], out).to(query.dtype).view(query.shape)
    if not return_softmax_lse:
        return out, garbage((0,)), garbage((0,))
    return out, *(sequences.write_statistic(or_garbage(written, values)) for values in (maxima, sums))


@emulates(*CHIPS)
def npu_sparse_flash_attention_grad(
    query,
    key,
    d_out,
    out,
    softmax_max,
    softmax_sum,
    scale_value,
    actual_seq_qlen,
    actual_seq_kvlen,
    layout,
    sparse_mode,
    pre_tokens,
    next_tokens,
    **rest,
):
    """A -1 reads the row before the keys into dq. Only the scatter of dk and dv skips it."""
    lengths = actual_seq_qlen, actual_seq_kvlen
    sequences = Sequences(query, key, layout, *lengths, sparse_mode, pre_tokens, next_tokens)
    queries, keys, indices = _operands(sequences, query, key, **rest)
    tokens, heads, _ = queries.shape
    one_of("the width of sparse_indices", indices.shape[1], *LARGE_COUNTS)
    require(heads.bit_count() == 1 or heads in (3, 6, 12, 24, 48), f"it has no kernel for {heads} heads")
    require(max(map(max, sequences.sizes())) <= 128 * 1024, "at most 128K queries and keys in a sequence")
    require(len(sequences.sizes()) <= 256, "at most 256 sequences")
    require(chip() != "A5" or sparse_mode == 3, "a revision for A5 has no sparse_mode=0")
    grad_out = sequences.per_query("d_out", d_out, heads, LATENT)
    delta = (grad_out * sequences.per_query("out", out, heads, LATENT)).sum(-1, keepdim=True)
    maxima = sequences.read_statistic("softmax_max", softmax_max, 1, heads)[..., None]
    sums = sequences.read_statistic("softmax_sum", softmax_sum, 1, heads)[..., None]

    grad_queries, grad_keys = torch.zeros_like(queries), torch.zeros_like(keys)
    grad_values = keys.new_zeros(len(keys), LATENT)
    written = torch.zeros(tokens, 1, 1, dtype=torch.bool)
    for rows, columns, visible in sequences:
        mask, stray = unmasked(indices[rows], visible)
        if chip() != "A5" and visible.shape[1] <= indices.shape[1]:  # it then ignores the lists
            mask, stray = visible, torch.zeros_like(stray)
        read, mask = _read(keys[columns], mask), mask[:, None]
        live = mask.any(-1, keepdim=True)
        written[rows] = live & ~stray[:, None, None]
        live_queries, live_grad = (values[rows].where(live, 0) for values in (queries, grad_out))
        logits = scale_value * live_queries @ read.T
        probabilities = ((logits - maxima[rows]).exp() / sums[rows]).where(mask, 0)
        grad_probabilities = live_grad @ read[:, :LATENT].T
        grad_products = (scale_value * probabilities * (grad_probabilities - delta[rows])).where(mask, 0)
        grad_queries[rows] = grad_products @ read
        grad_keys[columns] = grad_products.flatten(0, 1).T @ live_queries.flatten(0, 1)
        grad_values[columns] = probabilities.flatten(0, 1).T @ live_grad.flatten(0, 1)
    grad_query, grad_query_rope = or_garbage(written, grad_queries).split([LATENT, ROPE], -1)
    grad_key, grad_key_rope = grad_keys.split([LATENT, ROPE], -1)
    grads = grad_query, grad_key, grad_values, grad_query_rope, grad_key_rope
    inputs = query, key, key, rest["query_rope"], rest["key_rope"]
    return tuple(grad.to(like.dtype).reshape(like.shape) for grad, like in zip(grads, inputs, strict=True))
