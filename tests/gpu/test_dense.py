"""What the parity tests do not show of the norms, rotary embeddings and the loss, ours and Liger-Kernel's."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hmc_kernels import FallbackWarning
from hmc_kernels._ops.head_loss import HeadLoss, Losses, head_loss
from hmc_kernels._options import Norm
from tests import tiny_models
from tests.gpu import interpreter
from tests.gpu.backend import triton_backend, with_liger
from tests.kernels import test_dense, test_head_loss
from tests.model_parity import assert_same, patch, rows, tokens, train_step
from tests.parity import assert_matches

pytestmark = interpreter.NO_FALLBACK
ON_A_GPU = torch.cuda.is_available()


@pytest.fixture
def triton(monkeypatch):
    with triton_backend(monkeypatch, checks_itself=True) as backend:
        yield backend


@pytest.fixture
def liger(triton, monkeypatch):
    """The interpreter has no rsqrt of libdevice's, and is wrong in Liger's bfloat16."""
    import triton.language as tl

    kernels, modules = with_liger()
    triton.toolkit.kernels.update(kernels)
    if not ON_A_GPU:
        monkeypatch.setattr(modules["liger_kernel.ops.rms_norm"], "rsqrt", lambda x: tl.rsqrt(x))
    return triton


def check_norm(width, dtype, **switches):
    inputs = {"x": torch.randn(2, 5, width).to(dtype), "weight": torch.randn(width).to(dtype)}
    run = partial(test_dense.rms_norm, norm=Norm(epsilon=0.01, **switches), backend="triton")
    assert_matches(
        run, partial(test_dense.plain_norm, offset=switches.get("weight_offset", 0)), inputs, dtype
    )


def check_loss(dtype, **scoring):
    inputs = test_head_loss.draw(7, dtype=dtype, **scoring) | {"bias": None}
    run = partial(head_loss, summed=True, backend="triton")
    assert_matches(run, lambda **leaves: test_head_loss.plain(**leaves).sum(), inputs, dtype)


@pytest.mark.parametrize("switches", [{"round_before_weight": True}, {"weight_offset": 1.0}])
def test_ligers_norm_takes_the_wide_rows(liger, switches):
    check_norm(1100, torch.bfloat16 if ON_A_GPU else torch.float16, **switches)
    assert [list(notes) for notes in liger.notes.values()] == [
        ["rms_norm ran on Liger-Kernel"],
        ["rms_norm_backward ran on Liger-Kernel"],
    ]
    check_norm(128, torch.float32, **switches)
    assert "suits only 1024 to 8192" in list(liger.notes["rms_norm"])[1]


@pytest.mark.parametrize(
    ("scoring", "note"),
    [({}, "ran on Liger"), ({"label_smoothing": 0.1}, "ran on Liger"), ({"scale": 0.5}, "does not scale")],
)
def test_ligers_loss_takes_unscaled_logits(liger, scoring, note):
    check_loss(torch.float32, **scoring)
    assert all(note in said for said in liger.notes["cross_entropy"]) and liger.ran == {"cross_entropy"}


def test_a_liger_of_another_version_gives_way_to_our_kernel(liger):
    def changed(Y_ptr): ...

    theirs = liger.kernel("rms_norm")
    other = type("Kernel", (), {"fn": staticmethod(changed)})
    liger.toolkit.kernels["rms_norm"] = theirs._replace(run=partial(theirs.run.func, other))
    with pytest.warns(FallbackWarning, match="Liger-Kernel was not used .* not as in version"):
        check_norm(1024, torch.float32)
    assert not liger.fallbacks
    liger.verdicts.clear()


@pytest.mark.skipif(ON_A_GPU, reason="it counts torch's products on the host")
@pytest.mark.parametrize(("needs", "products"), [(("x", "weight"), 3), (("x",), 2)])
def test_the_summed_loss_multiplies_by_the_head_three_times(triton, needs, products):
    call = HeadLoss(**test_head_loss.draw(16, 8, 32) | {"bias": None}, summed=True)
    call.apply("triton", needs)  # the self-check
    with FlopCounterMode(display=False) as counter:
        call.run(out := call.outputs(triton.empty, needs), "triton")
        call.backward(out, Losses(**dict.fromkeys(vars(out)) | {"losses": torch.ones(())}), needs, "triton")
    assert counter.get_total_flops() == products * 2 * 16 * 8 * 32


def test_the_heads_products_are_torchs_with_no_fallback(triton, monkeypatch):
    monkeypatch.setattr("hmc_kernels._core.dispatch.served_by", lambda like: "cpu")  # as in a rehearsal
    check_loss(torch.float32)
    assert not triton.fallbacks


@pytest.mark.skipif(ON_A_GPU, reason="it looks into the interpreter")
def test_ragged_rows_stay_in_bounds(triton, monkeypatch):
    faults = interpreter.watch_memory(monkeypatch)
    check_norm(70, torch.float32)
    test_dense.test_rotary("triton", torch.float32, 40, 18, 2)
    test_dense.test_pair_rotary("triton", torch.float32, {"epsilon": 0.1}, 2, 37, 6)
    assert not faults
    check_loss(torch.float32)
    assert faults == {"_cross_entropy reads what it writes"}  # each value, by the thread that has read it


@pytest.mark.parametrize("model_type", ["qwen3_moe", pytest.param("qwen3_next", marks=pytest.mark.sweep)])
def test_a_patched_model_trains_as_stock_does(triton, model_type):
    """The gates and experts have their own tests, and would only cost the interpreter time."""
    stock = tiny_models.build(model_type, **{"num_hidden_layers": 1} if model_type == "qwen3_moe" else {})
    others = dict.fromkeys(("gates", "experts", "linear_attention"), False)
    model, ids = patch(copy.deepcopy(stock), backend="triton", fused_loss=True, **others), tokens()
    got, want = train_step(model, ids), train_step(stock, ids)
    assert_same(got, {name: value for name, value in want.items() if name != "logits"})
    assert {"rms_norm", "rms_norm_backward", "cross_entropy"} <= triton.ran
    assert {row.backend for row in rows(model, "norm", "loss") if row.patched} == {"triton"}


@pytest.mark.skipif(not ON_A_GPU, reason="it needs a GPU")
def test_generate_with_a_static_cache_runs_as_a_cuda_graph():
    from torch._dynamo.utils import counters

    model, ids = patch(tiny_models.build("qwen3_moe")).cuda().eval(), tokens(1, 5).cuda()
    generate = partial(model.generate, ids, max_new_tokens=8, do_sample=False)
    counters.clear()
    assert torch.equal(generate(cache_implementation="static"), generate())
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]
