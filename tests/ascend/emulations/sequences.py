"""The BSND and TND layouts of the indexer and of sparse attention."""

import torch

from .common import HALF, INF, check, one_of, require, spans, within


def _lengths(name, lengths):
    if isinstance(lengths, torch.Tensor):
        check(name, lengths, torch.int32, (None,))
        return lengths.tolist()
    return lengths


def _rows(name, shape, lengths):
    """Each sequence's rows among the flattened tokens."""
    lengths = _lengths(name, lengths)
    if len(shape) == 1:
        require(lengths, f"TND needs {name}")
        require(lengths[0] != 0, f"{name} must have no leading 0")
        return [slice(*span) for span in spans(name, lengths, shape[0])]
    batch, size = shape
    lengths = [size] * batch if lengths is None else lengths
    fits = len(lengths) == batch and all(0 <= length <= size for length in lengths)
    require(fits, f"in BSND, {name} must be one length of at most {size} for each sequence")
    return [slice(index * size, index * size + length) for index, length in enumerate(lengths)]


class Sequences:
    """A call's sequences. Iterating gives (query rows, key rows, visible [S1, S2]) for those with both."""

    def __init__(self, query, key, layout, query_lengths, key_lengths, sparse_mode, pre_tokens, next_tokens):
        one_of("layout", layout, "BSND", "TND")
        one_of("sparse_mode", sparse_mode, 0, 3)
        one_of("pre_tokens", pre_tokens, INF)
        one_of("next_tokens", next_tokens, INF)
        check("query", query, HALF, (None,) * len(layout))
        check("key", key, query.dtype, (None,) * len(layout))
        self.dtype, self.causal = query.dtype, sparse_mode == 3
        self.query_shape, self.key_shape = tuple(query.shape[:-2]), tuple(key.shape[:-2])
        self.query_count = query.shape[:-2].numel()
        self.query_rows = _rows("the query lengths", self.query_shape, query_lengths)
        self.key_rows = _rows("the key lengths", self.key_shape, key_lengths)
        require(len(self.query_rows) == len(self.key_rows), "query and key must have equally many sequences")

    def sizes(self):
        pairs = zip(self.query_rows, self.key_rows, strict=True)
        return [(queries.stop - queries.start, keys.stop - keys.start) for queries, keys in pairs]

    def __iter__(self):
        for queries, keys, size in zip(self.query_rows, self.key_rows, self.sizes(), strict=True):
            if all(size):
                visible = torch.ones(size, dtype=torch.bool)
                yield queries, keys, visible.tril(size[1] - size[0]) if self.causal else visible

    def _flat(self, name, tensor, dtypes, lead, shape):
        check(name, tensor, dtypes or self.dtype, (*lead, *shape), contiguous=True)
        flat = tensor.flatten(0, len(lead) - 1)
        return flat.double() if flat.is_floating_point() else flat.long()

    def per_query(self, name, tensor, *shape, dtypes=None):
        """Checks a tensor with `shape` for each query, and returns it as [T, *shape] in 64 bits."""
        return self._flat(name, tensor, dtypes, self.query_shape, shape)

    def per_key(self, name, tensor, *shape):
        return self._flat(name, tensor, None, self.key_shape, shape)

    def read_statistic(self, name, tensor, key_heads, *group):
        """[B, key heads, S1, *group] or [key heads, T, *group], as [T, heads]."""
        *batch, size = self.query_shape
        check(name, tensor, torch.float32, (*batch, key_heads, size, *group))
        return tensor.transpose(len(batch), len(batch) + 1).reshape(self.query_count, -1).double()

    def write_statistic(self, values):
        """[T, ...] in the layout of a statistic, for one key head."""
        return values.float().unflatten(0, (*self.query_shape[:-1], 1, self.query_shape[-1]))


def selected(indices, visible):
    """The mask [S1, S2] of the visible keys that one sequence's indices [S1, K] name."""
    keys = visible.shape[1]
    within("sparse_indices, which are local to their sequence,", indices, -1, keys)
    valid = indices >= 0
    require((valid[:, 1:] <= valid[:, :-1]).all(), "sparse_indices must hold valid entries first, then -1")
    named = torch.zeros(len(indices), keys + 1, dtype=torch.bool).scatter_(1, indices + 1, True)[:, 1:]
    require(named.sum() == valid.sum(), "sparse_indices must not repeat a key within a row")
    return named & visible


def unmasked(indices, visible):
    """For a kernel that takes a query's first min(K, visible keys) slots and never tests their sign.

    Returns the keys that they name, and the queries [S1] that read a -1, and so whatever lies in memory.
    """
    is_read = torch.arange(indices.shape[1]) < visible.sum(1, keepdim=True)
    return selected(indices.where(is_read, -1), visible), (is_read & (indices < 0)).any(1)
