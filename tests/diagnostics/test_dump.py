import errno
import functools
import os
import threading

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import hmc_hf
import hmc_kernels as hk
from hmc_kernels._core import callers
from hmc_kernels._core.kernel import KERNELS
from hmc_kernels._core.observers import is_observed, observers
from hmc_kernels._core.records import fields_of
from hmc_kernels._diagnostics import calls
from hmc_kernels._diagnostics.dumps import files
from hmc_kernels._ops.linear import QuantizedLinear
from hmc_kernels._ops.quantize import quantize
from tests import tiny_models
from tests.diagnostics.kernel_calls import blocks, every_kernel, opened, step
from tests.model_parity import generate, patch, tokens, train_step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def places(dumped, *fields):
    fields = fields or ("layer", "kernel", "direction", "invocation")
    return [tuple(opened(path)[0][field] for field in fields) for path in dumped.paths]


def dump_steps(folder, steps=1, tokens=5, **choices):
    with hmc_hf.dump(model := blocks(), folder, **choices) as dumped:
        for _ in range(steps):
            step(model, tokens)
    return dumped


def test_stored_names_are_distinct_and_stages_use_only_those():
    for kernel in KERNELS.values():
        for record in (kernel, kernel.Outputs):
            names = [(name, calls.is_operand(field)) for name, field in calls._stored(fields_of(record))]
            assert len(set(names)) == len(names), record
        for name, stage in kernel.stages.items():
            assert set(stage.split()) - {"|"} <= set(calls.operand_fields(kernel, kernel.Outputs)), name


def test_a_dump_holds_what_went_in_and_what_came_out(tmp_path):
    experts, x = hk.Experts(8, 4, 3), torch.randn(5, 8, requires_grad=True)
    indices, weights, grad = torch.randint(3, (5, 2)), torch.rand(5, 2), torch.randn(5, 8)
    with hmc_hf.dump(None, tmp_path) as dumped:
        (y := experts(x, indices, weights)).backward(grad)
    (manifest, forward), (_, backward) = map(opened, dumped.paths)
    want = {"input.x": x, "input.indices": indices, "input.down": experts.down_proj, "output.y": y}
    assert all(torch.equal(forward[key], tensor) for key, tensor in want.items())
    want = {"input.grad_y": grad, "output.grad_x": x.grad, "output.grad_down": experts.down_proj.grad}
    assert all(torch.equal(backward[key], tensor) for key, tensor in want.items())
    assert (manifest["level"], manifest["backend"], manifest["options"]["function"]) == ("L0", "cpu", "silu")


def test_an_input_that_the_kernel_overwrites_is_saved_as_it_was(tmp_path):
    with hmc_hf.dump(None, tmp_path, kernel=["linear", "cross_entropy"], direction="forward") as dumped:
        every_kernel("cpu")
    linear, loss = (opened(path)[1] for path in dumped.paths[-2:])
    assert torch.equal(loss["input.logits"], linear["output.y"])
    assert not torch.equal(loss["output.logits"], linear["output.y"])


def test_choosing_by_layer_kernel_direction_and_invocation(tmp_path):
    dumped = dump_steps(tmp_path, 3, layer=1, kernel="moe_ffn", direction="backward", invocation=[0, 2])
    assert places(dumped) == [
        ("1.experts", "moe_ffn", "backward", 0),
        ("1.experts", "moe_ffn", "backward", 2),
    ]
    dumped = dump_steps(tmp_path, layer="gate", direction="forward")
    assert places(dumped, "layer", "kernel") == [(f"{layer}.gate", "route") for layer in range(3)]


def test_a_stage_keeps_its_own_operands_of_the_calls_that_run_it(tmp_path):
    (path,) = dump_steps(tmp_path, layer=0, stage="gmm1+swiglu").paths
    manifest, tensors = opened(path)
    assert set(tensors) == {"input.x", "input.gate_up", "output.projected"}
    assert manifest["stages"] == ["gmm1", "swiglu"] and "y" in manifest["left_out"]
    assert places(dump_steps(tmp_path, layer=0, stage="sinkhorn"), "layer") == [("0.mixer",)]


@pytest.mark.sweep
@given(count=st.integers(0, 150))
def test_the_tasks_of_any_batch_joined_are_the_whole_call(tmp_path_factory, count):
    test_the_tasks_joined_are_the_whole_call(tmp_path_factory.mktemp("tasks"), count)


@pytest.mark.parametrize("count", [0, 129])
def test_the_tasks_joined_are_the_whole_call(tmp_path, count):
    model = blocks(1)
    with hmc_hf.dump(model, tmp_path) as whole, hmc_hf.dump(model, tmp_path, level="L1") as by_task:
        step(model, count)
    sites = places(by_task)
    for site, path in zip(places(whole), whole.paths, strict=True):
        manifest, want = opened(path)
        tasks = [opened(path) for own, path in zip(sites, by_task.paths, strict=True) if own == site]
        tile = {"route": 32, "mhc": 16, "moe_ffn": 128}[site[1]]
        assert [m["rows"] for m, _ in tasks] == [
            [i, min(i + tile, count)] for i in range(0, count or 1, tile)
        ]
        for operand in manifest["operands"]:
            key, pieces = operand["values"]["key"], [t.get(operand["values"]["key"]) for _, t in tasks]
            if operand["kind"] == "tokens":
                assert torch.equal(torch.cat(pieces), want[key]), key
            elif operand["kind"] == "parameter":
                assert all(torch.equal(piece, want[key]) for piece in pieces), key
            else:
                assert not any(piece is not None for piece in pieces), key


