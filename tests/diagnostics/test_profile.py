"""Stage profiles: what they record, what they write, and that they change nothing."""

import collections
import json
import random
import threading

import peft
import pytest
import torch

import hmc_hf
import hmc_kernels
from hmc_hf._profiling import limits
from hmc_kernels import Routing
from hmc_kernels._core.observers import observers
from tests import tiny_models
from tests.model_parity import generate, patch, tokens, train_step

T, H, I, E, K = 70, 128, 64, 5, 2  # noqa: E741


@pytest.fixture(autouse=True)
def _quick_limits(monkeypatch):
    monkeypatch.setattr(limits, "read_rate", lambda device: 1e9)
    monkeypatch.setattr(limits, "matmul_rate", lambda device, dtype: 2e9)


@pytest.fixture(scope="module")
def v4():
    return patch(tiny_models.build("deepseek_v4"), backend="cpu")


def experts(backend="cpu", count=T):
    """Forward and backward. The last expert is idle."""
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((count, H), (E, 2 * I, H), (E, H, I))]
    indices = torch.rand(count, E - 1).topk(K).indices
    hmc_kernels.moe_ffn(
        leaves[0], indices, torch.rand(count, K), *leaves[1:], backend=backend
    ).sum().backward()
    return indices


def events(found, folder, category=None):
    found.save(folder)
    trace = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in trace if category in (None, event.get("cat"))]


def stages(found, kernel, direction):
    rows = (row for row in found.rows if (row.kernel, row.direction) == (kernel, direction))
    return {part for row in rows for part in row.stage.split("+")}


