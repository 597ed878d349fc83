"""What a whole step asks of a GPU, counted on meta tensors: the host's waits, and the bytes that it moves."""

import sys
from pathlib import Path

import pytest
import torch
import transformers

import hmc_hf
from hmc_kernels._ops.rotary import PairRotary
from tests import tiny_models

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
pytest.importorskip("triton")

from gpu_check import counts
from gpu_check.stand_in import counting

#: Their experts stay stock, and loop over those that were chosen. MiniMax takes no static cache.
WAITING = ("dbrx", "jetmoe", "minimax")
pytestmark = pytest.mark.filterwarnings("error:.*instead of triton", "ignore:.*transformers' own code")


def waits_of_a_decoding_step(model, monkeypatch):
    """But for the constants of transformers' own code, which `generate` has torch.compile fold."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    model, ids = model.eval().to("meta"), torch.zeros(1, 11, dtype=torch.int64, device="meta")
    with torch.no_grad(), counting() as found, found:
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        for seen, new in ((9, 9), (10, 1), (11, 1)):
            known, kept = ids[:, :seen], {"cache": cache, "use_cache": True, "next_sequence_length": new}
            inputs = model.prepare_inputs_for_generation(
                known, attention_mask=known, position_ids=known, **kept
            )
            found.waits.clear()  # `generate` makes the masks outside the graph
            model(**inputs)
    places = {(what, frames[-1].filename, frames[-1].lineno) for what, frames in found.waits}
    stock = str(Path(transformers.__file__).parent)
    return {p for p in places if not (p[0] == "a copy from the host" and p[1].startswith(stock))}, found


def patched(model_type, format=None):
    model = tiny_models.build(model_type, torch.bfloat16)
    hmc_hf.patch_model(hmc_hf.quantize_model(model, format=format) if format else model, backend="triton")
    return model


@pytest.mark.parametrize("model_type", [name for name in tiny_models.MODEL_TYPES if name not in WAITING])
def test_a_decoding_step_never_waits(model_type, monkeypatch):
    waits, found = waits_of_a_decoding_step(patched(model_type), monkeypatch)
    assert not waits and any(name.startswith("_") and "copy" not in name for name in found.launches)


@pytest.mark.parametrize(
    ("model_type", "format"), [("qwen3_moe", "int4"), ("deepseek_v4", "nvfp4"), ("gpt_oss", "mxfp4")]
)
def test_nor_does_one_on_packed_weights(model_type, format, monkeypatch):
    waits, found = waits_of_a_decoding_step(patched(model_type, format), monkeypatch)
    assert not waits and found.launches["_project"] and found.launches["_multiply"]


def test_auto_leaves_small_norms_and_rotary_to_stock(monkeypatch):
    hmc_hf.patch_model(model := tiny_models.build("qwen3_moe", torch.bfloat16))
    for one, is_fused in ((model, False), (patched("qwen3_moe"), True)):
        launches = waits_of_a_decoding_step(one, monkeypatch)[1].launches
        assert launches["_project"] and bool(launches["_normalize"]) == bool(launches["_rotate"]) == is_fused


@pytest.mark.parametrize(
    "wait",
    [lambda x: x.new_tensor([1.0]), lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: x.cpu()],
)
def test_a_wait_would_be_seen(wait, monkeypatch):
    monkeypatch.setattr(PairRotary, "check", lambda call: wait(call.cos))
    assert waits_of_a_decoding_step(patched("deepseek_v4"), monkeypatch)[0]


@pytest.mark.parametrize("model", ["qwen3-moe", "v4-mini"])
def test_a_layer_and_the_loss_move_half_of_stocks_bytes_and_add_no_wait(model):
    stock, ours = (counts.count_step(model, 2, 8192, patched) for patched in (False, True))
    assert ours.bytes.total() <= stock.bytes.total() / 2
    assert all("transformers" in frames[-1].filename for _, frames in ours.waits)
    assert ours.launches["_count"] == 2  # backward does not sort again
