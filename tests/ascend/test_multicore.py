"""Huawei's megakernels, as far as a mock can show."""

import copy
import functools
import sys
import warnings
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import hmc_hf
from hmc_kernels import Activation, Experts, Gate, HyperBoundary, Routing
from hmc_kernels._backends.multicore import library
from tests import ranks
from tests.ascend import multicore
from tests.ascend.backend import ascend_backend
from tests.ascend.contract import calls as npu_calls
from tests.ascend.contract import wheel
from tests.ascend.multicore import calls
from tests.ascend.test_models import EXPERTS, compare_across_ranks
from tests.ascend.training import build, choosing_alike
from tests.model_parity import patch, rows, train_step
from tests.parity import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")


def install(monkeypatch, folder):
    monkeypatch.setitem(sys.modules, "hyper_multicore", module := multicore.mock_module())
    monkeypatch.setenv(library.OPERATOR_PATH, str(folder))
    monkeypatch.setattr(
        library, "_environment_at_start", lambda: f"{library.OPERATOR_PATH}={folder}".encode()
    )
    library.load.cache_clear()
    return module


@pytest.fixture
def mock(monkeypatch, tmp_path):
    with ascend_backend(monkeypatch, "A2"):
        yield install(monkeypatch, tmp_path)
    library.load.cache_clear()


def assert_like_the_reference(module, *inputs):
    results = []
    for module.backend in ("reference", "ascend"):
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in inputs]
        outputs = module(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        loss = sum((out * torch.randn(out.shape)).sum() for out in outputs if out.is_floating_point())
        trained = [t for t in (*leaves, *module.parameters()) if t.requires_grad]
        results.append([*outputs, *torch.autograd.grad(loss, trained, materialize_grads=True)])
    for want, got in zip(*results, strict=True):
        assert got.dtype == want.dtype
        if want.abs().max() < 1e-5:  # zero by cancellation, as the gradient of one normalised weight is
            assert got.abs().max() < 1e-5
        else:
            assert relative_error(got, want.double()) < 3e-2


def gate(**switches):
    module = Gate(
        16, 12, Routing(**{"top_k": 3, "score": "sqrtsoftplus", "scale": 1.5} | switches), selection_bias=True
    )
    module.bias.normal_(std=0.1)
    return module, torch.randn(2, 9, 16)


def vision_gate():
    module = Gate(16, 12, Routing(top_k=3, score="sqrtsoftplus"), selection_bias=True, vision_bias=True)
    module.bias.normal_(std=0.1)
    module.vision_bias.normal_()
    module.forward = functools.partial(module.forward, vision_mask=(torch.rand(9, 2) < 0.5).T)
    return module, torch.randn(2, 9, 16)


def experts(limit=None, dtype=torch.bfloat16, **options):
    module = Experts(32, 24, 5, Activation(limit=limit), dtype=dtype, **options)
    return module, torch.randn(19, 32).to(dtype), torch.randint(6, (19, 2)), torch.rand(19, 2)


def boundary(tokens=64, hidden=128):
    mixes = torch.rand(2, tokens, 4), torch.rand(2, tokens, 4), torch.rand(2, tokens, 4, 4) / 2
    streams = torch.randn(2, tokens, 4, hidden).bfloat16(), torch.randn(2, tokens, hidden).bfloat16()
    return HyperBoundary(hidden, shifted=True), *streams, *mixes


def transposed_experts():
    module, *inputs = experts()
    for weight in module.parameters():
        weight.data = weight.data.mT.contiguous().mT
    return module, *inputs


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("MegaGate", gate),
        ("MegaGate", vision_gate),
        ("MegaGate", lambda: gate(top_k=1)),
        ("MegaGate", lambda: gate(top_k=1, normalize=False)),
        ("MegaMoeExperts", experts),
        ("MegaMoeExperts", lambda: experts(limit=1.0)),
        ("MegaMoeExperts", transposed_experts),
        ("MegaMhc", boundary),
        ("MegaMhc", lambda: boundary()[:2]),
    ],
)
def test_each_kernel_gives_the_references_results(mock, name, make):
    assert_like_the_reference(*make())
    assert library.load().outcomes == {name: {None: None}} and not npu_calls


@pytest.mark.parametrize(
    "revision",
    [
        {"MegaMoeExperts": multicore.LaterMegaMoeExperts},
        {
            "MegaMoeExperts": multicore.LatestMegaMoeExperts,
            "MegaMoeNumericsOptions": multicore.LatestNumericsOptions,
            "SwiGLUParameters": multicore.SwiGLUParameters,
        },
    ],
    ids=["numerics_options", "activation"],
)
def test_the_clamp_of_a_later_revision(mock, revision):
    vars(mock).update(revision)
    assert_like_the_reference(*experts(limit=1.0))
    assert library.load().outcomes == {"MegaMoeExperts": {None: None}}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (vision_gate, "this revision takes no vision mask"),
        (lambda: gate(top_k=1), "top_k must be at least 2"),
    ],
)
def test_what_an_earlier_gate_does_not_take_runs_on_ours(mock, make, reason):
    mock.MegaGate = multicore.EarlierMegaGate
    with pytest.warns(hmc_hf.FallbackWarning, match=f"MegaGate is not used: .*{reason}"):
        assert_like_the_reference(*make())


def test_a_bad_vision_mask_is_named(mock):
    module, x = vision_gate()
    module.backend = "ascend"
    with pytest.raises(ValueError, match="vision_mask"):
        Gate.forward(module, x, vision_mask=torch.ones(5, dtype=torch.bool))


