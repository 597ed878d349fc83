import math
import pickle

import pytest
import torch

import hmc_hf
import hmc_kernels as hk
from hmc_hf._cli import main
from hmc_kernels._core.observers import observers
from hmc_kernels._core.records import tensors_in
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._options import Scoring
from tests import tiny_models
from tests.diagnostics.kernel_calls import blocks, every_kernel, opened, replace_kernel, step
from tests.model_parity import patch, train_step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def alarm(model, folder, work, **options):
    with pytest.raises(hmc_hf.NonFiniteError) as caught, hmc_hf.watch_non_finite(model, folder, **options):
        work()
    assert not observers
    return caught.value


def named(error):
    return error.layer, error.kernel, error.direction, error.operand, error.produced


def overflowing():
    model = blocks()
    for block in model[1:]:
        block.experts.gate_up_proj.data *= 1e25
    return model


def test_it_names_the_first_call_to_overflow_and_dumps_it(tmp_path, capsys):
    error = alarm(model := overflowing(), tmp_path, lambda: step(model))
    assert (
        named(error)
        == named(pickle.loads(pickle.dumps(error)))
        == ("1.experts", "moe_ffn", "forward", "y", True)
    )
    assert "moe_ffn in 1.experts (forward" in str(error) and "from finite inputs" in str(error)
    assert list(tmp_path.iterdir()) == [error.path] and str(error.path) in str(error)
    assert not opened(error.path)[1]["output.y"].isfinite().all()
    assert main(["replay", str(error.path)]) == 0
    assert "Non-finite in the reference's outputs: y (" in capsys.readouterr().out


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_bad_value_from_a_backward_kernel(tmp_path, monkeypatch, value):
    def wrong(call, out, run):
        run(call, out)
        out.grad_down[2, 5, 1] = value

    replace_kernel(monkeypatch, "moe_ffn_backward", wrong)
    error = alarm(model := blocks(), tmp_path, lambda: step(model))
    assert named(error) == ("2.experts", "moe_ffn", "backward", "grad_down", True)
    assert f"grad_down (1 {'NaN' if math.isnan(value) else 'Inf'}, first at [2, 5, 1])" in str(error)
    assert main(["replay", str(error.path), "--backend", "reference"]) == 3
    with hmc_hf.watch_non_finite(model, tmp_path, direction="forward"):
        step(model)


def test_values_that_a_kernel_was_given_are_told_apart(tmp_path):
    model = blocks()
    model[1].gate.weight.data[0, 0] = math.nan  # torch multiplies by it
    error = alarm(model, tmp_path, lambda: step(model))
    assert named(error) == ("1.gate", "route", "forward", "logits", False)
    assert "was given logits (5 NaN" in str(error) and "after mhc in 1.mixer" in str(error)


def test_a_bad_scale_of_a_packed_weight(tmp_path):
    model = hmc_hf.quantize_model(patch(tiny_models.build("granitemoe")))
    name = "model.layers.1.block_sparse_moe.experts"
    tensors = model.get_submodule(name).state_dict()
    next(t for key, t in tensors.items() if "down" in key and "scale" in key).view(torch.uint8)[:, 0, 0] = 255
    assert named(alarm(model, tmp_path, lambda: train_step(model))) == (
        name,
        "moe_ffn",
        "forward",
        "down",
        False,
    )


def test_nan_in_mxfp8_codes(tmp_path):
    x = torch.ones(2, 64)
    x[1, 40] = math.inf
    assert "by_row (32 NaN, first at [1, 32])" in str(alarm(None, tmp_path, lambda: hk.mxfp8_quantize(x)))


def test_an_input_that_is_overwritten_is_not_blamed(tmp_path, monkeypatch):
    replace_kernel(monkeypatch, "cross_entropy", lambda call, *_: call.logits.fill_(math.nan))
    x = torch.randn(3, 8, requires_grad=True)
    error = alarm(None, tmp_path, lambda: head_loss(x, torch.randn(6, 8), None, torch.arange(3), Scoring()))
    assert error.produced and opened(error.path)[1]["input.logits"].isfinite().all()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_empty_rows_masks_and_unwritten_memory_are_no_alarm(tmp_path, monkeypatch, backend):
    def spoiled(*args, new_empty=torch.Tensor.new_empty, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled)
    experts = hk.Experts(8, 4, 3, backend=backend)
    experts.down_proj.data[2] = math.nan  # idle
    with hmc_hf.watch_non_finite(None, tmp_path):
        assert sum(t.float().isneginf().any() for t in every_kernel(backend)) >= 3
        hk.route(torch.tensor([[0.0, -math.inf, 1.0]]), hk.Routing(top_k=2), backend=backend)
        experts(torch.randn(1, 8), torch.tensor([[0, 3]]), torch.tensor([[1.0, math.nan]])).sum().backward()
        huge = torch.full((9, 2, 8), 1e38)  # its sum is not finite
        hk.mhc_post(huge, None, huge[:, 0], torch.zeros(9, 2), backend=backend)
    assert not list(tmp_path.iterdir())


def test_what_a_backend_may_leave_undefined_is_no_alarm_no_error_and_not_saved(tmp_path, monkeypatch):
    def careless_experts(call, out, run):
        run(call, out)
        for rows in tensors_in(out.saved):
            rows[int((call.indices < 2).sum()) :] = math.nan if rows.is_floating_point() else 255

    def careless_attention(call, out, run):
        run(call, out)
        if call.original.values:
            out.out[..., call.original.values :] = math.nan

    replace_kernel(monkeypatch, "moe_ffn", careless_experts)
    replace_kernel(monkeypatch, "mla", careless_attention)
    choices = {"kernel": ["moe_ffn", "mla"], "direction": "forward"}
    with (
        hmc_hf.watch_non_finite(None, tmp_path, direction="forward"),
        hmc_hf.dump(None, tmp_path, **choices) as dumped,
    ):
        every_kernel("cpu")
    assert not any(t.float().isnan().any() for path in dumped.paths for t in opened(path)[1].values())
    assert main(["replay", str(tmp_path)]) == 0


def test_a_call_beyond_the_cap_is_still_named(tmp_path):
    error = alarm(model := overflowing(), tmp_path, lambda: step(model), max_bytes=100)
    assert error.layer == "1.experts" and error.path is None and "raise max_bytes" in str(error)
    assert not list(tmp_path.iterdir())


def test_a_watch_that_checked_nothing_says_so(tmp_path):
    with pytest.warns(RuntimeWarning, match="Is the model patched"), hmc_hf.watch_non_finite(None, tmp_path):
        pass
    with pytest.raises(ValueError, match="unknown direction"):
        hmc_hf.watch_non_finite(None, tmp_path, direction="both").__enter__()
