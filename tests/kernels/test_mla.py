import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels import Layout, sparse_flash_mla, sparse_flash_mla_backward
from tests.gpu.interpreter import interpret_one_in, interpret_only_if
from tests.parity import (
    TOLERANCE,
    assert_matches,
    assert_near,
    assert_same_on_any_threads,
    relative_error,
    with_gradients,
)

#: Otherwise a call that fell back would pass for parity.
pytestmark = [
    pytest.mark.accelerators,
    pytest.mark.filterwarnings("error:mla(_backward)? is running .* instead of triton"),
]


def named(indices, count):
    return (indices[..., None] == torch.arange(count)).any(-2)


def visible_entries(queries, tokens, entries, ratio):
    return torch.arange(entries) < (torch.arange(tokens - queries, tokens)[:, None] + 1) // ratio


def pick(shape, count, slots):
    """Distinct indices, with unused slots anywhere among them."""
    indices = torch.rand(*shape, max(count, slots)).argsort(-1)[..., :slots]
    return indices.masked_fill((indices >= count) | (torch.rand(indices.shape) < 0.2), -1).int()


def dense(
    q,
    ori_kv,
    cmp_kv=None,
    sinks=None,
    ori_sparse_indices=None,
    cmp_sparse_indices=None,
    window=(-1, 0),
    ratio=1,
):
    """A mask over all keys, as transformers goes. Returns the result, its lse and the probabilities."""
    (batch, queries, heads, width), tokens = q.shape, ori_kv.shape[1]
    distance = torch.arange(tokens - queries, tokens)[:, None] - torch.arange(tokens)
    left, right = (side if side >= 0 else math.inf for side in window)
    seen = ((distance <= left) & (-distance <= right)).expand(batch, -1, -1)
    seen, kv = seen if ori_sparse_indices is None else named(ori_sparse_indices, tokens), ori_kv
    if cmp_kv is not None:
        entries = visible_entries(queries, tokens, cmp_kv.shape[1], ratio).expand(batch, -1, -1)
        if cmp_sparse_indices is not None:
            entries = entries & named(cmp_sparse_indices, cmp_kv.shape[1])
        seen, kv = torch.cat((seen, entries), -1), torch.cat((ori_kv, cmp_kv), 1)
    scores = (q @ kv[:, None].mT * width**-0.5).masked_fill(~seen[:, :, None], -math.inf)
    sink = q.new_full((heads,), -1e4) if sinks is None else sinks
    logits = torch.cat((scores, sink.expand(batch, queries, heads)[..., None]), -1)
    shares = logits.softmax(-1)[..., :-1].to(q.dtype)
    return shares @ kv[:, None], logits.logsumexp(-1), shares


def plain(**inputs):
    return dense(**inputs)[0]


def fused(backend, ratio=1, **inputs):
    return sparse_flash_mla(**inputs, layout=Layout(ratio=ratio), backend=backend)[0]


