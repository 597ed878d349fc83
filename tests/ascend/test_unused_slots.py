"""Sparse attention and the indexer's loss, on kernels that mask no unused slot and normalise no target."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hmc_hf
from hmc_kernels import Layout, indexer_kl_loss, sparse_flash_mla
from hmc_kernels._backends.ascend import attention, indexer_kl, lists
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.keys import Queries
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.mla import Mla, MlaBackward, MlaGradients
from tests.ascend.backend import install
from tests.ascend.contract import stand_in
from tests.kernels.test_mla import pick
from tests.parity import assert_near, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
on_a2 = pytest.mark.parametrize("chip", ["A2"])
on_a2_and_a5 = pytest.mark.parametrize("chip", ["A2", "A5"])  # A3 has the kernels of A2


def half(*shape):
    return torch.randn(shape).half()


def picks(batch, queries, slots, ratio=1, padding=0):
    """As an indexer gives them. The last sequence is padded on the left."""
    entries = torch.arange(queries // ratio)
    hidden = (entries >= (torch.arange(queries)[:, None] + 1) // ratio).repeat(batch, 1, 1)
    hidden[-1, :, :padding] = True
    best, indices = torch.rand(hidden.shape).masked_fill(hidden, -1).topk(slots)
    return indices.masked_fill(best < 0, -1).int()


def attend(backend, width=576, queries=20, slots=8, score=0.0, indices=None):
    """Both passes of V3.2's attention, whose values are 512 wide. Every score is about `score`."""
    torch.manual_seed(0)
    q, rows, grad = half(2 * queries, 5, width), half(2, queries, width), half(2 * queries, 5, width)
    q[..., 0], rows[..., 0], grad[..., 512:] = score, 8, 0
    indices = picks(2, queries, slots, padding=3) if indices is None else indices
    keys = Queries(q.unflatten(0, (2, -1)), Layout()).original(rows, indices, -1, 0)._replace(values=512)
    call, out = (
        Mla(q=q, original=keys, scale=0.125),
        Attended(out=torch.empty_like(q), log_sums=torch.empty(q.shape[:2])),
    )
    grads = MlaGradients(grad_q=torch.empty_like(q), grad_original=torch.empty_like(keys.rows))
    backend.run(call, out)
    backend.run(MlaBackward(**vars(call), forward=out, grad_out=grad), grads)
    return (
        out.out[..., :512],
        out.log_sums.nan_to_num(neginf=0),
        grads.grad_q[..., 1:],
        grads.grad_original[:, 1:],
    )


@on_a2_and_a5
@pytest.mark.parametrize("score", [0.0, -150.0])
@pytest.mark.parametrize(("width", "slots"), [(576, 8), (576, 20), (512, 8), (544, 5)])
def test_attention_with_padding_and_short_lists(ascend, chip, monkeypatch, width, slots, score):
    """A zero as the padding key would outweigh keys whose scores are all low."""
    reads, extents = [], lists._extents
    monkeypatch.setattr(lists, "_extents", lambda *args: reads.append(len(args[0])) or extents(*args))
    options = {"width": width, "slots": slots, "score": score}
    for got, want in zip(attend(ascend, **options), attend(BACKENDS["reference"], **options), strict=True):
        assert_near(got, want, 4e-3)
    assert ascend.ran == {"mla", "mla_backward"} and not ascend.fallbacks
    assert reads.count(40) == (0 if width < 576 else 2 if chip == "A5" else 1)


@on_a2_and_a5
def test_lists_that_cannot_be_expressed_are_declined(ascend):
    for indices, reason in ((pick((2, 20), 20, 8), "also skips keys"), (picks(2, 20, 9), "9 do not divide")):
        results = (attend(backend, indices=indices) for backend in (ascend, BACKENDS["reference"]))
        for got, want in zip(*results, strict=True):
            assert_near(got, want, 4e-3)
        assert any(reason in said for said in ascend.fallbacks["mla_backward"])


@given(
    st.integers(1, 3), st.integers(4, 40), st.sampled_from([1, 2, 4]), st.integers(0, 3), st.integers(0, 2)
)
def test_a_kernel_reads_each_listed_key_equally_often_and_no_other(batch, entries, ratio, padding, power):
    torch.manual_seed(0)
    local = picks(batch, entries * ratio, 2**power, ratio, padding)
    rows = (local + entries * torch.arange(batch)[:, None, None]).where(local >= 0, -1).flatten(0, 1)
    runs, indices, log_copies = lists.picked(rows, batch * entries)
    assert indices.shape[1] == 1024 and indices.min() >= 0
    numbers, keys = runs.of_queries(torch.arange(len(rows))), runs.of_keys(torch.arange(batch * entries))
    assert sorted(numbers.tolist()) == (rows[:, 0] >= 0).nonzero()[:, 0].tolist()
    for place, query in enumerate(numbers.tolist()):
        run = sum(end <= place for end in runs.query_ends)
        seen = keys[[0, *runs.key_ends][run] : runs.key_ends[run] - (runs.query_ends[run] - 1 - place)]
        read = indices[place, : len(seen)]
        assert len(read.unique()) == len(read)
        wanted = rows[query][rows[query] >= 0].repeat(round(math.exp(log_copies[place])))
        assert sorted(seen[read].tolist()) == sorted(wanted.tolist())