def test_a_refusal_inside_the_task_queue_is_fatal(mock, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("The Inner error is reported as above. The process exits for this inner error")

    module, x = gate()
    module.backend = "ascend"
    module(x)
    with monkeypatch.context() as refusing:
        refusing.setattr(multicore.MegaGate, "forward", refuse)
        with pytest.raises(RuntimeError, match="task queue has ended"):
            module(x)
    with pytest.raises(RuntimeError, match="task queue has ended"):
        module(x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gate(normalize=False), "one normalisation"),
        (lambda: gate(groups=3, top_groups=2), "no groups"),
        (lambda: experts(bias=True), "no bias"),
        (lambda: experts(dtype=torch.float32), "only bfloat16"),
        (lambda: boundary(tokens=20), "at least 128 tokens"),
        (lambda: boundary(hidden=96), "in steps of 128"),
    ],
)
def test_beyond_a_limit_our_operator_runs(mock, make, reason):
    with pytest.warns(hmc_hf.FallbackWarning, match=f"hyper_multicore's .* is not used: .*{reason}"):
        assert_like_the_reference(*make())
    assert not calls


def test_the_unshifted_boundary_is_another_model(mock):
    module, *inputs = boundary()
    module.shifted = False
    assert_like_the_reference(module, *inputs)
    assert not calls


@pytest.mark.parametrize("make", [gate, experts, boundary])
def test_off_an_npu_the_library_is_not_looked_for(mock, make):
    module, *inputs = make()
    module(*inputs)
    assert not library.load.cache_info().misses


def test_a_boundary_without_a_norm_runs_on_ours(mock):
    module, *inputs = boundary()
    module.weight = None
    with pytest.warns(hmc_hf.FallbackWarning, match="MegaMhc is not used: it always has a comb and a norm"):
        assert_like_the_reference(module, *inputs)


def test_a_failure_after_the_self_check_falls_back_from_then_on(mock, monkeypatch):
    module, *inputs = experts(backend="ascend")
    module(*inputs)
    monkeypatch.setattr(
        multicore.MegaMoeExperts, "__call__", failing := Mock(side_effect=RuntimeError("no kernel"))
    )
    with pytest.warns(hmc_hf.FallbackWarning, match="is not used: it failed with RuntimeError: no kernel"):
        assert_like_the_reference(module, *inputs)
    module(*inputs)
    assert failing.call_count == 1


def test_a_wrong_backward_is_caught(mock, monkeypatch):
    right = multicore.MegaMoeExperts.__call__

    def wrong(self, hidden, ids, weights, **kwargs):
        return right(self, hidden, ids, weights.detach(), **kwargs)

    monkeypatch.setattr(multicore.MegaMoeExperts, "__call__", wrong)
    with pytest.warns(hmc_hf.FallbackWarning, match="MegaMoeExperts is not used: it failed the self-check"):
        assert_like_the_reference(*experts())
    assert npu_calls["npu_grouped_matmul"]


def test_a_changed_interface_falls_back(mock):
    mock.MegaGate = lambda hidden_size: None
    with pytest.warns(hmc_hf.FallbackWarning, match="MegaGate is not used: it failed with TypeError"):
        assert_like_the_reference(*gate())


@pytest.mark.parametrize("inference", [False, True])
def test_a_patched_model_uses_them_from_inside_a_checkpoint_or_inference(mock, inference):
    stock = build("deepseek_v4", torch.bfloat16)
    model, ids = patch(copy.deepcopy(stock), backend="ascend"), torch.arange(3, 27)[None]
    model.activation_checkpointing_enable()
    with choosing_alike(model, stock), torch.inference_mode(inference):
        want, got = (
            one(ids).logits if inference else train_step(one, ids)["logits"] for one in (stock, model)
        )
    assert relative_error(got, want.double()) < 5e-2
    assert library.load().outcomes == {"MegaGate": {None: None}, "MegaMoeExperts": {None: None}}
    assert {(row.backend, row.reason) for row in rows(model, "experts")} == {("ascend", "on hyper_multicore")}


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [(library.SWITCH, "0", "turns it off"), (library.OPERATOR_PATH, "", "is not set, and it is too late")],
)
def test_it_is_off_when_told_or_without_its_operators(mock, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    assert_like_the_reference(*experts())
    assert reason in library.load() and not calls


def expert_parallel(path):
    warnings.simplefilter("ignore")
    with pytest.MonkeyPatch.context() as monkeypatch, ascend_backend(monkeypatch, "A3") as backend:
        install(monkeypatch, path)
        compare_across_ranks(path, torch.bfloat16, 5e-2)
        assert library.load().outcomes == {"MegaMoeExperts": {None: None}}
        assert_like_the_reference(*experts())  # by itself, as under data parallelism
        assert not npu_calls["npu_grouped_matmul"]

        if dist.get_rank() == 1:  # all ranks must fall back together
            right = multicore.MegaMoeExperts.__call__
            monkeypatch.setattr(multicore.MegaMoeExperts, "__call__", lambda *a, **k: 2 * right(*a, **k))
        library.load.cache_clear()
        backend.verdicts.clear()
        compare_across_ranks(path, torch.bfloat16, 5e-2)
        assert None not in library.load().outcomes["MegaMoeExperts"]
        assert backend.ran >= EXPERTS


@pytest.mark.slow
def test_one_kernel_runs_an_expert_parallel_layer(tmp_path):
    wheel()
    # Every token takes every expert, so that no near tie can fall the other way.
    build("qwen3_moe", num_experts=4, num_experts_per_tok=4, num_hidden_layers=2).save_pretrained(tmp_path)
    ranks.run(2, expert_parallel, tmp_path)
