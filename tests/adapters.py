"""Adapters on tiny models, and what PEFT makes of them on stock transformers."""

import json

import peft
import torch

from hmc_hf._cli import main
from hmc_hf._finetune.adapter_names import make_loadable
from hmc_hf._finetune.model import _usual_targets
from tests.quantized_models import quietly


def run(*words):
    return quietly(main, list(map(str, words)))


def save_adapter(model, base, folder, size=0.05, trained_on=None, **options):
    """Returns PEFT's model. `trained_on` has the flags that `finetune` would record."""
    torch.manual_seed(0)
    modules, stacks = _usual_targets(model)
    usual = {"r": 2, "lora_alpha": 3, "target_modules": modules, "target_parameters": stacks or None}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**usual | options))
    with torch.no_grad():
        for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=size)
    tuned.active_peft_config.base_model_name_or_path = str(base)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    make_loadable(model, folder)
    if trained_on:
        (folder / "run.json").write_text(json.dumps({"format_version": 2, "settings": trained_on}))
    return tuned.eval()


def assert_rounded_alike(got, want):
    """Of state dicts. Two float32 sums may fall on either side of a tie."""
    assert got.keys() == want.keys()
    for key, tensor in want.items():
        assert got[key].shape == tensor.shape, key
        torch.testing.assert_close(got[key].double(), tensor.double(), rtol=2**-8 * 1.01, atol=1e-6, msg=key)
