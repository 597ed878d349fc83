from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from hmc_kernels._ops import head_loss as module
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._options import Scoring
from tests.parity import assert_matches

pytestmark = pytest.mark.accelerators


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(module, "BLOCK_LOGITS", 1000)
    monkeypatch.setattr(module, "_LEAST_ROWS", 1)


def plain(x, weight, labels, scoring, bias=None):
    scores = scoring.scale * functional.linear(x, weight, bias)
    scores = scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores
    options = {"ignore_index": scoring.ignore_index, "label_smoothing": scoring.label_smoothing}
    return functional.cross_entropy(scores, labels, reduction="none", **options)


def draw(tokens=45, hidden=40, vocabulary=101, dtype=torch.float32, **scoring):
    labels = torch.randint(vocabulary, (tokens,))
    labels[1::3] = scoring.get("ignore_index", -100)
    floats = (
        torch.randn(tokens, hidden),
        torch.randn(vocabulary, hidden) * hidden**-0.5,
        torch.randn(vocabulary),
    )
    inputs = {name: t.to(dtype) for name, t in zip(("x", "weight", "bias"), floats, strict=True)}
    return inputs | {"labels": labels, "scoring": Scoring(**scoring)}


@pytest.mark.parametrize(
    "scoring",
    [
        {},
        {"scale": 1 / 6, "ignore_index": 7},
        {"scale": 2.0, "cap": 1.5},
        {"label_smoothing": 0.2},
        {"cap": 1.5, "label_smoothing": 1.0},
    ],
)
def test_losses_and_gradients(backend, dtype, scoring):
    assert_matches(partial(head_loss, backend=backend), plain, draw(dtype=dtype, **scoring), dtype)


@pytest.mark.parametrize("trained", ["x weight", "weight", "x", "x weight bias"])
@pytest.mark.parametrize("scoring", [{}, {"scale": 0.5, "cap": 1.5, "label_smoothing": 0.1}])
def test_a_sum_of_the_losses(backend, dtype, trained, scoring, monkeypatch):
    monkeypatch.setattr(module, "BLOCK_LOGITS", 1)
    monkeypatch.setattr(module, "_MOST_ROUNDINGS", 1)
    inputs = draw(dtype=dtype, **scoring)
    frozen = {name: inputs.pop(name) for name in ("x", "weight", "bias") if name not in trained}
    run, wide = (
        partial(head_loss, **frozen, summed=True, backend=backend),
        {n: t.double() for n, t in frozen.items()},
    )
    assert_matches(run, lambda **leaves: plain(**leaves, **wide).sum(), inputs, dtype)


def test_a_float32_weight_beside_16_bit_inputs_and_an_ignored_nan(backend):
    inputs = draw() | {"bias": None}
    inputs["x"] = inputs["x"].bfloat16()

    def run(x, **rest):
        spoilt = x + torch.zeros_like(x).index_fill(0, torch.tensor(1), torch.nan)
        return head_loss(spoilt, **rest, summed=True, backend=backend)

    assert_matches(run, lambda **leaves: plain(**leaves).sum(), inputs, torch.bfloat16)


@given(st.integers(0, 70), st.integers(1, 70), st.integers(1, 1500))
def test_any_size_without_a_bias(backend, tokens, hidden, vocabulary):
    torch.manual_seed(tokens)
    inputs = draw(tokens, hidden, vocabulary) | {"bias": None}
    assert_matches(partial(head_loss, backend=backend), plain, inputs, torch.float32)


def test_large_logits_and_no_labels(backend):
    inputs, run = draw(scale=40.0), partial(head_loss, backend=backend)
    assert_matches(run, plain, inputs, torch.float16)  # its tolerance: float32 rounds these logits by 1e-5
    inputs["labels"].fill_(-100)
    assert not any(result.any() for result in assert_matches(run, plain, inputs, torch.float32).values())


@pytest.mark.parametrize("summed", [False, True])
def test_a_mean_over_no_labels_has_gradients_of_zero(backend, summed):
    inputs = draw()
    inputs["labels"].fill_(-100)
    leaves = [inputs[name].requires_grad_() for name in ("x", "weight", "bias")[: 3 - summed]]
    grads = torch.autograd.grad(head_loss(**inputs, summed=summed, backend=backend).sum() / 0, leaves)
    assert not any(grad.any() for grad in grads)


def test_a_nan_is_not_hidden(backend):
    inputs = draw()
    inputs["weight"][5, 0] = torch.nan
    assert head_loss(**inputs, backend=backend)[0].isnan()


def test_only_a_block_of_logits_is_ever_held(monkeypatch):
    sizes, reference = [], module.CrossEntropy.reference

    def counting(call, out):
        sizes.append(call.logits.numel())
        reference(call, out)

    monkeypatch.setattr(module.CrossEntropy, "reference", counting)
    assert_matches(partial(head_loss, backend="reference"), plain, draw(), torch.float32)
    assert max(sizes) <= 1000 and sum(sizes) == 2 * 30 * 101  # each counted token, once for each pass


@pytest.mark.parametrize("label", [101, -1])
def test_a_label_out_of_range_is_named(backend, label):
    inputs = draw()
    inputs["labels"][3] = label
    with pytest.raises(IndexError, match=f"label {label} is out of range: labels run from 0 to 100"):
        head_loss(**inputs, backend=backend)
