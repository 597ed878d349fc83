"""`fused_loss=True`, beside stock's loss."""

import copy
import warnings

import peft
import pytest
import torch

import hmc_hf
from tests import tiny_models
from tests.model_parity import assert_rounds_as_stock, assert_same, patch, rows, tokens, train_step
from tests.parity import assert_near


def twins(model_type="granitemoe", **overrides):
    stock = tiny_models.build(model_type, **overrides)
    return stock, patch(copy.deepcopy(stock), fused_loss=True)


def labels():
    some = tokens()
    some[0, :9] = -100
    return some


def assert_same_step(model, stock, **kwargs):
    got, want = train_step(model, **kwargs), train_step(stock, **kwargs)
    assert "logits" not in got
    del want["logits"]
    assert_same(got, want)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("granitemoe", {"logits_scaling": 6.0, "tie_word_embeddings": True}),
        ("gemma4_text", {"final_logit_softcapping": 0.7}),
        ("cohere2_moe", {"logit_scale": 0.3}),
        ("phimoe", {"lm_head_bias": True}),
        ("qwen3_vl_moe", {}),
    ],
)
def test_scales_caps_and_biases(model_type, overrides, launches):
    stock, model = twins(model_type, **overrides)
    assert_same_step(model, stock, labels=labels())
    assert launches["cross_entropy"] == 2


@pytest.mark.parametrize(
    "kwargs",
    [{"num_items_in_batch": torch.tensor(100)}, {"shift_labels": labels()}, {"output_router_logits": True}],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_the_arguments_of_the_loss(kwargs):
    stock, model = twins(router_aux_loss_coef=0.5)
    assert_same_step(model, stock, **kwargs)


@pytest.mark.parametrize("count", [None, 0, 5])
def test_a_batch_with_nothing_to_learn_has_stocks_gradients(count):
    stock, model = twins(router_aux_loss_coef=0.5)
    nothing = torch.full_like(tokens(), -100)
    nothing[:, 0] = 7  # no token predicts the first
    for one in (stock, model):
        call = {"labels": nothing, "num_items_in_batch": count, "output_router_logits": True}
        one.train()(tokens(), **call).loss.backward()
    grads = [{name: w.grad for name, w in one.named_parameters()} for one in (model, stock)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-6)


def test_a_second_derivative_is_an_error_and_a_transform_gets_stocks():
    stock, model = twins(num_hidden_layers=1)
    loss = model.train()(tokens(), labels=labels()).loss
    weight = model.model.norm.weight
    (grad,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(grad.square().sum(), weight)

    def gradient(one):
        def of(head):
            return torch.func.functional_call(one, {"lm_head.weight": head}, (tokens(), None), call).loss

        return torch.func.grad(of)(one.lm_head.weight.detach())

    call = {"labels": labels()}
    with pytest.warns(hmc_hf.FallbackWarning) as caught:
        assert_near(gradient(model), gradient(stock.train()), 1e-5)
    assert any("computes all the logits" in str(warning.message) for warning in caught)


def test_logits_stay_unless_it_trains_or_is_told():
    stock, model = twins()
    want, ids = stock(tokens(), labels=tokens()), tokens()
    assert model(ids).logits is not None and model(ids, labels=ids, skip_logits=False).logits is not None
    assert model(ids, labels=ids, return_dict=False)[0].ndim == 0
    assert model.eval()(ids, labels=ids).logits is not None
    with torch.no_grad():
        skipped = model(ids, labels=ids, skip_logits=True)
    assert skipped.logits is None and type(skipped) is type(want)
    assert_near(skipped.loss, want.loss, 1e-5)
    assert hmc_hf.patch_model(model).train()(ids, labels=ids).logits is not None and not rows(model, "loss")


def test_a_frozen_head_under_lora_and_autocast(launches):
    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    stock, model = map(adapt, twins(num_experts_per_tok=8))
    assert_same_step(model, stock)
    assert launches["cross_entropy"] == 1
    assert_rounds_as_stock(model, stock)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels, **_: logits.logsumexp(-1).square().mean(),
        lambda logits, labels, **_: torch.nn.functional.cross_entropy(
            logits.view(-1, logits.size(-1)), labels.flatten(), weight=torch.linspace(1, 2, logits.size(-1))
        ),
        lambda logits, labels, **_: (1 - torch.softmax(logits[..., :7] + 1, -1)).square().mean(),
    ],
)
def test_another_loss_gets_the_real_logits_and_says_so(loss):
    stock, model = twins(logits_scaling=2.0)
    stock.loss_function = model.loss_function = loss
    with pytest.warns(hmc_hf.FallbackWarning, match="computes all the logits, because the model uses"):
        assert_same_step(model, stock)


def test_an_adapted_or_hooked_head_is_never_skipped():
    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        )

    stock, model = map(adapt, twins())
    with pytest.warns(hmc_hf.FallbackWarning, match="not a plain Linear"):
        assert_same(train_step(model), train_step(stock))
    assert "computes all the logits" in rows(model, "loss")[0].reason
    stock.unload().lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="lm_head has a hook"):
        hmc_hf.patch_model(stock, fused_loss=True, strict=True)


def test_with_indexer_training():
    stock = patch(tiny_models.build("deepseek_v4"), train_indexer="sparse")
    model = patch(copy.deepcopy(stock), train_indexer="sparse", fused_loss=True)
    model.activation_checkpointing_enable({"use_reentrant": True})
    assert_same_step(model, stock)


def test_a_model_without_a_loss_is_reported():
    with pytest.warns(hmc_hf.FallbackWarning, match="fused_loss=True has no effect"):
        hmc_hf.patch_model(tiny_models.build("granitemoe").model, fused_loss=True)


@pytest.mark.sweep
def test_it_compiles():
    stock, model = twins(logits_scaling=2.0, num_hidden_layers=1)
    model.compile(backend="aot_eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error", hmc_hf.FallbackWarning)
        assert_same_step(model, stock)
