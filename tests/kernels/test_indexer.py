import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels import (
    Layout,
    dense_lightning_indexer_grad_kl_loss,
    dense_lightning_indexer_softmax_lse,
    indexer_kl_loss,
    lightning_indexer,
    sparse_lightning_indexer_grad_kl_loss,
    sparse_lightning_indexer_kl_loss_grad,
)
from tests.kernels.test_mla import named, offsets, pick, visible_entries
from tests.parity import TOLERANCE, assert_matches, assert_near, assert_same_on_any_threads

#: Otherwise a call that fell back would pass for parity.
pytestmark = [
    pytest.mark.accelerators,
    pytest.mark.filterwarnings("error:indexer is running .* instead of triton"),
]


def draw(batch=2, queries=30, entries=7, heads=3, width=24, dtype=torch.float32):
    """On a coarse grid every dtype gives the same scores, exactly, with many ties and many zeros."""
    return {
        "q": (2 * torch.randn(batch, queries, heads, width)).round().div(4).to(dtype),
        "k": (2 * torch.randn(batch, entries, width)).round().div(4).to(dtype),
        "weights": (2 * torch.randn(batch, queries, heads)).round().div(8),
    }


def plain_scores(q, k, weights, seen):
    scores = (weights.double()[..., None] * (q.double() @ k.double()[:, None].mT).relu()).sum(2)
    return scores.masked_fill(~seen, -math.inf)


