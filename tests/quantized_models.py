"""Helpers for tests of quantized models and their files."""

import json
import shutil
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import hmc_hf
from hmc_hf._from_pretrained import is_loading
from tests.model_parity import tokens
from tests.quantized_oracle import rounded

SAMPLES = Path(__file__).parent / "checkpoints"


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hmc_hf.FallbackWarning)
        return function(*args, **kwargs)


def load(folder, **options):
    return quietly(hmc_hf.from_pretrained, folder, **{"dtype": torch.float32} | options)


def in_stock(folder, loader=transformers.AutoModelForCausalLM, **options):
    """As transformers loads it in a process that has not imported hmc_hf."""
    token = is_loading.set(True)
    try:
        return loader.from_pretrained(folder, **options)
    finally:
        is_loading.reset(token)


def logits(model, ids=None):
    with torch.no_grad():
        return model.eval()(input_ids=tokens() if ids is None else ids, use_cache=False).logits


def packed_names(model):
    return {
        name.removesuffix("_scale_inv") for name, _ in model.named_parameters() if name.endswith("_scale_inv")
    }


def round_weights(stock, names):
    """Gives a stock model the values that quantizing these parameters should leave."""
    for name in names:
        module, weight = stock.get_submodule(name.rpartition(".")[0]), stock.get_parameter(name)
        weight.data = rounded(weight, -2 if getattr(module, "is_transposed", False) else -1).to(weight.dtype)
    return stock


def tensors_in(folder):
    return {
        key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()
    }


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for key, tensor in want.items():
        assert (got[key].dtype, got[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(
            got[key].data.flatten().view(torch.uint8), tensor.data.flatten().view(torch.uint8)
        ), key


def copy_of(sample, tmp_path):
    return Path(shutil.copytree(SAMPLES / sample, tmp_path / sample))


def edit_tensors(file, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    edit(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def read_json(file):
    return json.loads(file.read_text())


def edit_json(file, edit):
    content = read_json(file)
    edit(content)
    file.write_text(json.dumps(content))
