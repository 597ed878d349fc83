"""The lightning indexer, its dense softmax statistics and its two KL losses."""

import torch

from .attention import LARGE_COUNTS, LATENT, with_rope
from .common import CHIPS, absent, chip, garbage, one_of, or_garbage, require, top_k
from .dispatch import emulates
from .sequences import Sequences, unmasked

_SIZE = 128


def _operands(sequences, query, key, weights, fp32_weights=True):
    heads = query.shape[-2]
    dtypes = (sequences.dtype, torch.float32) if fp32_weights else sequences.dtype
    return (
        sequences.per_query("the index query", query, heads, _SIZE),
        sequences.per_key("the index key", key, 1, _SIZE)[:, 0],
        sequences.per_query("weights", weights, heads, dtypes=dtypes),
    )


def _scores(queries, keys, weights):
    return (weights[..., None] * (queries @ keys.T).relu()).sum(1)


@emulates(*CHIPS)
def npu_lightning_indexer(
    query,
    key,
    weights,
    actual_seq_lengths_query,
    actual_seq_lengths_key,
    block_table,
    layout_query,
    layout_key,
    sparse_count,
    return_value,
    **masking,
):
    absent(block_table=block_table)
    one_of("layout_key", layout_key, layout_query)
    require(1 <= sparse_count <= 2048 or sparse_count in LARGE_COUNTS, f"sparse_count is {sparse_count}")
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    sequences = Sequences(query, key, layout_query, *lengths, **masking)
    require(query.shape[-2] <= 64, "at most 64 heads")
    if chip() == "A5":
        one_of("the number of heads", query.shape[-2], 8, 16, 24, 32, 64)
    queries, keys, weights = _operands(sequences, query, key, weights, fp32_weights=chip() != "A5")

    indices = torch.full((len(queries), sparse_count), -1, dtype=torch.int32)
    values = torch.zeros(indices.shape, dtype=query.dtype)
    for rows, columns, visible in sequences:
        scores = _scores(queries[rows], keys[columns], weights[rows]).float()
        lowest = torch.finfo(scores.dtype).min
        best = top_k(scores.clamp(min=lowest).where(visible, -torch.inf), sparse_count)
        indices[rows, : best.shape[1]] = best.where(visible.gather(1, best), -1)
        values[rows, : best.shape[1]] = scores.gather(1, best)
    shape = (*sequences.query_shape, 1, sparse_count)
    values = or_garbage(indices >= 0, values).view(shape) if return_value else garbage((0,), query.dtype)
    return indices.view(shape), values


def _training_sequences(query_index, key_index, actual_seq_qlen, actual_seq_klen, layout, **masking):
    if layout == "BSND":  # lengths are documented for TND alone
        absent(actual_seq_qlen=actual_seq_qlen, actual_seq_klen=actual_seq_klen)
    lengths = actual_seq_qlen or None, actual_seq_klen or None
    sequences = Sequences(query_index, key_index, layout, *lengths, **masking)
    one_of("the number of index heads", query_index.shape[-2], 8, 16, 32, 64)
    require(all(keys <= 128 * 1024 for _, keys in sequences.sizes()), "at most 128K keys")
    one_of("sparse_mode", masking["sparse_mode"], 3)
    require(len(sequences.sizes()) <= 256, "at most 256 sequences")
    require(all(queries <= keys for queries, keys in sequences.sizes()), "S1 must be at most S2")
    return sequences


@emulates("A2", "A3")
def npu_dense_lightning_indexer_softmax_lse(query_index, key_index, weights, **layout):
    sequences = _training_sequences(query_index, key_index, **layout)
    queries, keys, weights = _operands(sequences, query_index, key_index, weights)
    maxima, sums = queries.new_zeros(2, len(queries))
    for rows, columns, visible in sequences:
        scores = _scores(queries[rows], keys[columns], weights[rows]).where(visible, -torch.inf)
        maxima[rows] = scores.amax(-1).float()
        sums[rows] = (scores - maxima[rows, None]).exp().sum(-1)
    return sequences.write_statistic(maxima), sequences.write_statistic(sums)