def v4_loss(backend, slots, queries=48, width=512):
    """The main attention's log-sums hold a window and sinks, which leave the entries a small share."""
    torch.manual_seed(0)
    q, window, entries = half(2, queries, 6, width), half(2, queries, width), half(2, queries // 4, width)
    layout, indices = Layout(ratio=4), slots and picks(2, queries, slots, ratio=4)
    options = {"sinks": torch.randn(6), "cmp_sparse_indices": indices, "window": (15, 0), "layout": layout}
    lse = sparse_flash_mla(q, window, entries, **options, backend="reference")[1]
    inputs = {"q_index": half(2, queries, 8, 128), "k_index": half(2, queries // 4, 128) / 8}
    options = {"lse": lse, "scale": width**-0.5, "indices": indices, "layout": layout, "backend": backend}
    return with_gradients(
        partial(indexer_kl_loss, q, entries, **options), inputs | {"weights": half(2, queries, 8)}
    )


@on_a2
@pytest.mark.parametrize(("slots", "width"), [(4, 512), (12, 512), (None, 512), (None, 64)])
def test_v4s_indexer_loss(ascend, slots, width):
    got, want = (v4_loss(backend, slots, width=width) for backend in ("ascend", "reference"))
    for name in want:
        assert_near(got[name], want[name], 2e-5 if name == "output 0" else 3e-3, name)
    assert ascend.ran == {"indexer_kl"} and not ascend.fallbacks


@on_a2
def test_the_share_of_more_keys_than_a_list_holds(ascend, monkeypatch):
    monkeypatch.setattr(indexer_kl, "MOST_SLOTS", 5)
    got, want = (v4_loss(backend, None, width=64)["output 0"] for backend in ("ascend", "reference"))
    assert_near(got, want, 2e-5)
    assert not ascend.fallbacks


def unfilled(indices, rows, multiple=1024, right=lists.picked):
    """Lists filled up with -1."""
    found = right(indices, rows, multiple)
    return found._replace(indices=found.indices.masked_fill(torch.arange(1024) >= indices.shape[1], -1))


@pytest.mark.parametrize(
    ("module", "name", "fault", "function"),
    [
        (indexer_kl, "_normalising", lambda npu, keys, main: main.log_sums - math.log(32 / 6), "indexer_kl"),
        (indexer_kl, "picked", unfilled, "indexer_kl"),
        (attention, "picked", unfilled, "mla_backward"),
        (attention, "_PADDING_MARK", -(2.0**-20), "mla"),
    ],
    ids=["a target that is not normalised", "-1 in the loss", "-1 in backward", "padding keys that count"],
)
def test_the_self_check_shows_each_fault(monkeypatch, module, name, fault, function):
    backend = install(monkeypatch, stand_in("A5" if function == "mla" else "A2"))
    monkeypatch.setattr(module, name, fault)
    with pytest.warns(hmc_hf.FallbackWarning, match=f"{function} is running .* failed the self-check"):
        v4_loss("ascend", 4) if function == "indexer_kl" else attend(
            backend, 512 if function == "mla" else 576
        )


@pytest.mark.parametrize(("chip", "most"), [("A2", 128 * 1024 - 1024), ("A5", 64 * 1024 - 512)])
def test_the_backward_keeps_to_its_lengths(ascend, most):
    for tokens in (most, most + 1):
        q = torch.empty(tokens, 8, 512, dtype=torch.bfloat16, device="meta")
        keys = Queries(q[None], Layout()).original(q[None, :, 0], None, 127, 0)
        forward = Attended(out=q, log_sums=q[..., 0])
        call = MlaBackward(q=q, original=keys, scale=0.1, forward=forward, grad_out=q)
        reason = ascend.kernel(call.name).unsupported_reason(
            call, MlaGradients(grad_q=q, grad_original=keys.rows)
        )
        assert reason is None if tokens == most else "at most 131072" in reason


@on_a2
def test_the_loss_keeps_to_256_sequences(ascend):
    for batch in (256, 257):
        q, k, lse = half(batch, 1, 1, 256), half(batch, 1, 256), torch.zeros(batch, 1, 1)
        indexer_kl_loss(q, k, q[..., :8], k[..., :8], q[..., 0], lse, scale=0.1, backend="ascend")
        assert ("at most 256 sequences" in "".join(ascend.fallbacks.get("indexer_kl", ()))) == (batch > 256)
