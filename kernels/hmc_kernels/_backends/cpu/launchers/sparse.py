"""Sparse attention and its indexer."""

from torch import Tensor

from hmc_kernels._backends.cpu.launch import Fields, Launch, describe, sizes
from hmc_kernels._core.keys import Keys
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.indexer import Indexer, Picks
from hmc_kernels._ops.indexer_kl import IndexerKl, KlOutputs
from hmc_kernels._ops.mla import Mla, MlaBackward, MlaGradients


def _keys(keys: Keys | None, grad: Tensor | None = None, shares: Tensor | None = None) -> Fields | None:
    if keys is None:
        return None
    slots = 0 if keys.indices is None else keys.slots
    read = {"spans": keys.spans, "indices": keys.indices, "slots": slots}
    return {"rows": keys.rows, "count": len(keys.rows), "grad": grad, "shares": shares, **read}


def _shape(q: Tensor) -> dict[str, int]:
    return sizes("queries heads width", *q.shape)


@describe.register
def _mla(call: Mla, out: Attended) -> Launch:
    original, compressed = _keys(call.original), _keys(call.compressed)
    return Launch("hmc_mla_forward", call, out, original=original, compressed=compressed, **_shape(call.q))


@describe.register
def _mla_backward(call: MlaBackward, out: MlaGradients) -> Launch:
    return Launch(
        "hmc_mla_backward",
        call,
        call.forward,
        forward=None,
        original=_keys(call.original, out.grad_original, out.original_shares),
        compressed=_keys(call.compressed, out.grad_compressed, out.compressed_shares),
        grad_q=out.grad_q,
        grad_sinks=out.grad_sinks,
        **_shape(call.q),
    )


@describe.register
def _indexer(call: Indexer, out: Picks) -> Launch:
    top_k = None if out.picks is None else out.picks.shape[1]
    return Launch("hmc_indexer", call, out, keys=_keys(call.keys), top_k=top_k, **_shape(call.q))


@describe.register
def _indexer_kl(call: IndexerKl, out: KlOutputs) -> Launch:
    fields: dict[str, object] = {"keys": _keys(call.keys, out.grad_keys, out.shares), **_shape(call.q)}
    if (main := call.main) is not None:
        fields |= sizes("main_heads main_width keys_per_entry", *main.q.shape[1:], main.keys_per_entry)
        fields |= {"main_q": main.q, "main_keys": main.keys, "log_sums": main.log_sums, "scale": main.scale}
    return Launch("hmc_indexer_kl", call, out, main=None, grad_keys=None, shares=None, **fields)
