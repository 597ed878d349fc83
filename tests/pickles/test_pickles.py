"""What earlier releases wrote with `torch.save` still loads, and computes what it computed."""

import io
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hmc_hf
from hmc_patches.core import marks
from hmc_patches.core.state import Patch
from hmc_patches.core.weights import Quantization
from tests.model_parity import TOLERANCE
from tests.parity import assert_near
from tests.quantized_models import load, logits, read_json

HERE = Path(__file__).parent
MODELS = sorted(str(path.relative_to(HERE)) for path in HERE.glob("v*/*.xz") if "kernels" not in path.name)


def thaw(name):
    return torch.load(io.BytesIO(lzma.decompress((HERE / name).read_bytes())), weights_only=False)


def outline(report):
    return [(row.module, row.kind, row.patched, row.precision) for row in report.rows]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_the_same_and_can_be_pickled_again(name, launches):
    sample = thaw(name)
    torch.save(sample["model"], again := io.BytesIO())
    again.seek(0)
    for model in (sample["model"], torch.load(again, weights_only=False)):
        assert outline(hmc_hf.patch_report(model)) == outline(sample["report"])
        assert_near(logits(model, sample["ids"])[:, -2:], sample["logits"], TOLERANCE)
        out = model.train()(input_ids=sample["ids"], labels=sample["ids"], use_cache=False)
        assert_near(out.loss.detach(), sample["loss"], TOLERANCE)
        assert ("indexer_loss" in out) == ("output" in sample)
        if "output" in sample:
            assert_near(out.indexer_loss.detach(), sample["output"].indexer_loss, TOLERANCE)
    assert bool(launches["moe"]) == ("latent" not in name)  # that one was patched onto `reference`


@pytest.mark.parametrize("name", ["v1/mxfp8.pt.xz", "v1/mxfp4.pt.xz"])
def test_a_quantized_model_still_saves(name, tmp_path):
    sample = thaw(name)
    with pytest.warns(hmc_hf.FallbackWarning, match="takes save_original_format to be True"):
        sample["model"].save_pretrained(tmp_path)
    assert_near(logits(load(tmp_path), sample["ids"])[:, -2:], sample["logits"], TOLERANCE)
    if "mxfp8" in name:
        sample["model"].save_pretrained(tmp_path, save_original_format=False)
        assert "hmc_hf" in read_json(tmp_path / "config.json")["quantization_config"]["scale_fmt"]


def test_the_modules_of_hmc_kernels():
    sample = thaw("v1/kernels.pt.xz")
    x, (gate, experts, boundary, quantized) = sample["x"], sample["modules"]
    _, weights, indices = gate(x)
    streams = [t for t in boundary(x.view(1, 5, 4, 8)) if t is not None]
    outputs = [experts(x, indices, weights), *streams, quantized.dequantize()]
    for got, want in zip(outputs, sample["outputs"], strict=True):
        assert_near(got.detach(), want, TOLERANCE)


IN_A_NEW_PROCESS = """
import io, lzma, pickle, sys
import peft, torch
from torch.nn.modules.module import _global_module_registration_hooks as hooks

pickle.loads(b"chmc_patches.packed.weights\\nPacking\\n.")
import hmc_hf

assert not hooks
model = torch.load(io.BytesIO(lzma.open(sys.argv[1]).read()), weights_only=False)["model"]
assert len(hooks) == 1
peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
"""


def test_a_new_process_finds_earlier_modules_and_watches_peft_only_once_it_has_a_model():
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, HERE / "v1/mxfp8.pt.xz"]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "ValueError: LoraConfig(use_dora=True) needs the values of" in errors, errors


@pytest.mark.parametrize("mark", [Patch("cpu"), Quantization({}, {}, None)], ids=["patched", "quantized"])
def test_unpickling_either_mark_sets_the_process_up(mark, monkeypatch):
    calls = []
    monkeypatch.setattr(marks, "SETUP", [lambda: calls.append(1)])
    assert vars(pickle.loads(pickle.dumps(mark))) == vars(mark) and calls == [1]
