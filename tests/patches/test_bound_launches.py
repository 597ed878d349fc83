"""Once a model has decoded, its launches are bound. Whatever then changes takes effect at the next token."""

import traceback

import peft
import pytest
import torch
from torch import nn

import hmc_hf
import hmc_kernels
import hmc_patches
from hmc_kernels._backends.cpu import CpuBackend, library
from tests.model_parity import TOLERANCE, tokens, twins
from tests.parity import assert_near, relative_error

OURS = (*hmc_kernels.__path__, *hmc_patches.__path__)


@torch.no_grad()
def decode(model):
    return model.eval()(tokens(1, 1)).logits


def layer(model):
    return model.model.layers[0]


def replace_parameters(model):
    for module in layer(model).modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.detach().flip(-1)))


def move_storage(model):
    for weight in layer(model).parameters():
        weight.data = weight.data.flip(-1)


def hook_the_activation(model):
    layer(model).mlp.experts.act_fn.register_forward_hook(lambda module, args, out: -3 * out)


def change_settings(model):
    layer(model).mlp.gate.top_k = 1
    layer(model).input_layernorm.variance_epsilon = 10.0


def add_adapters(model):
    torch.manual_seed(1)
    targets = {
        "target_modules": ["v_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, init_lora_weights=False, **targets), model)


@pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
@pytest.mark.parametrize(
    "change", [replace_parameters, move_storage, hook_the_activation, change_settings, add_adapters]
)
def test_a_change_after_binding_takes_effect(change):
    stock, patched = twins("qwen3_moe", num_hidden_layers=1)
    before = [decode(patched) for _ in range(2)][-1]
    for model in (stock, patched):
        change(model)
    want = decode(stock)
    assert relative_error(before, want) > 100 * TOLERANCE
    for _ in range(2):
        assert_near(decode(patched), want, TOLERANCE)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_token_reaches_the_experts_in_three_frames_and_describes_no_call(quantized, monkeypatch):
    model = twins("qwen3_moe", num_hidden_layers=1)[1]
    model = hmc_hf.quantize_model(model) if quantized else model
    want, stacks, launch = decode(model), {}, library.launch

    def noting(entry, words):
        stacks[entry] = [frame.name for frame in traceback.extract_stack() if frame.filename.startswith(OURS)]
        launch(entry, words)

    monkeypatch.setattr(library, "launch", noting)
    monkeypatch.setattr(CpuBackend, "run", None)
    assert torch.equal(decode(model), want)
    # The model's, the experts', and then `launch`, for which ours stands.
    assert stacks["hmc_moe_forward"] == ["forward", "forward", "launch_bound"]
