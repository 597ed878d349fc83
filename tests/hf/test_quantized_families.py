"""Every family is quantized, saved and loaded, by us and by stock transformers."""

import copy
import functools

import pytest
import torch

import hmc_hf
from hmc_hf._cli import main
from hmc_hf._loading import auto_class
from tests import tiny_models
from tests.model_parity import TOLERANCE, rows
from tests.parity import assert_near
from tests.quantized_models import (
    assert_same_tensors,
    in_stock,
    load,
    logits,
    packed_names,
    quietly,
    read_json,
    round_weights,
    tensors_in,
)

#: No kernel expresses their experts, which therefore keep their precision.
UNFUSED = {"dbrx", "doge", "ergo", "jetmoe", "llama4_text", "muse_spark"}
#: transformers would load these unscaled: most save their experts stacked.
STOCK_REFUSES = {
    *(
        "aria_text",
        "gemma4_text",
        "gpt_oss",
        "hy_v4",
        "hy_v4_vl",
        "lara_mini",
        "minimax_m3_vl_text",
        "mistral4",
    ),
    *(
        "granitemoe",
        "granitemoe_swa",
        "granitemoehybrid",
        "granitemoeshared",
        "qwen3_vl_moe",
        "step3p7",
        "zaya",
    ),
    *("inkling_text", "inkling2_text", "inkling2_loop_text", "ergo", "ernie4_5_vl_moe"),
}


@pytest.mark.parametrize("model_type", tiny_models.MODEL_TYPES)
def test_a_quantized_model_is_its_rounded_twin_before_and_after_saving(model_type, tmp_path):
    stock = tiny_models.build(model_type)
    stock.save_pretrained(tmp_path / "source")
    model = quietly(hmc_hf.quantize_model, copy.deepcopy(stock))
    want = logits(round_weights(stock, packed_names(model)))
    assert_near(logits(model), want, TOLERANCE)

    model.save_pretrained(tmp_path / "saved")
    loaded = load(tmp_path / "saved")
    assert_same_tensors(dict(loaded.named_parameters()), dict(model.named_parameters()))
    assert_near(logits(loaded), want, TOLERANCE)
    assert {row.precision for row in rows(loaded, "experts")} == {None if model_type in UNFUSED else "mxfp8"}

    assert quietly(main, ["quantize", str(tmp_path / "source"), str(tmp_path / "converted")]) == 0
    assert_same_tensors(tensors_in(tmp_path / "converted"), tensors_in(tmp_path / "saved"))
    saved, converted = (read_json(tmp_path / name / "config.json") for name in ("saved", "converted"))
    assert saved == converted

    opener = functools.partial(in_stock, loader=auto_class(stock.config))
    if model_type in STOCK_REFUSES:
        with pytest.raises(ValueError, match="open this checkpoint with hmc_hf"):
            opener(tmp_path / "saved")
    elif model_type == "unlimited_ocr":  # it opens no FP8 checkpoint of this family
        with pytest.raises(ValueError, match="you can only have one to many"):
            opener(tmp_path / "saved")
    else:
        assert_same_tensors(opener(tmp_path / "saved", dtype=torch.float32).state_dict(), stock.state_dict())
