"""What torch lets a user see or change, and a kernel that reads raw pointers would miss."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import hmc_hf
from hmc_kernels import indexer_kl_loss, moe_ffn
from tests import tiny_models
from tests.kernels.test_moe_ffn import draw
from tests.model_parity import assert_same, made_once, patch, rows, tokens
from tests.patches.test_lora import adapt

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
IDS = tokens(1, 12)
MODELS = {
    "plain": ("qwen3_moe", {"num_hidden_layers": 1}),
    "packed": ("qwen3_moe", {"num_hidden_layers": 1}),
    "latent": ("deepseek_v32", {"num_hidden_layers": 2}),
    "v4": ("deepseek_v4", {"num_hidden_layers": 2}),
}


def pair(name):
    """Stock and ours, on those of stock's implementations that have a forward-mode derivative."""

    def make():
        model = tiny_models.build(MODELS[name][0], **MODELS[name][1]).eval().requires_grad_(False)
        model.set_experts_implementation("batched_mm")
        model.set_attn_implementation("eager")
        stock = copy.deepcopy(hmc_hf.quantize_model(model) if name == "packed" else model)
        if name == "packed":
            stock.dequantize()
        return stock, patch(model, backend="cpu")

    return made_once(make, "features", name)


def logits(model, embeddings=None):
    """Hash routing needs the ids too."""
    with model.get_input_embeddings().register_forward_hook(lambda *_: embeddings):
        return model(input_ids=IDS, use_cache=False).logits


def assert_alike(models, results):
    """Without gradients, and after a call whose launches could be repeated."""
    with torch.no_grad():
        logits(models[1])
        want, got = (dict(enumerate(results(m, m.get_input_embeddings()(IDS)))) for m in models)
    assert_same(got, want)


def jvp(model, x):
    return torch.func.jvp(lambda x: logits(model, x), (x,), (x.flip(1),))


def dual_tensors(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(logits(model, forward_ad.make_dual(x, x.flip(1))))


def grad(model, x):
    return [torch.func.grad(lambda x: logits(model, x).square().sum())(x)]


class Scaling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 1.2 * result if function in (functional.linear, functional.silu, torch.rsqrt) else result


def function_mode(model, x):
    with Scaling():
        return [logits(model)]


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        logits(model)
    return [torch.tensor(float(counter.get_total_flops()))]


def global_hook(model, x):
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        return [logits(model), torch.tensor(float(len(calls)))]


def negated_view(model, x):
    return [logits(model, torch._neg_view(x))]


@pytest.mark.parametrize("name", MODELS)
def test_transforms_modes_and_views_give_stocks_results(name, launches):
    models = pair(name)
    for feature in (jvp, dual_tensors, grad, function_mode, flops, global_hook, negated_view):
        assert_alike(models, feature)
    launches.clear()
    with torch.device("cpu"):  # a mode that changes no result
        logits(models[1])
    assert launches["moe"] and launches["route"] and launches["rms_norm"]


def test_the_fallback_is_reported():
    with pytest.warns(hmc_hf.FallbackWarning, match="own code: FlopCounterMode is on"):
        flops(pair("plain")[1], None)


def test_forward_mode_through_an_adapter_on_packed_experts():
    assert_alike([adapt(model) for model in pair("packed")], dual_tensors)


def hook(module):
    module.register_forward_hook(lambda _, args, out: 1.5 * out + 0.1)


def instance_forward(module):
    forward = module.forward
    module.forward = lambda *args: 1.5 * forward(*args) + 0.1


def subclass(module):
    base = type(module)
    members = {"forward": lambda self, *args: 1.5 * base.forward(self, *args) + 0.1}
    module.__class__ = type(base.__name__, (base,), members)


@pytest.mark.parametrize("change", [hook, instance_forward, subclass])
@pytest.mark.parametrize(
    ("name", "children"),
    [
        ("packed", ["mlp.experts.act_fn"]),
        ("v4", ["mlp.gate.score_fn", "mlp.experts.act_fn", "attn_hc.input_norm", "self_attn.q_b_norm"]),
        ("v4", ["self_attn.o_a_proj", "input_layernorm", "ffn_hc.input_norm"]),
    ],
)
def test_a_changed_child_is_called(name, children, change):
    models = pair(name)
    for model in models:
        for child in children:
            change(model.model.layers[-1].get_submodule(child))
    assert_alike(models, lambda model, x: [logits(model)])


@pytest.mark.parametrize("name", ["plain", "packed"])
@pytest.mark.parametrize(
    ("attribute", "value"), [("act_fn", nn.Tanh()), ("_apply_gate", lambda both: both.chunk(2, -1)[0])]
)
def test_another_activation(name, attribute, value):
    models = pair(name)
    for model in models:
        setattr(model.model.layers[0].mlp.experts, attribute, value)
    assert_alike(models, lambda model, x: [logits(model)])
    assert attribute in rows(models[1], "experts")[0].reason


@pytest.mark.parametrize("change", [parametrize.register_parametrization, prune.l1_unstructured])
def test_a_fallback_adds_the_adapter_to_a_weight_that_is_computed(change):
    stock, model = (adapt(one) for one in pair("plain"))
    experts = model.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    change(experts, "down_proj", 0 if change is prune.l1_unstructured else nn.Identity())
    experts.act_fn.register_forward_hook(lambda *_: None)
    assert_alike((stock, model), lambda model, x: [logits(model)])


def test_an_operator_refuses_a_tangent():
    inputs = draw()
    x = inputs.pop("x")
    with pytest.raises(NotImplementedError, match="moe_ffn has no derivative for forward mode"):
        torch.func.jvp(lambda x: moe_ffn(x, **inputs), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        moe_ffn(forward_ad.make_dual(x, x), **inputs)


def test_a_gradient_that_forward_found_is_no_constant():
    q_index = torch.randn(1, 6, 2, 8, requires_grad=True)
    main = (torch.randn(1, 6, 2, 4), torch.randn(1, 6, 4))
    loss = indexer_kl_loss(
        *main, q_index, torch.randn(1, 6, 8), torch.rand(1, 6, 2), torch.zeros(1, 6, 2), scale=1.0
    )
    (first,) = torch.autograd.grad(loss, q_index, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad((first * q_index).sum(), q_index)
