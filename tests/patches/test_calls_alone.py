"""Calls of one model that overlap, nest or are cut short. Events force each order."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hmc_hf
from hmc_patches import adapters
from tests import tiny_models
from tests.model_parity import TOLERANCE, assert_same, made_once, patch, tokens, train_step
from tests.parity import assert_near
from tests.patches.test_lora import STACKS, adapt, logits

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
PATIENCE = 60  # seconds, after which a broken test ends


def adapted(path="kernel", stacks=STACKS):
    """A stock model, ours, and our experts."""

    def make():
        model = tiny_models.build("qwen3_moe", num_hidden_layers=1)
        stock = copy.deepcopy(hmc_hf.quantize_model(model) if path == "packed" else model)
        if path == "packed":
            stock.dequantize()
        return adapt(stock, stacks=stacks), adapt(patch(model), stacks=stacks)

    stock, model = made_once(make, "adapted", path == "packed", stacks)
    experts = model.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    if path == "fallback":
        experts.act_fn.register_forward_hook(lambda *_: None)
    return stock, model, experts


def assert_unharmed(model, stock):
    assert_near(logits(model), logits(stock), TOLERANCE)
    with model.disable_adapter(), stock.disable_adapter():
        assert_near(logits(model), logits(stock), TOLERANCE)


@pytest.mark.parametrize("path", ["kernel", "packed", "fallback"])
def test_two_threads_enter_the_experts_and_leave_in_that_order(path):
    stock, model, experts = adapted(path)
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def meet(*_):
        entered, awaited = (second_in, first_out) if first_in.is_set() else (first_in, second_in)
        entered.set()
        assert awaited.wait(PATIENCE)

    def gradients(model, seed):
        ids = tokens(seed=seed)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return dict(enumerate(torch.autograd.grad(model(input_ids=ids, labels=ids).loss, trained)))

    with experts.register_forward_pre_hook(meet), ThreadPoolExecutor(2) as pool:
        first = pool.submit(gradients, model, 0)
        first.add_done_callback(lambda _: first_out.set())
        assert first_in.wait(PATIENCE)
        second = pool.submit(gradients, model, 1)
    for seed, call in enumerate((first, second)):
        assert_same(call.result(), gradients(stock, seed))
    assert_unharmed(model, stock)


def test_calls_that_need_a_parametrization_take_turns():
    stock, model, _ = adapted(stacks=[*STACKS, "gate.weight"])
    free = []

    def try_from_another_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            free.append(pool.submit(adapters._PARAMETRIZING.acquire, blocking=False).result())

    gate = model.base_model.model.model.layers[0].mlp.gate.get_base_layer()
    with gate.register_forward_pre_hook(try_from_another_thread):
        logits(model)
    assert free == [False]
    assert_unharmed(model, stock)


def test_a_hook_calls_the_model_again_without_its_adapter():
    stock, model, experts = adapted()
    inner = []

    def again(*_):
        handle.remove()
        with model.disable_adapter():
            inner.append(logits(model))

    handle = experts.register_forward_pre_hook(again)
    assert_near(logits(model), logits(stock), TOLERANCE)
    with stock.disable_adapter():
        assert_near(inner[0], logits(stock), TOLERANCE)


def test_an_interrupt_inside_the_experts_leaves_nothing_on():
    def interrupt(*_):
        raise KeyboardInterrupt

    stock, model, experts = adapted()
    inputs = (torch.randn(3, stock.config.hidden_size), torch.tensor([[0], [1], [2]]), torch.ones(3, 1))
    bare = experts(*inputs)
    with experts.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        logits(model)
    assert torch.equal(experts(*inputs), bare)


def test_a_checkpoint_recomputes_on_another_thread():
    stock, model, _ = adapted()
    model.activation_checkpointing_enable()
    loss = model(input_ids=tokens(), labels=tokens(), use_cache=False).loss
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    got = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert_same(got, {name: grad for name, grad in train_step(stock).items() if "lora" in name})


@pytest.mark.sweep
def test_a_graph_break_between_the_adapter_and_the_experts():
    stock, model, experts = adapted()
    experts.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    model.base_model.model.model.layers[0].mlp.experts.compile(backend="eager")
    assert_unharmed(model, stock)
