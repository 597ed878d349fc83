"""Modules that only look like what the family table describes."""

import copy
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import hmc_hf
from tests import tiny_models
from tests.model_parity import assert_same, patch, rows, train_step, twins


def test_dense_layers_among_moe_layers():
    stock, patched = twins("qwen3_moe", mlp_only_layers=[0, 2])
    assert [(row.module, row.patched) for row in rows(patched, "gate", "experts")] == [
        (f"model.layers.{layer}.mlp.{name}", True) for layer in (1, 3) for name in ("experts", "gate")
    ]
    assert_same(train_step(patched), train_step(stock))


def test_a_renamed_parameter_is_an_unknown_layout():
    stock = tiny_models.build("qwen3_moe", mlp_only_layers=[0, 2])
    experts = stock.model.layers[3].mlp.experts
    experts.w2 = experts._parameters.pop("down_proj")
    vars(experts)["down_proj"] = experts.w2  # so that stock's forward still runs
    with pytest.warns(hmc_hf.FallbackWarning, match="unknown layout"):
        patched = hmc_hf.patch_model(copy.deepcopy(stock))
    known, unknown = rows(patched, "experts")
    assert known.patched and not unknown.patched
    assert transformers.__version__ in unknown.reason and "w2" in unknown.reason
    assert_same(train_step(patched), train_step(stock))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_packed_experts_are_left_alone(dtype):
    model = tiny_models.build("qwen3_moe")
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj.detach().to(dtype), requires_grad=False)
    (left,) = (row for row in rows(patch(model), "experts") if not row.patched)
    assert (left.module, left.reason) == ("model.layers.1.mlp.experts", f"down_proj is packed as {dtype}")


class Packed(torch.Tensor):
    """As torchao's tensors do, it reports a float dtype whatever its bytes hold."""


def test_experts_packed_after_patching_never_reach_a_kernel(launches):
    stock, patched = twins("qwen3_moe")
    experts = patched.model.layers[1].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj.detach().as_subclass(Packed))
    with pytest.warns(hmc_hf.FallbackWarning, match="down_proj is a Packed"):
        assert_same(train_step(patched), train_step(stock))
    assert launches["moe"] == 3
    assert [row.patched for row in rows(patched, "experts")] == [True, False, True, True]


def _other_weights(forward):
    def changed(self, hidden_states):
        logits, weights, indices = forward(self, hidden_states)
        return logits, weights * 1.01, indices

    return changed


def _no_gradient(forward):
    def changed(self, hidden_states):
        logits, weights, indices = forward(self, hidden_states)
        return logits, weights.detach(), indices

    return changed


@pytest.mark.parametrize(
    ("kind", "stock_class", "method", "change"),
    [
        ("gate", qwen.Qwen3MoeTopKRouter, "forward", _other_weights),
        ("gate", qwen.Qwen3MoeTopKRouter, "forward", _no_gradient),
        ("experts", qwen.Qwen3MoeExperts, "forward", lambda f: lambda *args: f(*args).clamp(max=50)),
        ("norm", qwen.Qwen3MoeRMSNorm, "forward", lambda f: lambda self, x: f(self, x - x.mean(-1, True))),
    ],
)
def test_a_release_that_changes_the_mathematics_is_caught(kind, stock_class, method, change, monkeypatch):
    monkeypatch.setattr(stock_class, method, change(getattr(stock_class, method)))
    stock, patched = twins("qwen3_moe", fresh=True)
    assert {(row.patched, row.reason) for row in rows(patched, kind)} == {
        (
            False,
            f"with transformers {transformers.__version__} it computes something else than our operator does",
        )
    }
    assert_same(train_step(patched), train_step(stock))


def test_a_changed_rotary_embedding_is_kept(monkeypatch, launches):
    rotate = qwen.rotate_half
    monkeypatch.setattr(qwen, "rotate_half", lambda x: -rotate(x))
    stock, patched = twins("qwen3_moe", fresh=True)
    assert_same(train_step(patched), train_step(stock))
    assert not launches["rotary"]
    assert all("rotary" in row.reason for row in rows(patched, "dense_attention"))


@pytest.mark.parametrize("name", ["gate", "experts"])
def test_another_librarys_forward_is_kept(name):
    model = tiny_models.build("qwen3_moe")
    module = model.model.layers[0].mlp.get_submodule(name)
    module.forward = theirs = MethodType(lambda self, *args: None, module)
    assert rows(patch(model), name)[0].reason == "another library has replaced its forward"
    assert hmc_hf.unpatch_model(model).model.layers[0].mlp.get_submodule(name).forward is theirs


def test_a_hook_inside_the_experts_still_fires():
    stock, patched = twins("qwen3_moe")
    for model in (stock, patched):
        model.model.layers[2].mlp.experts.act_fn.register_forward_hook(lambda _, args, out: 3 * out)
    with pytest.warns(hmc_hf.FallbackWarning, match="act_fn has a hook"):
        assert_same(train_step(patched), train_step(stock))
