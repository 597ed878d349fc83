"""What makes a first run safe: the self-check, limits, capability errors and refusals that do not wait."""

import copy
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import hmc_hf
from hmc_hf import LowPrecisionCapabilityError, _loading, _machine
from hmc_hf._finetune import options
from hmc_kernels import Activation, Layout, Routing, lightning_indexer, moe_ffn, route
from hmc_kernels._backends.ascend.runs import runs_of
from hmc_kernels._backends.ascend.runtime import CHIPS as CHIPS_BY_OPERATOR
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._backends.device.toolkit import UnavailableError
from hmc_kernels._core import deferred
from hmc_kernels._core.checks import checked_ends
from hmc_kernels._core.keys import Keys
from hmc_kernels._core.shared_spans import spans_follow_from
from tests.ascend.backend import install
from tests.ascend.contract import stand_in
from tests.ascend.emulations import ContractError
from tests.ascend.training import build, train_beside
from tests.kernels.test_indexer import draw
from tests.model_parity import patch, rows, train_step

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")


def spoiled(operator):
    """Its first result is a tenth too large, or if that holds ids or codes, shifted by one."""

    def spoil(tensor):
        if tensor.is_floating_point() and tensor.element_size() > 1:
            return 1.1 * tensor
        return (
            tensor.view(torch.uint8).roll(1, 0).view(tensor.dtype)
            if tensor.dtype.itemsize == 1
            else 0 * tensor
        )

    def run(*args, **kwargs):
        result = operator(*args, **kwargs)
        return spoil(result) if torch.is_tensor(result) else type(result)([spoil(result[0]), *result[1:]])

    return run


@pytest.mark.parametrize(
    ("name", "function", "kind"),
    [
        ("npu_grouped_matmul", "moe_ffn", "experts"),
        ("npu_mhc_sinkhorn", "mhc", "hyper_connection"),
        ("npu_sparse_flash_attention_grad", "mla_backward", "attention"),
    ],
)
def test_a_wrong_operator_is_caught_and_the_model_stays_right(monkeypatch, name, function, kind):
    torch_npu, stock = stand_in("A5"), build("deepseek_v4")
    setattr(torch_npu, name, spoiled(getattr(torch_npu, name)))
    backend, model = install(monkeypatch, torch_npu), patch(copy.deepcopy(stock), backend="ascend")
    with pytest.warns(hmc_hf.FallbackWarning, match=f"{function} is running .* failed the self-check"):
        train_beside(model, stock.float(), 1e-2, steps=1)
    assert "mla" in backend.ran
    assert all("failed the self-check" in row.reason for row in rows(model, kind) if row.patched)


def small_experts():
    stacks = torch.randn(4, 16, 8), torch.randn(4, 8, 8)
    return torch.randn(5, 8), torch.randint(4, (5, 2)), torch.rand(5, 2), *stacks


def failing_after(working_calls, message):
    torch_npu = stand_in("A3")
    results = iter([torch_npu.npu_grouped_matmul] * working_calls)

    def failing(*args, **kwargs):
        if operator := next(results, None):
            return operator(*args, **kwargs)
        raise RuntimeError(message)

    torch_npu.npu_grouped_matmul = failing
    return torch_npu


@pytest.mark.parametrize("working_calls", [0, 2], ids=["in the self-check", "after it"])
def test_an_operator_without_a_kernel_falls_back(monkeypatch, working_calls):
    install(monkeypatch, failing_after(working_calls, "aclnnGroupedMatmulV5 not in libopapi.so"))
    operands = small_experts()
    with pytest.warns(hmc_hf.FallbackWarning, match="RuntimeError: aclnnGroupedMatmulV5 not in libopapi.so"):
        assert torch.equal(moe_ffn(*operands, backend="ascend"), moe_ffn(*operands, backend="reference"))