def draw(batch=2, queries=21, tokens=21, heads=3, width=24, ratio=4, slots=3, dtype=torch.float32):
    return {
        "q": torch.randn(batch, queries, heads, width).to(dtype),
        "ori_kv": torch.randn(batch, tokens, width).to(dtype),
        "cmp_kv": torch.randn(batch, tokens // ratio, width).to(dtype),
        "sinks": torch.randn(heads),
        "cmp_sparse_indices": pick((batch, queries), tokens // ratio, slots),
        "window": (6, 0),
        "ratio": ratio,
    }


FORMS = {
    "sliding": lambda: {"cmp_kv": None, "cmp_sparse_indices": None},
    "all_visible": lambda: {"cmp_sparse_indices": None},
    "chosen": dict,
    "no_sinks": lambda: {"sinks": None},
    "causal": lambda: {"window": (-1, 0)},
    "both_ways": lambda: {"window": (2, 3)},
    "unbounded": lambda: {"window": (-1, -1)},
    "named_originals": lambda: {"ori_sparse_indices": pick((2, 21), 21, 5)},
    "no_slots": lambda: {"cmp_sparse_indices": torch.zeros(2, 21, 0, dtype=torch.int32)},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(backend, dtype, form):
    assert_matches(partial(fused, backend), plain, draw(dtype=dtype) | FORMS[form](), dtype)


@pytest.mark.parametrize(
    ("sizes", "window"),
    [
        pytest.param((2, 0, 9, 2, 8, 4, 2), 3, id="no_queries"),
        pytest.param((1, 1, 1, 1, 1, 1, 1), 0, id="smallest"),
        pytest.param((2, 3, 3, 2, 8, 4, 2), 3, id="no_entries"),
        pytest.param((3, 1, 700, 40, 130, 4, 150), 127, id="decoding"),
        pytest.param((1, 7, 45, 17, 33, 4, 5), 9, id="after_a_cache"),
        pytest.param((1, 300, 300, 2, 16, 2, 40), 280, id="many_blocks"),
        pytest.param((1, 4, 40, 70, 64, 4, 5), 9, id="many_heads"),
        pytest.param((1, 48, 140, 17, 128, 4, 9), 135, id="keys_read_in_place"),
    ],
)
def test_shapes(backend, dtype, sizes, window):
    interpret_only_if(backend, dtype != torch.float16)
    inputs = draw(*sizes, dtype=dtype) | {"window": (window, 0)}
    assert_matches(partial(fused, backend), plain, inputs, dtype)


@given(*(st.integers(1, most) for most in (40, 30, 20, 70, 5, 9, 12)), st.booleans())
@interpret_one_in(2)
def test_any_size(backend, queries, cached, heads, width, ratio, slots, window, narrow):
    torch.manual_seed(queries)
    dtype = torch.bfloat16 if narrow else torch.float32
    inputs = draw(2, queries, queries + cached - 1, heads, width, ratio, slots, dtype) | {
        "window": (window, 0)
    }
    assert_matches(partial(fused, backend), plain, inputs, dtype)


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@pytest.mark.parametrize("cached", [False, True])
def test_each_packed_sequence_gets_what_it_gets_alone(backend, dtype, cached):
    queries = [5, 0, 37, 2, 1]
    tokens = [count + 7 * cached for count in queries]
    alone = [draw(1, *sizes, dtype=dtype) for sizes in zip(queries, tokens, strict=True)]
    by_row = {
        "q": queries,
        "ori_kv": tokens,
        "cmp_kv": [t // 4 for t in tokens],
        "cmp_sparse_indices": queries,
    }
    inputs = {name: torch.cat([one[name][0] for one in alone]) for name in by_row} | {"sinks": torch.randn(3)}
    layout = Layout(
        ratio=4, cu_seq_lens_q=offsets(queries), cu_seq_lens_k=offsets(tokens) if cached else None
    )

    def one_by_one(sinks, **packed):
        pieces = zip(*(packed[name][None].split(by_row[name], 1) for name in by_row), strict=True)
        each = [dict(zip(by_row, piece, strict=True)) for piece in pieces]
        return torch.cat([plain(**one, sinks=sinks, window=(6, 0), ratio=4)[0] for one in each])

    run = partial(sparse_flash_mla, window=(6, 0), layout=layout, backend=backend)
    assert_matches(lambda **k: run(**k)[0], one_by_one, inputs, dtype)


def test_visible_counts_replace_the_causal_rule(backend):
    inputs = draw() | {"cmp_sparse_indices": None}
    first, visible = torch.randint(6, (2, 2, 21))
    entries = torch.arange(5).expand(2, 21, 5)
    chosen = entries.masked_fill((entries < first[..., None]) | (entries >= visible[..., None]), -1)

    def run(layout, ratio, **inputs):
        return sparse_flash_mla(**inputs, layout=layout, backend=backend)[0]

    got = with_gradients(partial(run, Layout(visible=visible, first=first)), inputs)
    want = with_gradients(partial(run, Layout(causal=False)), inputs | {"cmp_sparse_indices": chosen})
    torch.testing.assert_close(got, want)


def test_the_raw_backward_has_six_results(backend, dtype):
    inputs = draw(dtype=dtype) | {"ori_sparse_indices": pick((2, 21), 21, 5), "ratio": 4}
    want = with_gradients(plain, inputs, widen=True)
    _, lse, shares = dense(
        **{n: t.double() if n in ("q", "ori_kv", "cmp_kv") else t for n, t in inputs.items()}
    )
    arguments = {name: t for name, t in inputs.items() if name != "ratio"} | {"layout": Layout(ratio=4)}
    out, got_lse = sparse_flash_mla(**arguments, backend=backend)
    assert got_lse.dtype == torch.float32
    assert_near(got_lse, lse, TOLERANCE[torch.float32])
    grad = (16 * torch.randn(out.shape, generator=torch.Generator().manual_seed(1))).round().div(16).to(dtype)
    *grads, ori_norm, cmp_norm = sparse_flash_mla_backward(grad, out, got_lse, **arguments, backend=backend)
    for name, got in zip(("q", "ori_kv", "cmp_kv", "sinks"), grads, strict=True):
        assert_near(got, want[f"gradient of {name}"], TOLERANCE[dtype], name)
    for got, part, start in ((ori_norm, "ori", 0), (cmp_norm, "cmp", 21)):
        indices = inputs[f"{part}_sparse_indices"].long()
        by_slot = shares.mean(2).gather(2, start + indices.clamp(min=0)) * (indices >= 0)
        assert_near(got, by_slot, TOLERANCE[torch.float32], part)


def test_results_whose_input_is_absent_are_empty(backend):
    q, kv = torch.randn(1, 5, 2, 8), torch.randn(1, 5, 8)
    results = sparse_flash_mla_backward(q, *sparse_flash_mla(q, kv, backend=backend), q, kv, backend=backend)
    assert [t.numel() for t in results] == [80, 40, 0, 0, 0, 0]


@pytest.mark.parametrize("sinks", [None, torch.tensor([0.5, -math.inf, 2.0])])
def test_a_query_with_no_keys_and_keys_that_are_never_read(backend, sinks):
    q, kv = torch.randn(1, 2, 3, 8).requires_grad_(), torch.randn(1, 4, 8)
    kv[0, 0] = kv[0, 3] = math.nan
    indices = torch.tensor([[[-1, -1], [-1, 2]]])
    out, lse = sparse_flash_mla(
        q, kv.requires_grad_(), sinks=sinks, ori_sparse_indices=indices, backend=backend
    )
    assert not out[0, 0].any() and out[0, 1].all()
    assert torch.equal(lse[0, 0], torch.full((3,), -math.inf) if sinks is None else sinks)
    out.sum().backward()
    assert q.grad.isfinite().all() and kv.grad.any(2).tolist() == [[False, False, True, False]]


def test_large_scores_do_not_overflow(backend):
    inputs = draw(1, 200, 200, ratio=2, slots=60) | {"window": (150, 0)}
    inputs["q"] *= 60
    assert_near(fused(backend, **inputs), with_gradients(plain, inputs, widen=True)["output 0"], 1e-4)


def test_error_is_no_larger_than_plain_torchs(backend, dtype):
    inputs = draw(1, 128, 128, 16, 64, slots=16, dtype=dtype) | {"window": (31, 0)}
    want = with_gradients(plain, inputs, widen=True)
    ours, stock = with_gradients(partial(fused, backend), inputs), with_gradients(plain, inputs)
    for name in want:
        noise = 2.5 if dtype == torch.float32 or "sinks" in name else 1.1
        assert relative_error(ours[name], want[name]) <= noise * relative_error(stock[name], want[name]), name


@pytest.mark.parametrize("queries", [1, 300])
def test_threads_do_not_change_the_result(cpu_build, dtype, queries):
    inputs = draw(1, queries, 300, 40, 80, slots=30, dtype=dtype) | {"window": (150, 0)}
    assert_same_on_any_threads(partial(fused, cpu_build), inputs)


def test_strided_operands(backend):
    inputs = draw()
    inputs["q"] = inputs["q"].transpose(1, 2).contiguous().transpose(1, 2)
    inputs["ori_kv"] = torch.randn(2, 30, 40)[:, 9:, 3:27]
    inputs["cmp_sparse_indices"] = inputs["cmp_sparse_indices"].long().mT.contiguous().mT
    assert_matches(partial(fused, backend), plain, inputs, torch.float32)


@pytest.mark.parametrize(
    ("operand", "change", "error", "message"),
    [
        ("q", lambda t: t[0], ValueError, r"q has shape .* \[B, S, H, d\]"),
        ("ori_kv", lambda t: t[:1], ValueError, "ori_kv has shape"),
        ("cmp_kv", lambda t: t.half(), TypeError, "cmp_kv has dtype"),
        ("cmp_kv", lambda t: None, ValueError, "cmp_sparse_indices needs cmp_kv"),
        ("sinks", lambda t: t[:2], ValueError, "sinks has shape"),
        ("window", lambda t: 7, ValueError, "window must be two integers"),
        ("cmp_sparse_indices", lambda t: t.float(), TypeError, "cmp_sparse_indices has dtype"),
        ("cmp_sparse_indices", lambda t: t * 0 + 5, ValueError, "holds 5 for query 0, .* -1 to 4"),
        ("cmp_sparse_indices", lambda t: t * 0 - 2, ValueError, "holds -2"),
        ("cmp_sparse_indices", lambda t: t.long() * 0 + 2**32, ValueError, f"holds {2**32}"),
    ],
)
def test_bad_input_is_named(backend, operand, change, error, message):
    inputs = draw()
    with pytest.raises(error, match=message):
        fused(backend, **inputs | {operand: change(inputs[operand])})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cu_seq_lens_q": [0, 4, 11]}, r"cu_seq_lens_q is \[0, 4, 11\], .* end at 12"),
        ({"cu_seq_lens_q": [1, 4, 12]}, "must start at 0"),
        ({"cu_seq_lens_q": [0, 13, 12]}, "never fall"),
        ({"cu_seq_lens_q": []}, "must start at 0"),
        ({"cu_seq_lens_k": [0, 4, 99]}, "cu_seq_lens_k is"),
        ({"cu_seq_lens_k": [0, 12]}, "cu_seq_lens_k has shape"),
        ({"cu_seq_lens_cmp": [0, 1, 4]}, "cu_seq_lens_cmp is"),
        ({"cu_seq_lens_q": [0, 5, 12]}, "worked out from the ratio"),
        ({"visible": [2] * 12}, "visible holds 2 for query 0"),
        ({"first": [-1] * 12}, "first holds -1"),
    ],
)
def test_lengths_that_do_not_add_up_are_named(backend, fields, message):
    tensors = {
        name: torch.tensor(v, dtype=torch.int64)
        for name, v in ({"cu_seq_lens_q": [0, 4, 12]} | fields).items()
    }
    q, kv, entries = torch.randn(12, 2, 8), torch.randn(12, 8), torch.randn(3, 8)
    with pytest.raises(ValueError, match=message):
        sparse_flash_mla(q, kv, entries, layout=Layout(ratio=4, **tensors), backend=backend)


def test_an_index_cannot_reach_the_next_packed_sequence(backend):
    layout, indices = Layout(cu_seq_lens_q=offsets([4, 8])), torch.full((12, 1), 4)
    with pytest.raises(ValueError, match="holds 4 for query 0"):
        sparse_flash_mla(
            torch.randn(12, 2, 8),
            torch.randn(12, 8),
            ori_sparse_indices=indices,
            layout=layout,
            backend=backend,
        )