def assert_identical(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.parametrize(
    ("backend", "model_type", "lora"),
    [("cpu", "deepseek_v4", False), ("cpu", "granitemoe", True), ("reference", "granitemoe", False)],
)
def test_a_profile_changes_no_bit(backend, model_type, lora):
    model = patch(tiny_models.build(model_type, torch.bfloat16), backend=backend)
    if lora:
        stacks = {"target_parameters": ["experts.gate_up_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **stacks))

    def work():
        return train_step(model.train()) | generate(model, tokens(1, 5), 3) | {"random": torch.rand(3)}

    want = work()
    with hmc_hf.profile(model) as found:
        got = work()
    assert_identical(got, want)
    assert "moe_ffn" in {row.kernel for row in found.rows}
    assert ("shrink1" in stages(found, "moe_ffn", "forward")) == lora
    assert all(counts.sum() > 0 for counts in found.expert_load.values())


def test_every_megakernel_shows_its_stages(v4):
    with hmc_hf.profile() as found:
        train_step(v4)
    wanted = {
        ("route", "forward"): "softplus sqrt add_bias topk hash gather reduce_sum add_epsilon div mul_scale",
        ("route", "backward"): "normalize_grad scatter score_grad",
        ("moe_ffn", "forward"): "dispatch gmm1 swiglu gmm2 combine",
        ("moe_ffn", "backward"): "dispatch_grad act_grad swiglu_grad gate_grad w1_grad w2_grad combine_grad",
        ("mhc", "forward"): "post phi_rms mapping sinkhorn pre rms_norm",
        ("mhc", "backward"): "output_init rms_norm_grad pre_and_mapping phi_rms streams_and_post",
    }
    for kernel, names in wanted.items():
        assert stages(found, *kernel) >= set(names.split()), kernel
    assert sum(row.seconds + row.waiting for row in found.rows) == pytest.approx(found.seconds)


def test_the_experts_arithmetic_and_owners_are_exact(cpu_build, tmp_path):
    with hmc_hf.profile() as found:
        indices = experts()
    unit = 2 * T * K * H * I
    flop = {row.stage.split("+")[0]: row.flop / unit for row in found.rows}
    wanted = {"gmm1": 2, "gmm2": 1, "act_grad": 1, "gate_grad": 2, "w1_grad": 2, "w2_grad": 1}
    assert {name: flop[name] for name in wanted} == wanted
    by_expert = torch.zeros(E)
    for event in events(found, tmp_path, "compute"):
        if event["name"] == "gmm2":
            by_expert[event["args"]["owner"]] += event["args"]["flop"] / (2 * H * I)
    assert by_expert.tolist() == indices.flatten().bincount(minlength=E).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_each_task_is_once_on_one_track_and_within_its_call(seed, tmp_path):
    draw = random.Random(seed)
    torch.set_num_threads(threads := 1 + seed % 3)
    with hmc_hf.profile() as found:
        for _ in range(2):
            experts(count=draw.randrange(1, 400))
    trace = events(found, tmp_path)
    named = {event["tid"]: event["args"]["name"] for event in trace if event["name"] == "thread_name"}
    assert named.items() <= {worker: f"worker {worker}" for worker in range(threads)}.items()
    spans = sorted((event for event in trace if event["ph"] == "X"), key=lambda event: event["ts"])

    def call_of(event):
        return tuple(event["args"][key] for key in ("kernel", "direction", "invocation"))

    calls = {call_of(event): event for event in spans if event["cat"] == "call"}
    assert set(calls) == {("moe_ffn", way, n) for way in ("forward", "backward") for n in range(2)}
    tasks, reached = collections.defaultdict(list), dict.fromkeys(named, 0)
    for event in (event for event in spans if event["cat"] != "call"):
        call, end = calls[call_of(event)], event["ts"] + event["dur"]
        assert call["ts"] <= event["ts"] <= end <= call["ts"] + call["dur"] + 1e-3
        assert event["ts"] >= reached[event["tid"]] - 1e-3
        reached[event["tid"]] = end
        if event["cat"] == "compute" and event["args"]["task"] is not None:
            tasks[call_of(event)].append(event["args"]["task"])
    assert tasks.keys() == calls.keys()
    assert all(sorted(own) == list(range(len(own))) for own in tasks.values())


def test_bound_launches_and_other_threads_are_recorded(launches):
    generate(v4 := patch(tiny_models.build("deepseek_v4"), decoding=False), tokens(1, 5), 2)
    launches.clear()
    with hmc_hf.profile() as found:
        thread = threading.Thread(target=generate, args=(v4, tokens(1, 5), 3))
        thread.start()
        thread.join()
    calls = {row.kernel.removesuffix("_ffn"): row.calls for row in found.rows if row.calls}
    assert calls == launches


@pytest.mark.parametrize(("backend", "capacity"), [("cpu", 5), ("reference", 1)])
def test_a_full_buffer_drops_and_counts(backend, capacity, tmp_path):
    torch.set_num_threads(1)
    counts = []
    for room in (1000, capacity):
        torch.manual_seed(0)
        with hmc_hf.profile(max_records=room) as found:
            experts(backend)
        counts.append(sum(event["ph"] == "X" for event in events(found, tmp_path)))
    assert (counts[1], found.dropped) == (capacity, counts[0] - capacity)
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"]["dropped"] == found.dropped
    assert f"{found.dropped} records were dropped" in str(found)


def test_an_opaque_backend_gives_a_span_for_each_call_and_says_so(tmp_path):
    with hmc_hf.profile() as found:
        experts("reference")
    assert [event["name"] for event in events(found, tmp_path, "call")] == ["moe_ffn", "moe_ffn_backward"]
    assert sum(row.flop for row in found.rows) == 18 * T * K * H * I
    assert "The reference backend cannot see inside its kernels" in str(found)


def test_the_table_sets_rates_beside_the_limits():
    with hmc_hf.profile() as found:
        experts()
    row = next(row for row in found.rows if row.stage == "gmm2")
    line = next(line for line in str(found).splitlines() if " gmm2 " in line).split()
    assert [line[-3], line[-1]] == [f"{n / row.seconds:.0%}" for n in (row.flop / 2e9, row.bytes / 1e9)]
    assert "float32 products, 2.0 GFLOP/s; reading, 1.0 GB/s" in str(found)


def test_measuring_the_limits_leaves_the_random_numbers_alone(monkeypatch):
    for name, value in {"_SECONDS": 0, "_SIZES": (32,), "_READ_BYTES": 1 << 12}.items():
        monkeypatch.setattr(limits, name, value)
    state, cpu = torch.get_rng_state(), torch.device("cpu")
    assert limits._read_rate.__wrapped__(cpu, 1) > 0 < limits._matmul_rate.__wrapped__(cpu, torch.bfloat16, 1)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_error_ends_the_recording_and_keeps_what_it_has(v4):
    def fail():
        experts()
        hmc_kernels.moe_ffn(torch.ones(1, H), torch.tensor([[99]]), *others, backend="cpu")

    others = [torch.ones(shape) for shape in ((1, 1), (E, 2 * I, H), (E, H, I))]
    with pytest.raises(ValueError, match="99"), hmc_hf.profile(v4) as found:
        fail()
    experts()
    assert max(row.calls for row in found.rows if row.direction == "backward") == 1
    assert not observers
    assert not any(module._forward_pre_hooks for module in v4.modules())
    with hmc_hf.profile() as empty:
        pass
    assert "No kernel of hmc_hf ran" in str(empty)


def test_misuse_is_named(v4):
    with hmc_hf.profile() as found:
        with pytest.raises(RuntimeError, match="already being recorded"), hmc_hf.profile(v4):
            pass
        with pytest.raises(RuntimeError, match="after its `with` block"):
            _ = found.rows
        hmc_kernels.route(torch.randn(3, E), Routing(top_k=K), backend="cpu")
    assert found.rows[0].kernel == "route"
    for room in (0, 1.5, True):
        with pytest.raises(ValueError, match="max_records"), hmc_hf.profile(max_records=room):
            pass
    with pytest.raises(TypeError), hmc_hf.profile("out"):
        pass


def test_only_an_earlier_profile_is_replaced(v4, tmp_path):
    with hmc_hf.profile(v4) as found, torch.no_grad():
        v4(tokens())
    assert [path.name for path in found.save(tmp_path)] == ["trace.json", "profile.txt", "expert_load.png"]
    with hmc_hf.profile() as found:
        experts()
    assert set(found.save(tmp_path)) == set(tmp_path.iterdir())  # the stale picture is gone
    (tmp_path / "trace.json").write_text('{"traceEvents": []}')
    with pytest.raises(FileExistsError, match="not from an earlier profile"):
        found.save(tmp_path)
    with pytest.raises(NotADirectoryError):
        found.save(tmp_path / "trace.json")
    assert (tmp_path / "trace.json").read_text() == '{"traceEvents": []}'


def test_operators_show_by_name_in_torchs_profiler(v4):
    generate(v4, tokens(1, 5), 2)  # so that its launches are bound
    forward = {f"hmc::{name}" for name in ("route", "moe_ffn", "mhc", "sparse_flash_mla")}
    with torch.profiler.profile() as decoding:
        generate(v4, tokens(1, 5), 2)
    assert {event.name for event in decoding.events()} >= forward | {"hmc::linear", "hmc::pair_rotary"}
    with torch.profiler.profile() as training:
        train_step(v4.train())
    assert {event.name for event in training.events()} >= forward | {f"{name}_backward" for name in forward}
