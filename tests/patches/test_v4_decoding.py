"""DeepSeek-V4's decoding leaves out the work whose result no query can see."""

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as source

from hmc_kernels._core import binding
from tests.model_parity import assert_same, generate, patch, rows, tokens, twins


@pytest.mark.parametrize("padding", [0, 1, 4])
def test_the_indexer_scores_only_once_it_has_to_choose(padding, launches):
    stock, patched = twins("deepseek_v4", index_topk=3)
    patch(patched, backend="cpu", decoding=False)
    ratio, mask = stock.config.compress_rates["compressed_sparse_attention"], torch.ones(2, 6).long()
    mask[0, :padding] = 0  # with 1, the rows end their groups at different tokens
    ids, steps = tokens(2, 6) * mask, 3 * ratio + 3
    assert_same(*(generate(model, ids, steps, attention_mask=mask) for model in (patched, stock)))
    choosing = sum(length > 3 * ratio for length in range(7, 6 + steps))
    assert launches["indexer"] == (1 + choosing) * stock.config.layer_types.count(
        "compressed_sparse_attention"
    )


def test_hooks_see_every_token_as_stocks_do():
    seen = []
    for model in twins("deepseek_v4", index_topk=64):
        compressor = next(m for m in model.modules() if getattr(m, "indexer", None) is not None)
        seen.append(outputs := [])
        for part in (compressor.kv_norm, compressor.indexer.q_b_proj):
            part.register_forward_hook(lambda module, args, out, outputs=outputs: outputs.append(out))
        generate(model, tokens(1, 5), 4)
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-3)


def test_decoding_binds_every_dense_kernel():
    generate(model := twins("deepseek_v4", torch.bfloat16)[1], tokens(1, 5), 3)
    entries = {bound.entry for launches in binding._bound.values() for bound in launches.values() if bound}
    kernels = ("mhc", "moe", "route", "linear", "rms_norm")
    assert entries >= {"hmc_pair_rotary", *(f"hmc_{kernel}_forward" for kernel in kernels)}, model


def test_a_release_that_keeps_another_tail_is_caught(monkeypatch):
    compress = source.compress_kv

    def changed(*args, tail=None, **kwargs):
        kv, positions, tail, groups = compress(*args, tail=None if tail is None else tail / 2, **kwargs)
        return kv, positions, 2 * tail, groups

    monkeypatch.setattr(source, "compress_kv", changed)
    stock, patched = twins("deepseek_v4", fresh=True)
    assert not any(row.patched for row in rows(patched, "attention"))
    assert_same(*(generate(model, tokens(1, 5), 5) for model in (patched, stock)))