def check_top_k(backend, inputs, top_k, tokens, ratio):
    (_, queries, _, _), entries = inputs["q"].shape, inputs["k"].shape[1]
    scores = plain_scores(**inputs, seen=visible_entries(queries, tokens, entries, ratio))
    best, order = torch.nn.functional.pad(scores, (0, top_k), value=-math.inf).sort(
        descending=True, stable=True
    )
    layout = Layout(ratio=ratio, key_length=tokens)
    indices, got = lightning_indexer(
        **inputs, top_k=top_k, return_scores=True, layout=layout, backend=backend
    )
    assert (indices.dtype, got.dtype) == (torch.int32, torch.float32)
    if backend == "ascend":  # its operator has no rule for ties, and rounds the scores that it returns
        picked = torch.nn.functional.pad(scores, (1, 0), value=-math.inf).gather(2, indices.long() + 1)
        assert torch.equal(picked, best[..., :top_k])
        assert torch.equal(named(indices, entries).sum(-1), (picked > -math.inf).sum(-1))
        assert torch.equal(got.to(inputs["q"].dtype), picked.to(inputs["q"].dtype))
    else:
        assert torch.equal(indices, order.masked_fill(best == -math.inf, -1)[..., :top_k].int())
        assert torch.equal(got.double(), best[..., :top_k])
    largest, mass = dense_lightning_indexer_softmax_lse(**inputs, layout=layout, backend=backend)
    assert torch.equal(largest.double(), best[..., 0])
    assert_near(mass, (scores - best[..., :1]).exp().nan_to_num().sum(-1), TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("queries", "tokens", "ratio", "heads", "width", "top_k"),
    [
        (30, 30, 4, 3, 24, 4),
        (0, 8, 4, 2, 8, 2),
        (3, 3, 4, 2, 8, 2),
        (1, 2001, 4, 64, 128, 100),
        (150, 190, 1, 1, 3, 20),
    ],
)
def test_top_k_and_softmax(backend, dtype, queries, tokens, ratio, heads, width, top_k):
    check_top_k(backend, draw(2, queries, tokens // ratio, heads, width, dtype), top_k, tokens, ratio)


@given(*(st.integers(1, most) for most in (50, 200, 4, 20, 40, 30)))
def test_any_size(backend, queries, cached, ratio, heads, width, top_k):
    torch.manual_seed(queries)
    tokens = queries + cached - 1
    check_top_k(
        backend, draw(2, queries, tokens // ratio, heads, width, torch.bfloat16), top_k, tokens, ratio
    )


def test_each_packed_sequence_gets_what_it_gets_alone(backend):
    lengths = [5, 0, 300, 2, 70]
    alone = [draw(1, length, length // 4) for length in lengths]
    packed = {name: torch.cat([one[name][0] for one in alone]) for name in alone[0]}
    run = partial(lightning_indexer, top_k=6, backend=backend)
    got = run(**packed, layout=Layout(ratio=4, cu_seq_lens_q=offsets(lengths)))
    assert torch.equal(got, torch.cat([run(**one, layout=Layout(ratio=4))[0] for one in alone]))


def test_first_and_visible_bound_the_picks(backend):
    first, visible = torch.randint(100, (2, 2, 30))
    got = lightning_indexer(
        **draw(entries=100), top_k=100, layout=Layout(first=first, visible=visible), backend=backend
    )
    entries = torch.arange(100)
    assert torch.equal(named(got, 100), (entries >= first[..., None]) & (entries < visible[..., None]))


def test_nan_ranks_first(backend):
    inputs = draw(1, 1, 50)
    inputs["k"][0, 33] = math.nan
    indices, scores = lightning_indexer(**inputs, top_k=3, return_scores=True, backend=backend)
    assert indices[0, 0, 0] == 33 and scores[0, 0].isnan().tolist() == [True, False, False]


def test_queries_after_a_cache_need_their_place():
    with pytest.raises(ValueError, match="give the layout a key_length"):
        lightning_indexer(**draw(queries=5), top_k=2, layout=Layout(ratio=4))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k must be a positive integer"),
        ({"k": torch.zeros(2, 7, 5)}, ValueError, "k has shape"),
        ({"weights": torch.zeros(2, 30)}, ValueError, "weights has shape"),
        ({"layout": "TND"}, TypeError, "layout must be a hmc_kernels.Layout"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        lightning_indexer(**draw() | {"top_k": 2} | change)


class Lesson:
    """An indexer, and a main attention with a sink for it to learn from."""

    def __init__(self, dtype, sparse, queries=30, ratio=4, heads=3, pooled=1):
        entries = queries // ratio
        drawn = draw(2, queries, entries, heads, dtype=dtype)
        self.inputs = {"q_index": drawn["q"], "k_index": drawn["k"], "weights": drawn["weights"]}
        self.q, self.k = (
            torch.randn(2, queries, 5, 40).to(dtype),
            torch.randn(2, entries * pooled, 40).to(dtype),
        )
        self.layout, self.indices = Layout(ratio=ratio), pick((2, queries), entries, 4) if sparse else None
        self.seen = visible_entries(queries, queries, entries, ratio).expand(2, -1, -1)
        if sparse:
            self.seen = self.seen & named(self.indices, entries)
        hidden = ~self.seen.repeat_interleave(pooled, -1)[:, :, None]
        scores = (0.2 * self.q.double() @ self.k.double()[:, None].mT).masked_fill(hidden, -math.inf)
        lse = torch.logaddexp(scores.logsumexp(-1), torch.linspace(-1, 3, 5))
        self.lse = lse.float()
        self.shares = (scores - lse[..., None]).exp().mean(2).unflatten(-1, (entries, pooled)).sum(-1)

    def loss(self, q_index, k_index, weights, normalised=True):
        total = self.shares.sum(-1, keepdim=True).clamp(min=1e-300)
        scores = plain_scores(q_index, k_index, weights, self.seen).clamp(min=-1e300)
        terms = (self.shares / total).clamp(min=1e-300).log() - scores.log_softmax(-1)
        return (self.shares / (total if normalised else 1) * terms.masked_fill(~self.seen, 0)).sum()

    def check(self, results, dtype, normalised=True):
        leaves = [t.double().requires_grad_() for t in self.inputs.values()]
        loss = self.loss(*leaves, normalised)
        for name, got, want in zip(self.inputs, results, torch.autograd.grad(loss, leaves), strict=False):
            assert got.dtype == self.inputs[name].dtype
            assert_near(got, want, TOLERANCE[dtype], name)
        if normalised:
            assert_near(results[3], loss, TOLERANCE[torch.float32], "the loss")

    def fused(self, backend, **inputs):
        pooled = self.k.shape[1] // inputs["k_index"].shape[1]
        options = {
            "indices": self.indices,
            "keys_per_entry": pooled,
            "layout": self.layout,
            "backend": backend,
        }
        return indexer_kl_loss(self.q, self.k, **inputs, lse=self.lse, scale=0.2, **options)


@pytest.mark.parametrize(
    "sizes", [{}, {"queries": 150, "ratio": 1, "heads": 20}], ids=["small", "many_blocks"]
)
def test_the_dense_loss(backend, dtype, sizes):
    lesson = Lesson(dtype, sparse=False, **sizes)
    options = {"layout": lesson.layout, "backend": backend}
    statistics = dense_lightning_indexer_softmax_lse(*lesson.inputs.values(), **options)
    main = (lesson.lse - 1, torch.full_like(lesson.lse, math.e))
    results = dense_lightning_indexer_grad_kl_loss(
        lesson.q, lesson.k, *lesson.inputs.values(), *main, *statistics, scale=0.2, **options
    )
    lesson.check(results, dtype)


def test_the_sparse_loss_with_separate_rotary_parts(backend, dtype):
    lesson = Lesson(dtype, sparse=True)
    (q, q_rope), (k, k_rope) = lesson.q.split(32, -1), lesson.k.split(32, -1)
    options = {"q_rope": q_rope, "k_rope": k_rope, "layout": lesson.layout, "backend": backend}
    main = (lesson.lse, torch.ones_like(lesson.lse))
    results = sparse_lightning_indexer_grad_kl_loss(
        q, k, *lesson.inputs.values(), lesson.indices, *main, scale=0.2, **options
    )
    lesson.check(results, dtype)


def test_a_given_target(backend, dtype):
    lesson = Lesson(dtype, sparse=True)
    slots, used = lesson.indices.long().clamp(min=0), lesson.indices >= 0
    target = lesson.shares.gather(2, slots).float().masked_fill(~used, math.nan)
    results = sparse_lightning_indexer_kl_loss_grad(
        *lesson.inputs.values(), lesson.indices, target, layout=lesson.layout, backend=backend
    )
    lesson.check(results, dtype, normalised=False)
    softmax = plain_scores(*lesson.inputs.values(), lesson.seen).softmax(-1).nan_to_num()
    assert_near(results[3], softmax.gather(2, slots) * used, TOLERANCE[torch.float32])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("pooled", [1, 3])
def test_the_loss_with_autograd(backend, dtype, sparse, pooled):
    lesson = Lesson(dtype, sparse, pooled=pooled)
    assert_matches(partial(lesson.fused, backend), lesson.loss, lesson.inputs, dtype)


def test_the_main_attention_gets_no_gradient(backend):
    lesson = Lesson(torch.float32, sparse=True)
    for tensor in (lesson.q, lesson.k, lesson.lse):
        tensor.requires_grad_()
    assert not lesson.fused(backend, **lesson.inputs).requires_grad


def test_an_index_out_of_range_is_named(backend):
    lesson = Lesson(torch.float32, sparse=True)
    lesson.indices[1, 2, 0] = 7
    with pytest.raises(ValueError, match="indices holds 7 for query 32"):
        lesson.fused(backend, **lesson.inputs)


def test_threads_do_not_change_the_result(cpu_build, dtype):
    lesson = Lesson(dtype, sparse=False, queries=200, ratio=1, heads=8)
    assert_same_on_any_threads(partial(lesson.fused, cpu_build), lesson.inputs)
