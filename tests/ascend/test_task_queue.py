"""A call that fails inside torch_npu's task queue ends it, and nothing may then pass for a fallback."""

import pytest
import torch

import hmc_hf
from hmc_kernels import Routing, moe_ffn, route
from hmc_kernels._backends.ascend import task_queue
from tests.ascend.backend import install
from tests.ascend.contract import calls, stand_in
from tests.ascend.test_guards import failing_after, small_experts
from tests.ascend.training import build, train_beside
from tests.model_parity import patch

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
INNER = "The Inner error is reported as above. The process exits for this inner error"


@pytest.fixture
def checked_in_the_queue(monkeypatch):
    monkeypatch.setenv(task_queue.VARIABLE, "2")


@pytest.mark.parametrize("working_calls", [0, 2], ids=["in the self-check", "after it"])
@pytest.mark.parametrize(
    ("level", "error", "way_out"),
    [
        ("2", INNER, "TASK_QUEUE_ENABLE=1"),
        ("2", "call aclnnGroupedMatmulV5 failed", "TASK_QUEUE_ENABLE=1"),
        ("1", INNER, "ASCEND_LAUNCH_BLOCKING=1"),
    ],
)
def test_a_refused_call_is_fatal_and_stays_so(monkeypatch, level, error, way_out, working_calls):
    monkeypatch.setenv(task_queue.VARIABLE, level)
    backend = install(monkeypatch, failing_after(working_calls, error))
    with pytest.raises(RuntimeError, match=f"(?s){error}.*task queue has ended.*{way_out}"):
        moe_ffn(*small_experts(), backend="ascend")
    with pytest.raises(RuntimeError, match="task queue has ended"):  # torch_npu raises only once
        route(torch.randn(3, 8), Routing(top_k=2), backend="ascend")
    assert not backend.fallbacks


def test_a_kernel_that_cann_lacks_never_reaches_the_queue(monkeypatch, checked_in_the_queue):
    install(monkeypatch, failing_after(0, "aclnnGroupedMatmulV5 not in libopapi.so"))
    operands = small_experts()
    assert torch.equal(moe_ffn(*operands, backend="ascend"), moe_ffn(*operands, backend="reference"))


@pytest.mark.parametrize("chip", ["A5"])
def test_an_operator_that_may_be_refused_is_not_tried(checked_in_the_queue, ascend):
    with pytest.warns(hmc_hf.FallbackWarning, match="does not list npu_grouped_matmul .* to try it"):
        moe_ffn(*small_experts(), backend="ascend")
    with pytest.raises(hmc_hf.LowPrecisionCapabilityError, match="set TASK_QUEUE_ENABLE=1"):
        hmc_hf.patch_model(build("qwen3_moe"), mxfp8=True, backend="ascend")
    assert not calls


@pytest.mark.parametrize("chip", ["A3"])
def test_a_model_trains_on_all_that_is_listed(checked_in_the_queue, ascend):
    train_beside(patch(build("deepseek_v32"), backend="ascend"), build("deepseek_v32").float(), 1e-2, 1)
    assert not ascend.fallbacks.keys() & {"route", "moe_ffn", "indexer", "mla", "mla_backward"}


def test_the_self_check_makes_no_call_beyond_a_limit(monkeypatch):
    backend = install(monkeypatch, stand_in("A3"))
    kernel = backend.toolkit.kernels["moe_ffn"]
    backend.toolkit.kernels["moe_ffn"] = kernel._replace(
        unsupported_reason=lambda call, out: None if len(call.x) == 5 else "only 5"
    )
    with pytest.warns(hmc_hf.FallbackWarning, match="cannot take the self-check's call: only 5"):
        moe_ffn(*small_experts(), backend="ascend")
    assert not calls
