import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.model_parity import assert_same, generate, tokens, train_step, twins


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v3", "gpt_oss"])
@pytest.mark.sampled("gpt_oss")
def test_training_at_three_lengths_and_then_generating(model_type, launches):
    no_dense_layer = {"first_k_dense_replace": 0} if model_type == "deepseek_v3" else {}
    stock, patched = twins(model_type, num_hidden_layers=1, **no_dense_layer)
    counter = CompileCounterWithBackend("aot_eager")
    patched.compile(backend=counter, fullgraph=True)
    for length in (50, 57, 64):
        assert_same(train_step(patched, tokens(2, length)), train_step(stock, tokens(2, length)))
    assert counter.frame_count == 2  # one for the first length, and one for any
    ids = tokens(2, 64, seed=1)  # routed differently
    assert_same(train_step(patched, ids), train_step(stock, ids))
    assert counter.frame_count == 2
    assert launches["moe_backward"] == launches["route_backward"] >= 4
    assert_same(generate(patched, tokens(1, 9), 3), generate(stock, tokens(1, 9), 3))


@pytest.mark.sweep
@pytest.mark.slow
def test_the_default_compiler(launches, monkeypatch):
    # Inductor would spend half of this test on finding out which vector instructions it can use.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)  # a worker would import torch again
    stock, patched = twins("granitemoe", backend="auto", num_hidden_layers=1)
    patched.compile(fullgraph=True)
    assert_same(train_step(patched, tokens(1, 50)), train_step(stock, tokens(1, 50)))
    assert launches["route_backward"] == 1