def test_running_out_of_memory_is_no_verdict_on_a_kernel(monkeypatch):
    def full(*args, **kwargs):
        raise RuntimeError("NPU out of memory. Tried to allocate 2 GiB")

    torch_npu = stand_in("A3")
    torch_npu.npu_grouped_matmul = full
    backend = install(monkeypatch, torch_npu)
    with pytest.raises(RuntimeError, match="NPU out of memory"):
        moe_ffn(*small_experts(), backend="ascend")
    assert not backend.verdicts


def test_the_self_check_leaves_the_random_state_alone(ascend):
    operands, before = small_experts(), torch.get_rng_state()
    moe_ffn(*operands, backend="ascend")
    assert ascend.verdicts and torch.equal(torch.get_rng_state(), before)


def many_experts(experts, top_k):
    routes = torch.zeros(1, top_k, dtype=torch.int64), torch.ones(1, top_k)
    stacks = torch.ones(experts, 2, 2), torch.ones(experts, 2, 2)
    return moe_ffn(
        torch.ones(1, 2), *routes, *stacks, activation=Activation(function="relu2"), backend="ascend"
    )


def top_k(count=2, **sizes):
    return lightning_indexer(**draw(1, 7, **sizes, dtype=torch.bfloat16), top_k=count, backend="ascend")


@pytest.mark.parametrize(
    ("call", "within", "beyond", "reason"),
    [
        (lambda n: route(torch.randn(2, n), Routing(top_k=2), backend="ascend"), 2048, 2049, "2048 experts"),
        (lambda n: many_experts(n, 1), 1024, 1025, "1024 experts"),
        (lambda n: many_experts(2, n), 512, 513, "512 experts for a token"),
        (lambda n: top_k(heads=n), 64, 65, "64 heads"),
        (lambda n: top_k(width=n), 128, 129, "128 values"),
        (top_k, 8191, 8193, "8192 keys"),
    ],
)
@pytest.mark.parametrize("chip", ["A2"])
def test_a_limit_is_kept_on_both_sides(ascend, call, within, beyond, reason):
    call(within)
    assert ascend.ran and not ascend.fallbacks
    with pytest.warns(hmc_hf.FallbackWarning, match=reason):
        call(beyond)


def test_the_emulations_refuse_what_the_meta_kernels_let_through():
    torch_npu, x = stand_in("A5"), torch.ones(64, 32, dtype=torch.bfloat16)
    keywords = {"dst_type": torch.float8_e4m3fn, "scale_alg": 1}
    torch_npu.npu_grouped_dynamic_mx_quant(x.to("meta"), torch.tensor([64], device="meta"), **keywords)
    with pytest.raises(ContractError, match="dtype of group_index"):
        torch_npu.npu_grouped_dynamic_mx_quant(x, torch.tensor([64]), **keywords)
    with pytest.raises(ContractError, match="available on A5, not on A2"):
        stand_in("A2").npu_dynamic_mx_quant(x, **keywords)
    with pytest.raises(RuntimeError, match="block_size"):
        torch_npu.npu_grouped_dynamic_mx_quant(x, torch.tensor([64]).int(), block_size=32, **keywords)


@pytest.mark.parametrize("chip", ["A2"])
@pytest.mark.parametrize("causal", [True, False])
def test_packed_sequences_pick_what_the_reference_picks(ascend, causal):
    inputs = {name: torch.randn_like(t)[0] for name, t in draw(1, 20, 20, 16, dtype=torch.float16).items()}
    layout = Layout(causal=causal, cu_seq_lens_q=torch.tensor([0, 0, 7, 7, 20]))
    got, want = (
        lightning_indexer(**inputs, top_k=9, layout=layout, backend=b) for b in ("ascend", "reference")
    )
    assert torch.equal(got, want) and not ascend.fallbacks


