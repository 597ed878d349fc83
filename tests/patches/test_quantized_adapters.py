"""PEFT's methods on packed weights train as on a dequantized copy, or are refused with nothing changed."""

import copy
import io

import peft
import pytest
import torch

import hmc_hf
from hmc_patches.quantized import tuners
from tests import tiny_models
from tests.model_parity import assert_same, made_once, tokens, train_step
from tests.quantized_models import logits

pytestmark = pytest.mark.filterwarnings("ignore")
#: Only the second is packed, so a late refusal would leave the first changed.
TARGETS = ["q_proj", "o_proj"]
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": ["o_proj"]},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 8},
    "POLY": {"task_type": "CAUSAL_LM"},
    "ROAD": {"group_size": 8},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 20},
}


def quantized():
    def make():
        model = tiny_models.build("qwen3_moe", num_hidden_layers=1, attention_bias=True)
        return hmc_hf.quantize_model(model, skip=["q_proj"])

    return made_once(make, "for adapters")


def config(method="LORA", **options):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    return kind(**{"target_modules": TARGETS} | OPTIONS.get(method, {}) | options)


def trained(model, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, copy.deepcopy(config))
    for _, weight in sorted(model.named_parameters()):
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn(weight.shape)
    extra = {"task_ids": torch.zeros(1, dtype=torch.long)} if config.peft_type == "POLY" else {}
    return model, train_step(model, tokens(1, 8), **extra)


def state(model):
    weights = {name: (t.requires_grad, t.float().sum().item()) for name, t in model.named_parameters()}
    return repr(model), weights, set(getattr(model, "peft_config", ())), model._hf_peft_config_loaded


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {}) for method in tuners._METHODS if method not in ("XLORA", "BEFT")),
        ("LORA", {"target_modules": [], "target_parameters": ["o_proj.weight"]}),
    ],
)
def test_it_trains_and_refuses_to_merge(method, options):
    plain, chosen = quantized(), config(method, **options)
    plain.dequantize()
    model, got = trained(quantized(), chosen)
    assert_same(got, trained(plain, chosen)[1])
    before = state(model)
    with pytest.raises(ValueError, match="cannot be merged into packed weights"):
        model.merge_and_unload()
    assert state(model) == before


@pytest.mark.parametrize(
    ("method", "options", "name"),
    [
        ("LORA", {"use_dora": True}, r"LoraConfig\(use_dora=True\)"),
        ("LORA", {"use_dora": True, "target_modules": "all-linear"}, "use_dora"),
        ("LORA", {"init_lora_weights": "pissa"}, "pissa"),
        ("LORA", {"init_lora_weights": "orthogonal"}, "orthogonal"),
        ("LORA", {"modules_to_save": ["mlp"]}, "modules_to_save"),
        ("MISS", {"init_weights": "bat"}, "bat"),
        ("HRA", {}, "HRAConfig"),
        ("OSF", {}, "OSFConfig"),
        ("TINYLORA", {}, "TinyLoraConfig"),
    ],
)
def test_it_is_refused_by_name(method, options, name):
    model = quantized()
    before = state(model)
    ways = [lambda chosen: peft.get_peft_model(model, chosen)]
    for attach in ways if method == "TINYLORA" else [*ways, model.add_adapter]:  # it keeps state on its tuner
        with pytest.raises(ValueError, match=f"{name}.* needs the values of model.layers.0"):
            attach(config(method, **options))
        assert state(model) == before


def test_a_second_adapter_is_checked_too():
    torch.save(peft.get_peft_model(quantized(), config()), file := io.BytesIO())
    wrapped, direct = torch.load(io.BytesIO(file.getvalue()), weights_only=False), quantized()
    direct.add_adapter(config())
    for model in (wrapped, direct):
        before, dora = state(model), config(use_dora=True)
        with pytest.raises(ValueError, match="use_dora"):
            model.add_adapter(*(("second", dora) if model is wrapped else (dora, "second")))
        assert state(model) == before


@pytest.mark.parametrize("options", [{"method": "BEFT"}, {"use_dora": True, "target_modules": ["q_proj"]}])
def test_what_leaves_packed_weights_alone_also_merges(options):
    model, _ = trained(quantized(), config(**options))
    want = logits(model)
    torch.testing.assert_close(logits(model.merge_and_unload()), want)