def test_a_parameter_as_long_as_the_tokens_stays_whole_and_a_task_may_have_no_rows(tmp_path):
    with hmc_hf.dump(None, tmp_path, level="L1", task=[1, 9]) as dumped:
        hk.route(logits := torch.randn(40, 40), hk.Routing(top_k=2), bias=torch.rand(40))
    (_, second), (manifest, beyond) = map(opened, dumped.paths)
    assert torch.equal(second["input.logits"], logits[32:]) and second["input.bias"].shape == (40,)
    assert manifest["rows"] == [40, 40] and beyond["output.weights"].shape == (0, 2)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"level": "L1", "operand": "grad_phi"}, "grad_phi is a reduction.*L0"),
        ({"level": "L1", "operand": "grad_sinks"}, "grad_sinks is a reduction.*L0"),
        ({"level": "L1", "stage": "w1_grad"}, "only reductions.*L0"),
        ({"level": "L1", "operand": "projected"}, "no token rows.*L0"),
        ({"level": "L1", "kernel": "rms_norm"}, "not cut into tasks.*L0"),
        ({"task": 0}, "needs level='L1'"),
        ({"level": "L2"}, "unknown level"),
        ({"kernel": "moe"}, "unknown kernel 'moe'.*moe_ffn"),
        ({"direction": "back"}, "unknown direction"),
        ({"kernel": "route", "stage": "gmm1"}, "unknown stage 'gmm1'.*topk"),
        ({"kernel": "linear", "stage": "gmm1"}, "only linear_attention, mhc, moe_ffn, route have stages"),
        ({"stage": "sqrt"}, "workspace"),
        ({"direction": "forward", "kernel": "mhc", "operand": "grad_x"}, "unknown operand"),
        ({"layer": 3}, "no layer 3"),
        ({"layer": "expert"}, "no layer 'expert'"),
        ({"layer": []}, "layer is empty"),
        ({"invocation": -1}, "counts from 0"),
        ({"invocation": "0"}, "invocation must be one int"),
        ({"max_bytes": 0}, "max_bytes must be a positive integer"),
    ],
)
def test_a_choice_that_cannot_match_is_refused_before_anything_runs(tmp_path, choices, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hmc_hf.dump(blocks(), tmp_path / "dumps", **choices).__enter__()
    assert not list(tmp_path.iterdir()) and not observers


def test_a_choice_that_matched_nothing_is_reported(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"saved nothing.*invocation=\[5\].*route forward \(2\)"):
        assert not dump_steps(tmp_path, 2, kernel="route", invocation=5).paths
    with pytest.warns(RuntimeWarning, match=r"no matching call with kernel=\['mla'\]\."):
        assert dump_steps(tmp_path, layer=0, kernel=["route", "mla"]).paths
    with pytest.warns(RuntimeWarning, match="Is the model patched"), hmc_hf.dump(None, tmp_path):
        pass


def test_the_cap_holds_and_says_where_it_stopped(tmp_path):
    everything = dump_steps(tmp_path / "all").paths
    sizes = [path.stat().st_size for path in everything]
    for cap, fitting in ((sum(sizes[:3]), 3), (sum(sizes[:3]) - 1, 2), (1, 0)):
        with pytest.warns(
            RuntimeWarning, match=f"stops after {fitting} files.* in 0.*raise max_bytes"
        ) as said:
            dumped = dump_steps(tmp_path / str(cap), max_bytes=cap)
        assert len(said) == 1 and dumped.skipped == len(everything) - fitting
        assert [path.stat().st_size for path in sorted((tmp_path / str(cap)).iterdir())] == sizes[:fitting]


def test_a_full_disk_stops_the_dump_and_not_the_run(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "save_file", fail)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert dump_steps(tmp_path).skipped == 24
    assert not list(tmp_path.iterdir())


def test_ranks_and_runs_share_a_folder_and_overwrite_nothing(tmp_path, monkeypatch):
    model, choices = blocks(1), {"kernel": "route", "direction": "forward"}
    with hmc_hf.dump(model, tmp_path, **choices) as first:
        step(model)
        (theirs := tmp_path / "rank0-00001-0.gate-route-forward-1.safetensors").write_text("mine")
        step(model)
    again = dump_steps(tmp_path, layer=0, **choices)
    monkeypatch.setenv("RANK", "1")
    other = dump_steps(tmp_path, layer=0, **choices)
    assert theirs.read_text() == "mine" and places(other, "rank") == [(1,)]
    assert sorted(set(tmp_path.iterdir()) - {theirs}) == first.paths + again.paths + other.paths
    assert first.paths[0].stat().st_mode == theirs.stat().st_mode
    with pytest.raises(NotADirectoryError, match="need a folder"):
        dump_steps(theirs)


def test_the_folder_stays_where_it_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hmc_hf.dump(model := blocks(1), "dumps"):
        os.chdir("dumps")
        step(model)
    assert len(list((tmp_path / "dumps").iterdir())) == 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_on_another_thread_and_recomputation_know_their_layers(tmp_path, reentrant):
    model = blocks(2)
    with hmc_hf.dump(model, tmp_path, kernel="mhc", layer=1) as dumped:
        x = torch.randn(5, 2, 8, requires_grad=True)
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        (thread := threading.Thread(target=x.sum().backward)).start()
        thread.join()
    forward = [(layer, "mhc", way, 0) for way in ("forward", "recompute") for layer in ("1.mixer", "1")]
    assert places(dumped) == [*forward, ("1", "mhc", "backward", 0), ("1.mixer", "mhc", "backward", 0)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_kernel_that_serves_both_passes_tells_recomputation_from_backward(tmp_path, reentrant):
    def region(x):
        hk.mxfp8_quantize(x)
        return QuantizedLinear(x=x, weight=weight).apply().y.sin()

    weight, x = quantize(torch.randn(4, 32)), torch.randn(3, 32, requires_grad=True)
    (layer := torch.nn.Module()).forward = region
    with hmc_hf.dump(layer, tmp_path, kernel="packed_linear") as in_module:
        checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    with hmc_hf.dump(None, tmp_path, kernel="quantize") as in_function:
        checkpoint(region, x, use_reentrant=reentrant).sum().backward()
    assert places(in_module, "layer", "direction") == [("", "forward"), ("", "recompute"), ("", "backward")]
    assert places(in_function, "direction") == [("forward",), ("recompute",)]


def test_a_module_that_raised_gets_no_later_call(tmp_path):
    with hmc_hf.dump(model := blocks(1), tmp_path, kernel="route") as dumped:
        with pytest.raises(ValueError, match="the gate needs"):
            model[0].gate(torch.ones(1, 3))
        hk.route(torch.randn(2, 4), hk.Routing(top_k=2))
    assert places(dumped, "layer") == [(None,)]


def test_compiled_code_is_dumped_and_needs_no_graph_break(tmp_path):
    compiled = torch.compile(model := blocks(1), backend="aot_eager", fullgraph=True)
    with hmc_hf.dump(model, tmp_path, kernel="moe_ffn") as dumped:
        got = step(compiled)
    torch.testing.assert_close(got, step(model))
    assert places(dumped) == [(None, "moe_ffn", "forward", 0), (None, "moe_ffn", "backward", 0)]


def _fine_tune():
    model = patch(tiny_models.build("deepseek_v4", torch.bfloat16), fused_loss=True, train_indexer="sparse")
    model.activation_checkpointing_enable()
    return model, train_step


def _adapt():
    model = patch(tiny_models.build("granitemoe"))
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(hmc_hf.quantize_model(model), config), train_step


def _decode():
    model = patch(tiny_models.build("granitemoe", torch.bfloat16), decoding=False)
    return model, functools.partial(generate, ids=tokens(1, 4), steps=4)


@pytest.mark.parametrize("prepare", [_fine_tune, _adapt, _decode])
def test_results_and_launches_are_the_same_bit_for_bit_and_every_launch_is_seen(tmp_path, launches, prepare):
    model, work = prepare()
    launches.clear()
    want, plain = work(model), launches.copy()
    launches.clear()
    with hmc_hf.dump(model, tmp_path) as dumped, hmc_hf.watch_non_finite(model, tmp_path):
        got = work(model)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert launches == plain and launches["moe"]
    seen = places(dumped, "layer", "kernel", "backend")
    assert sum(backend == "cpu" for _, _, backend in seen) == launches.total()
    assert all(".layers." in layer for layer, kernel, _ in seen if kernel in ("route", "moe_ffn", "mla"))
    assert None not in (layer for layer, _, _ in seen)


def test_every_kernel_gives_the_same_bits(tmp_path):
    with hmc_hf.dump(None, tmp_path), hmc_hf.watch_non_finite(None, tmp_path):
        got = every_kernel("cpu", torch.bfloat16)
    torch.testing.assert_close(got, every_kernel("cpu", torch.bfloat16), rtol=0, atol=0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_afterwards_nothing_is_left_on_even_after_an_error(tmp_path, error):
    def fail(*_):
        raise error

    (model := blocks(1))[0].experts.forward = fail
    with pytest.raises(error), hmc_hf.dump(model, tmp_path):
        step(model)
    assert not observers and not is_observed() and callers.current() == callers.Callers()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    weights, _ = hk.route(torch.randn(2, 4, requires_grad=True), hk.Routing(top_k=2))
    assert weights.grad_fn.callers is None