def test_the_indexer_rounds_its_scores_and_on_a5_its_weights(ascend, chip):
    """The second head's weight is larger by less than bfloat16 can hold. Each key meets one head."""
    q, weights = torch.eye(2).bfloat16()[None, None], torch.tensor([[[1, 1 + 2.0**-9]]])
    k = torch.tensor([[[3.0, 0], [0, 3]]]).bfloat16()
    picks, scores = lightning_indexer(q, k, weights, 2, return_scores=True, backend="reference")
    assert picks.flatten().tolist() == [1, 0] and scores.flatten().tolist() == [3 + 3 * 2.0**-9, 3]
    with mock.patch.object(ascend.toolkit.library._module, "npu_lightning_indexer") as operator:
        operator.side_effect = torch.ops.npu.npu_lightning_indexer
        own, rounded = lightning_indexer(q, k, weights, 2, return_scores=True, backend="ascend")
    assert torch.equal(rounded, scores.bfloat16().float()) and not ascend.fallbacks
    if chip == "A5":
        assert operator.call_args.args[2].flatten()[:2].tolist() == [1, 1]
    else:
        assert torch.equal(own, picks)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), min_size=1, max_size=30), st.integers(1, 9))
def test_runs_give_each_query_exactly_its_keys(spans, most):
    spans = torch.tensor([(3, begin, max(begin, end)) for begin, end in [*sorted(spans), (0, 1)]])
    runs = runs_of(Keys(torch.empty(9, 1), spans, None, 6), most)
    queries, rows = runs.of_queries(torch.arange(len(spans))), runs.of_keys(torch.arange(9)).tolist()
    seen = {}
    for own, first, last in zip(
        queries.tensor_split(runs.query_ends), [0, *runs.key_ends], runs.key_ends, strict=False
    ):
        assert 0 < len(own) <= most
        seen |= {query: rows[first : last - later] for later, query in enumerate(own.flip(0).tolist())}
    assert seen == {
        n: [*range(3 + begin, 3 + end)] for n, (_, begin, end) in enumerate(spans.tolist()) if end > begin
    }


def test_a_remembered_layout_is_forgotten_when_its_source_changes():
    source = torch.tensor([2, 3])

    def key_ends():
        spans = torch.stack((0 * source, 0 * source, source), 1)
        with spans_follow_from(source, ()):
            return runs_of(Keys(torch.empty(9, 1), spans, None, 9)).key_ends

    assert key_ends() is key_ends() and key_ends() == [3]
    source += 2
    assert key_ends() == [5]


@pytest.mark.parametrize(
    ("chip", "missing", "message"),
    [
        ("A2", None, r"needs an Ascend A5, not Ascend910B3 \(torch_npu 2.13.0\)"),
        ("A3", None, "not Ascend910_9392"),
        ("A5", "npu_quant_matmul", "torch_npu 2.13.0 has no npu_quant_matmul"),
        ("A5", "float8_e8m0fnu", "has no float8_e8m0fnu"),
        ("A5", "npu_grouped_dynamic_mx_quant", "Experts cannot .* has no npu_grouped_dynamic_mx_quant"),
    ],
)
def test_mxfp8_training_is_refused_at_patch_time(monkeypatch, chip, missing, message):
    torch_npu, model = stand_in(chip), build("qwen3_moe")
    vars(torch_npu).pop(missing, None)
    install(monkeypatch, torch_npu)
    with pytest.raises(LowPrecisionCapabilityError, match=message):
        hmc_hf.patch_model(model, mxfp8=True, backend="ascend")
    assert not any(row.patched for row in hmc_hf.patch_report(model).rows)
    if "grouped" in (missing or ""):  # the way out that it names
        assert train_step(patch(model, mxfp8=True, mxfp8_skip=["experts"], backend="ascend"))[
            "loss"
        ].isfinite()


def test_a_schema_with_scale_alg_does_not_prove_its_kernel(monkeypatch):
    torch_npu = stand_in("A5")
    torch_npu.npu_grouped_dynamic_mx_quant = refusing = mock.Mock(
        side_effect=RuntimeError("scale_alg needs aclnnGroupedDynamicMxQuantV2")
    )
    refusing.default = torch.ops.npu.npu_grouped_dynamic_mx_quant.default
    install(monkeypatch, torch_npu)
    with pytest.raises(
        LowPrecisionCapabilityError, match=r"Experts cannot .* needs aclnnGroupedDynamicMxQuantV2"
    ):
        hmc_hf.patch_model(build("qwen3_moe"), mxfp8=True, backend="ascend")


