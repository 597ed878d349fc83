"""CANN's own bindings, on their emulations and with the self-check on."""

import copy
import sys
from functools import partial
from types import ModuleType

import pytest
import torch

from hmc_kernels import FallbackWarning, Layout, mhc_boundary, sparse_flash_mla
from hmc_kernels._backends.ascend import runtime
from tests.ascend.backend import ascend_backend
from tests.ascend.contract import calls, stand_in
from tests.ascend.emulations import cann
from tests.ascend.training import build, train_beside
from tests.kernels import test_mhc
from tests.model_parity import patch, rows
from tests.parity import assert_matches

ON_CANN = "ran on cann_ops_transformer"


@pytest.fixture
def ascend(chip, monkeypatch):
    with ascend_backend(monkeypatch, chip, bindings=cann.bindings(takes_post=chip == "A3")) as backend:
        yield backend


@pytest.mark.parametrize("chip", ["A2", "A3"])
def test_hyper_connections(ascend):
    inputs = test_mhc.draw((2, 5), 4, 128, torch.float16) | {"pre": None}

    def without_pre(function):
        return lambda **operands: [x for place, x in enumerate(function(**operands)) if place != 1]

    run = without_pre(partial(mhc_boundary, backend="ascend"))
    assert_matches(run, without_pre(test_mhc.plain_boundary), inputs, torch.float16)
    assert ascend.ran == {"mhc", "mhc_backward"} and not ascend.fallbacks and calls["mhc_post_backward"]


def draw(ratio, lengths, cached=0):
    """Packed prompts, of which the first `cached` tokens have no query."""
    tokens = torch.cat([torch.arange(cached, length) for length in lengths]) + 1
    inputs = {"q": torch.randn(len(tokens), 8, 512), "ori_kv": torch.randn(sum(lengths), 512)}
    inputs |= {"cmp_kv": torch.randn(sum(length // ratio for length in lengths), 512)} if ratio > 1 else {}
    inputs = {name: x.half() for name, x in inputs.items()} | {"sinks": torch.randn(8), "window": (127, 0)}
    if ratio == 4:
        scores = torch.rand(len(tokens), 64).masked_fill(torch.arange(64) >= tokens[:, None] // 4, -1)
        inputs["cmp_sparse_indices"] = scores.topk(9).indices.masked_fill(scores.topk(9).values < 0, -1).int()
    keys = torch.tensor([0, *lengths]).cumsum(0)
    queries = keys - cached * torch.arange(len(keys))
    return inputs | {"layout": Layout(ratio=ratio, cu_seq_lens_q=queries, cu_seq_lens_k=keys)}


def check_attention(inputs):
    def on(backend):
        return lambda **operands: sparse_flash_mla(**operands, backend=backend)[0]

    assert_matches(on("ascend"), on("reference"), inputs, torch.float16)


@pytest.mark.parametrize(
    ("ratio", "lengths", "cached"),
    [(4, (141, 3, 30), 0), (128, (260, 50), 0), (4, (250, 190), 133), (1, (200,), 0)],
)
@pytest.mark.sampled
def test_attention(ascend, chip, ratio, lengths, cached):
    check_attention(draw(ratio, lengths, cached))
    assert list(ascend.notes["mla"]) == [f"mla {ON_CANN}"] and not ascend.fallbacks
    assert (f"mla_backward {ON_CANN}" in ascend.notes["mla_backward"]) == (ratio > 1 or chip == "A5")


@pytest.mark.parametrize("chip", ["A2"])
@pytest.mark.parametrize(("fault", "reason"), [("pick", "fewer picks"), ("ratio", "for every 128 tokens")])
def test_keys_that_it_cannot_express_go_to_torch_npu(ascend, fault, reason):
    inputs = draw(4, (140,))
    if fault == "pick":
        inputs["cmp_sparse_indices"][100, 3] = -1
    else:
        del inputs["cmp_sparse_indices"]
    check_attention(inputs)
    assert all(reason in note for name in ("mla", "mla_backward") for note in ascend.notes[name])
    assert calls["npu_sparse_flash_attention_grad"] and not ascend.fallbacks


def test_a_binding_that_is_wrong_is_named_and_passed_over(monkeypatch):
    def forgets_the_sinks(q, sinks, **rest):
        return cann.sparse_flash_mla(q, sinks=torch.full_like(sinks, -torch.inf), **rest)

    with ascend_backend(
        monkeypatch, "A2", bindings=cann.bindings() | {"sparse_flash_mla": forgets_the_sinks}
    ) as backend:
        with pytest.warns(
            FallbackWarning, match="cann_ops_transformer was not used .* failed the self-check"
        ):
            check_attention(draw(4, (140,)))
        assert not backend.fallbacks
        backend.verdicts.clear()


@pytest.mark.parametrize("chip", ["A3"])
@pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
def test_v4_trains_on_them_as_stock_does(ascend):
    sizes = {
        "hidden_size": 128,
        "head_dim": 512,
        "num_attention_heads": 2,
        "sliding_window": 128,
        "hc_mult": 4,
    }
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    stock = build(
        "deepseek_v4", **sizes, compress_rates=rates, hc_sinkhorn_iters=20, partial_rotary_factor=1 / 64
    )
    train_beside(model := patch(copy.deepcopy(stock), backend="ascend"), stock.float(), 1e-2, 1, length=132)
    assert all(ON_CANN in note for name in ("mla", "mhc", "mhc_backward") for note in ascend.notes[name])
    assert calls["sparse_flash_mla_grad"] and calls["mhc_pre_sinkhorn_backward"]
    assert any(ON_CANN in (row.reason or "") for row in rows(model, "attention"))


def test_they_are_found_where_they_are_installed(monkeypatch, tmp_path):
    torch_npu = ModuleType("torch_npu")
    vars(torch_npu).update(vars(stand_in("A2")), __spec__=sys.__spec__)
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    assert "no cann_ops_transformer with sparse_flash_mla" in runtime.find().lacks("sparse_flash_mla")
    (package := tmp_path / runtime.CANN).mkdir()
    (package / "ops.py").write_text("raise OSError('libopapi.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.warns(FallbackWarning, match="does not import: libopapi.so is missing"):
            assert runtime.find().lacks("sparse_flash_mla")
        (package / "ops.py").write_text("sparse_flash_mla = print")
        assert runtime.find().sparse_flash_mla is print and runtime.find().lacks("mhc_post")
    finally:
        for name in (runtime.CANN, f"{runtime.CANN}.ops"):
            sys.modules.pop(name, None)