def _target(sequences, query, key, query_rope, key_rope, softmax_max, softmax_sum, scale_value, dense):
    """A function that rebuilds one sequence's mean over the heads of attention. Nothing normalises it."""
    require(query.dim() >= 3, "query must have heads")
    heads = query.shape[-2]
    one_of("the number of attention heads", heads, 32, 64, 128)
    key_heads, size = (heads, _SIZE) if dense else (1, LATENT)
    queries, keys = with_rope(sequences, query, key, query_rope, key_rope, key_heads, size)
    maxima = sequences.read_statistic("softmax_max", softmax_max, key_heads, heads // key_heads)[..., None]
    sums = sequences.read_statistic("softmax_sum", softmax_sum, key_heads, heads // key_heads)[..., None]

    def target(rows, columns, mask):
        logits = scale_value * torch.einsum("thd,jhd->thj", queries[rows], keys[columns])
        return ((logits - maxima[rows]).exp() / sums[rows]).mean(1).where(mask, 0)

    return target


def _kl_loss(sequences, inputs, target, indices=None, statistics=None):
    """Over the keys in `indices`, or else over all visible ones with the softmax that `statistics` give."""
    dense = indices is None
    queries, keys, weights = operands = _operands(sequences, *inputs, fp32_weights=dense)
    grad_queries, grad_keys, grad_weights = grads = [torch.zeros_like(operand) for operand in operands]
    loss, floor = queries.new_zeros(1), 1e-8 if dense else torch.finfo(torch.float64).tiny
    require(all(keys or not queries for queries, keys in sequences.sizes()), "a sequence has no keys")
    for rows, columns, visible in sequences:
        mask, stray = (visible, torch.tensor([False])) if dense else unmasked(indices[rows], visible)
        require(mask.any(-1).all(), "a query with no valid index leaves the summed loss unspecified")
        scores = _scores(queries[rows], keys[columns], weights[rows]).where(mask, -torch.inf)
        if dense:
            predicted = (scores - statistics[0][rows]).exp() / statistics[1][rows]
        else:
            predicted = scores.softmax(-1)
        wanted = or_garbage(~stray[:, None], target(rows, columns, mask))  # a -1 leaves a stale row
        loss += (wanted * (wanted.clamp(min=floor).log() - predicted.clamp(min=floor).log())).sum()
        products, grad_scores = queries[rows] @ keys[columns].T, (predicted - wanted)[:, None]
        grad_products = grad_scores * weights[rows, :, None] * (products > 0)
        grad_weights[rows] = (grad_scores * products.relu()).sum(-1)
        grad_queries[rows] = grad_products @ keys[columns]
        grad_keys[columns] = grad_products.flatten(0, 1).T @ queries[rows].flatten(0, 1)
    grads = [grad.to(like.dtype).view(like.shape) for grad, like in zip(grads, inputs, strict=True)]
    return *grads, loss.float()


def _take_attention(arguments):
    names = "query", "key", "query_rope", "key_rope", "softmax_max", "softmax_sum", "scale_value"
    return {name: arguments.pop(name) for name in names}


@emulates("A2", "A3")
def npu_dense_lightning_indexer_grad_kl_loss(
    query_index, key_index, weights, softmax_max_index, softmax_sum_index, **rest
):
    attention = _take_attention(rest)
    sequences = _training_sequences(query_index, key_index, **rest)
    statistics = (
        sequences.read_statistic("softmax_max_index", softmax_max_index, 1),
        sequences.read_statistic("softmax_sum_index", softmax_sum_index, 1),
    )
    target = _target(sequences, **attention, dense=True)
    return _kl_loss(sequences, (query_index, key_index, weights), target, statistics=statistics)


@emulates("A2", "A3")
def npu_sparse_lightning_indexer_grad_kl_loss(query_index, key_index, weights, sparse_indices, sinks, **rest):
    absent(sinks=sinks)
    attention = _take_attention(rest)
    sequences = _training_sequences(query_index, key_index, **rest)
    require(all(queries <= 8 * 1024 for queries, _ in sequences.sizes()), "at most 8K queries")
    indices = sequences.per_query("sparse_indices", sparse_indices, 1, None, dtypes=torch.int32)[:, 0]
    one_of("the width of sparse_indices", indices.shape[1], *LARGE_COUNTS)
    target = _target(sequences, **attention, dense=False)
    return _kl_loss(sequences, (query_index, key_index, weights), target, indices=indices)