@pytest.fixture
def on_an_npu_machine(monkeypatch):
    monkeypatch.setattr(_machine, "accelerator", lambda: types.SimpleNamespace(type="npu"))


def test_auto_raises_on_the_npu_and_warns_before_the_move(monkeypatch, on_an_npu_machine):
    install(monkeypatch, stand_in("A2"))
    with pytest.warns(hmc_hf.FallbackWarning, match="not on the NPU yet.*needs an Ascend A5"):
        hmc_hf.patch_model(model := build("qwen3_moe"), mxfp8=True)
    monkeypatch.setattr("hmc_hf._patch.placement", lambda module: ("npu", torch.bfloat16))
    with pytest.raises(LowPrecisionCapabilityError):
        hmc_hf.patch_model(model, mxfp8=True)
    hmc_hf.patch_model(model, mxfp8=True, backend="reference")


def test_an_older_wheel_an_unknown_chip_and_no_device():
    torch_npu = stand_in("A5")
    assert not any(Npu(torch_npu).lacks(name) for name, chips in CHIPS_BY_OPERATOR.items() if "A5" in chips)
    torch_npu.npu_grouped_dynamic_mx_quant = torch.ops.aten.relu
    assert "has no scale_alg" in Npu(torch_npu).lacks("npu_grouped_dynamic_mx_quant")
    for name in ("Ascend310P3", "Ascend910B"):
        torch_npu.npu.get_device_name = lambda name=name: name
        assert f"not {name} " in Npu(torch_npu).lacks("npu_grouped_matmul")

    def no_device():
        raise AssertionError("Invalid device id")

    torch_npu.npu.get_device_name = no_device
    with pytest.raises(UnavailableError, match=r"finds no NPU \(Invalid device id\)"):
        Npu(torch_npu)


def test_naming_the_backend_without_torch_npu_is_refused_at_once():
    with pytest.raises(ValueError, match="'ascend' cannot run here: torch_npu is not installed"):
        hmc_hf.patch_model(build("qwen3_moe"), backend="ascend")


def test_a_bad_value_on_a_device_is_refused_once_its_answer_has_come(monkeypatch):
    arrived = []
    event = types.SimpleNamespace(record=lambda stream: None, query=lambda: bool(arrived))
    monkeypatch.setattr(torch.cpu, "Event", lambda: event)
    monkeypatch.setattr(deferred, "_pending", type(deferred._pending)())

    class OnDevice(torch.Tensor):
        is_cpu = False

    assert checked_ends(torch.tensor([-1, 9, 3, 4]).as_subclass(OnDevice), 6).tolist() == [0, 6, 6, 6]
    deferred.refuse_later(torch.tensor([False]), "nothing")
    arrived.append(True)
    with pytest.raises(ValueError, match="in an earlier call, group_list must cover the 6 rows"):
        deferred.refuse_later(torch.tensor([False]), "nothing")
    deferred.refuse_later(torch.tensor([False]), "nothing")


def test_a_device_without_streams_is_waited_for(monkeypatch):
    monkeypatch.delattr(torch.cpu, "current_stream")
    deferred.refuse_later(torch.tensor([False]), "nothing")
    with pytest.raises(ValueError, match=r"^a bad id"):
        deferred.refuse_later(torch.tensor([True]), "a bad id")


def test_processes_on_npus_join_over_hccl(monkeypatch, on_an_npu_machine):
    steps = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "set_device_index", steps.append)
    monkeypatch.setattr(
        dist, "init_process_group", lambda name, timeout: steps.extend((name, timeout.seconds))
    )
    _loading.join_npus()
    assert steps == [3, "hccl", 7200]


def test_fine_tuning_on_npus_waits_as_long(on_an_npu_machine):
    assert options._defaults(options.Options(), {})["ddp_timeout"] == 7200


def test_accelerate_reads_the_config_for_eight_npus():
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(f"{hmc_hf.__path__[0]}/configs/eight_npus.yaml")
    assert (config.distributed_type, config.num_processes) == ("MULTI_NPU", 8)
